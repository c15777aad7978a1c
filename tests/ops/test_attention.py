"""Attention is no op of its own in Paddle's CPU build, but a few that must all be offloaded."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support import optest
from support.graphs import assert_close
from support.optest import Case, Input, normal
from support.programs import Program, bridged
from support.sizes import open_sizes

QUERY, MEMORY = normal(2, 5, 3, 8), normal(2, 7, 3, 8)  # batch, position, head, feature
VISIBLE = Input(lambda rng: (rng.random((2, 1, 5, 7)) < 0.6) | (np.arange(7) == 0))
attention = F.scaled_dot_product_attention

CASES = [
    Case("softmax in attention", attention, QUERY, MEMORY, MEMORY, kernel="small_matmul"),
    Case("softmax in attention with a bias", attention, QUERY, MEMORY, MEMORY, normal(2, 3, 5, 7)),
    Case("softmax in masked attention", attention, QUERY, MEMORY, MEMORY, VISIBLE),
    Case("softmax in causal attention", partial(attention, is_causal=True), QUERY, QUERY, QUERY),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize("mask_type", ["bool", "int64", "float32"])
def test_multi_head_attention_at_any_length(mask_type):
    def build(x, mask):
        x.stop_gradient = False
        layer = paddle.nn.MultiHeadAttention(16, 4)
        out = layer(x, attn_mask=mask.unsqueeze([1, 2]))
        return out, *paddle.static.gradients([out * out], [x, layer.q_proj.weight])

    def feed(length):
        x = np.random.default_rng(length).standard_normal((2, length, 16), "float32")
        visible = np.arange(length) < np.array([[length], [2]])
        mask = np.where(visible, 0, -np.inf) if mask_type == "float32" else visible
        return {"x": x, "mask": mask.astype(mask_type)}

    def opened(x, mask):
        return open_sizes(lambda mask: open_sizes(build, [1])(x, mask), [1])(mask)

    program = Program(opened, feed(5), dynamic=True)
    stock, lengths = program.start(), (5, 19, 3)
    expected = [stock.run(**feed(length)) for length in lengths]
    with bridged():
        session = program.start()
        for length, wanted in zip(lengths, expected, strict=True):
            for pair in zip(session.run(**feed(length)), wanted, strict=True):
                assert_close(*pair)
