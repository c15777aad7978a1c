import paddle
import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal

CASES = [
    Case("reshape", lambda x: x.reshape([0, -1, 2]), normal(3, 4, 5)),
    Case(
        "reshape a transpose", lambda x: x.transpose([2, 0, 1]).reshape([-1, 10]), normal(3, 4, 5)
    ),
    Case("reshape an empty batch", lambda x: x.reshape([0, -1, 2]), normal(0, 4, 5)),
    Case("reshape nothing", lambda x: [x.reshape([0, 0]), x.reshape([-1, 3])], normal(3, 0)),
    Case("flatten", lambda x: paddle.flatten(x, 1), normal(3, 4, 5)),
    Case("unsqueeze", lambda x: x.unsqueeze([0, -1]), normal(3, 4)),
    Case("squeeze", lambda x: x.squeeze([1, 2]), normal(3, 1, 4, 1)),
    Case("squeeze the first axis", lambda x: x.squeeze(0), normal(1, 4), dynamic=False),
    Case("transpose", lambda x: x.transpose([1, 2, 0]), normal(3, 18, 5)),
    Case("expand", lambda x: x.expand([2, -1, 4]), normal(3, 1)),
    Case("expand a scalar", lambda x: x.expand([2, 3]), normal()),
    Case(
        "expand_as", paddle.expand_as, normal(3, 1), normal(2, 3, 4).without_grad(), dynamic=False
    ),
    Case("broadcast_tensors", lambda *xs: paddle.broadcast_tensors(xs), normal(3, 1), normal(1, 4)),
    Case("meshgrid", paddle.meshgrid, normal(3), normal(4)),
    Case("tile", lambda x: x.tile([2, 1, 3]), normal(3, 4)),
    Case("tile the last axis", lambda x: x.tile([2]), normal(3, 4)),
    Case("repeat_interleave", lambda x: x.repeat_interleave(3, 1), normal(2, 3, 4)),
    Case("channel_shuffle", lambda x: F.channel_shuffle(x, 2), normal(2, 6, 3, 4)),
    Case("channel_shuffle NHWC", lambda x: F.channel_shuffle(x, 2, "NHWC"), normal(2, 3, 4, 6)),
    Case("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), normal(2, 8, 3, 5)),
    Case("pixel_shuffle NHWC", lambda x: F.pixel_shuffle(x, 2, "NHWC"), normal(2, 3, 5, 8)),
    Case("pixel_unshuffle", lambda x: F.pixel_unshuffle(x, 2), normal(2, 3, 4, 6)),
    Case("pixel_unshuffle NHWC", lambda x: F.pixel_unshuffle(x, 2, "NHWC"), normal(2, 4, 6, 3)),
]
test_op = optest.table(CASES)
