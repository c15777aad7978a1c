"""Each old op, forward and backward, against stock Paddle."""

import numpy as np
import paddle
import pytest

from paddle_bridge.frontend.programs.old_ir.counterparts import COUNTERPARTS
from support.graphs import assert_close
from support.old_ir import check, op, with_gradients
from support.optest import given, integers, normal, uniform
from support.programs import bridged

X, POSITIVE, UNIT = normal(2, 3, 4), uniform(1.1, 2, 2, 3, 4), uniform(0.1, 0.9, 2, 3, 4)
MATRIX, IMAGE, VOLUME = normal(3, 4), normal(2, 4, 6, 6), normal(1, 2, 4, 4, 4)
INTS, BOOLS = integers(1, 5, 2, 3, 4), integers(0, 2, 2, 3, 4, dtype="bool")
LABELS, INDEX = given([[1], [0], [3]], "int64"), given([1, 0, 1], "int64")
COLUMN = uniform(0.1, 0.9, 5, 1)
SCALE = {"Scale": normal(4), "Bias": normal(4)}
FLOAT64, INT64 = 6, 3  # Paddle's codes


def ints(*values):
    """A constant tensor, where the old IR also takes an attribute."""
    return lambda: paddle.assign(np.array(values, "int32"))


class Row:
    """Keywords that hold inputs, or functions that make variables, are slots."""

    def __init__(self, kind, outputs="Out", /, *, grad=True, **keywords):
        self.kind, self.outputs, self.grad = kind, outputs, grad
        first = {k: v[0] if isinstance(v, list) and v else v for k, v in keywords.items()}
        slots = [k for k, v in first.items() if hasattr(v, "make") or callable(v)]
        self.slots = {slot: keywords.pop(slot) for slot in slots}
        self.attrs = keywords

    def program(self):
        rng = np.random.default_rng(0)
        listed = {slot: v if isinstance(v, list) else [v] for slot, v in self.slots.items()}
        named = {f"{slot}{i}": v for slot, vs in listed.items() for i, v in enumerate(vs)}
        feed = {name: v.make(rng) for name, v in named.items() if not callable(v)}

        def network(*fed):
            remaining, block = iter(fed), paddle.static.default_main_program().global_block()
            inputs = {
                slot: [v() if callable(v) else next(remaining) for v in vs]
                for slot, vs in listed.items()
            }
            outputs = {slot: [] for slot in self.outputs.split()}
            for slot in self.outputs.split():
                outputs[slot].append(block.create_var(dtype="float32"))
            return op(self.kind, inputs, outputs, **self.attrs)

        wanted = [name for name in feed if named[name].grad and self.grad]
        return with_gradients(network, feed, wanted)


def rows(kinds, *outputs, **keywords):
    return [Row(kind, *outputs, **keywords) for kind in kinds.split()]


ARITHMETIC = "elementwise_add elementwise_sub elementwise_mul elementwise_div"
PICKING = "elementwise_max elementwise_min"
REDUCTIONS = "reduce_sum reduce_mean reduce_max reduce_min reduce_prod"
COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"
ACTIVATIONS = """
    abs assign ceil celu cos cosh elu erf exp expm1 floor gelu hard_shrink hard_sigmoid hard_swish
    leaky_relu log_softmax logsigmoid mean mish relu relu6 round selu sigmoid silu sin sinh softmax
    softplus softshrink softsign square squared_l2_norm stanh swish tanh tanh_shrink
    thresholded_relu trunc
"""
WITH_SHAPE = "Out XShape"

RANGE = given([1.5])
AVERAGE = {"InAccum": RANGE.without_grad(), "InState": RANGE.without_grad()}
WITH_AVERAGE = "Out OutScale OutState OutAccum"

ROWS = [
    *rows(
        "fake_quantize_abs_max fake_channel_wise_quantize_abs_max", "Out OutScale", X=X, grad=False
    ),
    Row("fake_quantize_dequantize_abs_max", "Out OutScale", X=X, bit_length=4),
    Row("fake_channel_wise_quantize_dequantize_abs_max", "Out OutScale", X=X, quant_axis=1),
    Row(
        "fake_quantize_range_abs_max", "Out OutScale", X=X, InScale=RANGE, is_test=True, grad=False
    ),
    Row(
        "fake_quantize_moving_average_abs_max",
        WITH_AVERAGE,
        X=X,
        InScale=RANGE,
        **AVERAGE,
        grad=False,
    ),
    Row(
        "fake_quantize_dequantize_moving_average_abs_max",
        WITH_AVERAGE,
        X=X,
        InScale=RANGE.without_grad(),
        **AVERAGE,
    ),
    Row("moving_average_abs_max_scale", WITH_AVERAGE, X=X, **AVERAGE, grad=False),
    Row("fake_dequantize_max_abs", X=X, Scale=RANGE, max_range=127.0, grad=False),
    Row(
        "dequantize_abs_max",
        X=integers(-9, 9, 4, dtype="int8"),
        Scale=RANGE,
        max_range=7.0,
        grad=False,
    ),
    Row(
        "fake_channel_wise_dequantize_max_abs",
        X=X,
        Scales=[normal(3), RANGE],
        quant_bits=[8, 4],
        grad=False,
    ),
    *rows(
        "quantize_linear dequantize_linear",
        "Y",
        X=X,
        Scale=uniform(1, 2, 3),
        ZeroPoint=normal(3),
        quant_axis=1,
        bit_length=4,
        qmin=-8,
        qmax=7,
        grad=False,
    ),
    *rows(ACTIVATIONS, X=X),
    *rows("log log2 log10 log1p sqrt rsqrt reciprocal tan atan asin acos asinh atanh", X=UNIT),
    Row("acosh", X=POSITIVE),
    Row("logit", X=UNIT, eps=0.2),
    Row("atan2", X1=X, X2=X),
    Row("cumprod", X=X, dim=1),
    Row("dist", X=X, Y=MATRIX, p=3.0),
    Row("kthvalue", "Out Indices", X=X, k=2, axis=1),
    Row("searchsorted", SortedSequence=normal(7), Values=X, right=True, grad=False),
    *rows("sign isfinite_v2 isinf_v2 isnan_v2", X=X, grad=False),
    Row("brelu", X=X, t_min=-0.5, t_max=0.7),
    Row("leaky_relu", X=X, alpha=0.3),
    Row("softshrink", X=X, **{"lambda": 0.2}),
    Row("prelu", X=IMAGE, Alpha=normal(4), mode="channel"),
    Row("pow", X=POSITIVE, factor=1.7),
    Row("clip", X=X, min=-0.5, max=0.3),
    Row("scale", X=X, scale=2.5, bias=1.0, bias_after_scale=False),
    Row("scale", X=X, ScaleTensor=normal(1).without_grad()),
    Row("increment", X=normal(1), step=2.0, grad=False),
    Row("cast", X=X, in_dtype=5, out_dtype=FLOAT64),
    Row("sum", X=[X, X, X]),
    Row("where", Condition=BOOLS, X=X, Y=X),
    Row("lerp", X=X, Y=X, Weight=UNIT.without_grad()),
    *rows(f"{ARITHMETIC} {PICKING} elementwise_pow", X=POSITIVE, Y=uniform(1, 2, 4)),
    *rows(ARITHMETIC, X=POSITIVE, Y=uniform(1, 2, 3), axis=1),
    # Stock Paddle's gradients of these ignore the axis.
    *rows(f"{PICKING} elementwise_pow", X=POSITIVE, Y=uniform(1, 2, 3), axis=1, grad=False),
    Row("elementwise_sub", X=normal(2), Y=normal(2, 2, 2), axis=0),
    Row("grad_add", X=X, Y=X, grad=False),
    *rows("elementwise_mod elementwise_floordiv", X=INTS, Y=integers(1, 4, 2), axis=0),
    *rows(f"{COMPARISONS} bitwise_and bitwise_or bitwise_xor", X=INTS, Y=INTS),
    *rows("logical_and logical_or logical_xor", X=BOOLS, Y=BOOLS),
    *rows("logical_not bitwise_not reduce_all reduce_any", X=BOOLS),
    *rows(f"{REDUCTIONS} reduce_amax reduce_amin", X=X, dim=[1], keep_dim=True),
    *rows(REDUCTIONS, X=X, dim=[1], reduce_all=True),
    Row("reduce_sum", X=BOOLS, dim=[0, -1], out_dtype=INT64),
    Row("frobenius_norm", X=X, dim=[1, 2]),
    Row("logsumexp", X=X, axis=[1]),
    Row("norm", "Out Norm", X=X, axis=1),
    Row("p_norm", X=X, porder=2.0, axis=1),
    Row("fill_constant", ShapeTensor=ints(2, 3), ValueTensor=normal(1), grad=False),
    Row("fill_any_like", X=X, value=2.5, grad=False),
    Row("fill_constant_batch_size_like", Input=X, shape=[-1, 5], value=2.0, grad=False),
    Row("eye", num_rows=3, num_columns=4),
    Row("range", Start=ints(1), End=ints(9), Step=ints(3)),
    *rows("shape size", Input=X, grad=False),
    Row("mul", X=X, Y=normal(12, 5)),
    Row("mul", X=X, Y=normal(2, 2, 5).without_grad(), x_num_col_dims=2, y_num_col_dims=2),
    Row("mul", X=X.without_grad(), Y=normal(4, 2, 3), x_num_col_dims=2),
    Row("matmul", X=X, Y=normal(5, 3), transpose_X=True, transpose_Y=True, alpha=0.5),
    Row("matmul_v2", X=X, Y=normal(5, 4), trans_y=True),
    Row("matmul_v2", X=X.without_grad(), Y=normal(2, 3, 5), trans_x=True),
    Row("matmul_v2", X=X, Y=normal(4).without_grad()),
    Row("bmm", X=X, Y=normal(2, 4, 5)),
    Row("dot", X=MATRIX, Y=MATRIX),
    Row("addmm", Input=normal(3, 5), X=MATRIX, Y=normal(4, 5), Alpha=0.5, Beta=2.0),
    Row("max_pool2d_with_index", "Out Mask", X=IMAGE, ksize=[2, 2]),
    Row("reshape2", WITH_SHAPE, X=X, shape=[0, -1]),
    Row("reshape2", WITH_SHAPE, X=X, ShapeTensor=[ints(4), ints(6)], shape=[4, 6]),
    Row("transpose2", WITH_SHAPE, X=X, axis=[1, 2, 0]),
    Row("transpose", X=X, axis=[1, 2, 0]),
    Row("squeeze2", WITH_SHAPE, X=normal(1, 3, 1), axes=[2]),
    Row("unsqueeze2", WITH_SHAPE, X=X, axes=[0, 2]),
    Row("flatten_contiguous_range", WITH_SHAPE, X=X, start_axis=1, stop_axis=2),
    Row("expand_v2", X=normal(3, 1), shape=[2, 3, 4]),
    Row("expand_as_v2", X=normal(3, 1), target_shape=[2, 3, 4]),
    Row("tile", X=MATRIX, repeat_times=[2, 3]),
    Row("repeat_interleave", X=MATRIX, Repeats=2, dim=1),
    Row("concat", X=[X, normal(2, 1, 4).without_grad(), X], axis=1),
    Row("stack", "Y", X=[X, X], axis=1),
    Row("unstack", "Y Y", X=X, axis=0, num=2),
    Row("unbind", "Out Out", X=X, axis=0),
    Row("split", "Out Out", X=X, axis=2, num=2),
    Row("split", "Out Out", X=X, axis=2, sections=[1, -1]),
    Row("meshgrid", "Out Out", X=[normal(2), normal(3)], grad=False),
    Row("broadcast_tensors", "Out Out", X=[normal(2, 1), normal(1, 3)], grad=False),
    Row("slice", Input=X, axes=[1, 2], starts=[1, 0], ends=[2, -1], decrease_axis=[1]),
    Row("strided_slice", Input=X, axes=[2], starts=[0], ends=[4], strides=[2], infer_flags=[1]),
    Row("gather", X=MATRIX, Index=INDEX, axis=1),
    Row("gather_nd", X=X, Index=given([[1, 2], [0, 0]], "int64")),
    Row("index_select", X=X, Index=INDEX, dim=1),
    Row("index_sample", X=MATRIX, Index=LABELS),
    Row("index_add", X=MATRIX, Index=INDEX, AddValue=MATRIX),
    Row("take_along_axis", "Result", Input=MATRIX, Index=LABELS, Axis=1),
    Row("scatter", X=normal(5, 4), Ids=given([4, 0, 2], "int64"), Updates=MATRIX),
    Row("scatter_nd_add", X=normal(4, 4), Index=LABELS, Updates=MATRIX),
    Row("lookup_table", W=normal(4, 5), Ids=LABELS, padding_idx=0),
    Row("lookup_table_v2", W=normal(5, 2), Ids=INTS, padding_idx=2),
    Row("one_hot_v2", X=INDEX, depth=3),
    Row("top_k", "Out Indices", X=X, k=2, grad=False),
    Row("top_k_v2", "Indices Out", X=X, k=2, axis=1, largest=False, grad=False),
    Row("dropout", "Out Mask", X=X, dropout_prob=0.3, is_test=True, grad=False),
    Row("cross_entropy", "Y", X=uniform(0.1, 1, 3, 4), Label=LABELS, ignore_index=0),
    Row("cross_entropy", "Y", X=UNIT, Label=UNIT.without_grad(), soft_label=True),
    Row("softmax_with_cross_entropy", "Loss Softmax", Logits=MATRIX, Label=LABELS, ignore_index=3),
    Row("cross_entropy2", "Y XShape MatchX", X=uniform(0.1, 1, 3, 4), Label=LABELS),
    Row("bce_loss", X=UNIT, Label=UNIT.without_grad()),
    Row("sigmoid_cross_entropy_with_logits", X=X, Label=UNIT.without_grad()),
    Row("huber_loss", "Out Residual", X=normal(5, 1), Y=normal(5, 1), delta=0.7),
    Row("kldiv_loss", "Loss", X=X, Target=UNIT.without_grad()),
    Row("log_loss", "Loss", Predicted=COLUMN, Labels=COLUMN.without_grad(), epsilon=1e-4),
    Row("nll_loss", "Out Total_weight", X=MATRIX, Label=INDEX),
    Row("label_smooth", X=UNIT, epsilon=0.1),
    Row("clip_by_norm", X=X, max_norm=1.0, grad=False),
    *rows("arg_max arg_min", X=X, axis=1, grad=False),
    Row("argsort", "Out Indices", X=X, axis=1, descending=True, grad=False),
    Row("cumsum", X=X, axis=1, exclusive=True),
    Row("flip", X=X, axis=[0, 2]),
    Row("roll", X=X, shifts=[1, -2], axis=[1, 2]),
    Row("pad", X=MATRIX, paddings=[1, 0, 2, 1], pad_value=3.0),
    Row("pad3d", X=VOLUME, paddings=[1, 0, 2, 1, 0, 1], value=3.0),
    *(Row("tril_triu", X=X, diagonal=1, lower=lower) for lower in (False, True)),
    Row("sequence_mask", "Y", X=INDEX, maxlen=3, out_dtype=INT64),
    Row("depthwise_conv2d_transpose", "Output", Input=IMAGE, Filter=normal(4, 1, 3, 3), groups=4),
    Row("conv2d", "Output", Input=IMAGE, Filter=normal(6, 2, 3, 3), groups=2, strides=[2, 1]),
    Row("depthwise_conv2d", "Output", Input=IMAGE, Filter=normal(4, 1, 3, 3), groups=4),
    Row("conv3d", "Output", Input=VOLUME, Filter=normal(3, 2, 2, 2, 2)),
    Row("conv2d_transpose", "Output", Input=IMAGE, Filter=normal(4, 2, 3, 3), strides=[2, 2]),
    Row("conv3d_transpose", "Output", Input=VOLUME, Filter=normal(2, 2, 2, 2, 2)),
    Row("pool2d", X=IMAGE, pooling_type="avg", ksize=[3, 3], paddings=[1, 1], exclusive=False),
    Row("pool2d", X=IMAGE, pooling_type="max", ksize=[1, 1], global_pooling=True),
    Row("pool3d", X=VOLUME, pooling_type="max", ksize=[2, 2, 2]),
    Row("layer_norm", "Y Mean Variance", X=X, begin_norm_axis=2, **SCALE),
    Row("group_norm", "Y Mean Variance", X=IMAGE, groups=2, **SCALE),
    Row("instance_norm", "Y SavedMean SavedVariance", X=IMAGE, **SCALE),
    Row("lrn", "Out MidOut", X=IMAGE, n=3, alpha=0.1),
    Row("pixel_shuffle", X=IMAGE, upscale_factor=2),
    Row("pixel_unshuffle", X=IMAGE, downscale_factor=2),
    Row("channel_shuffle", X=IMAGE, groups=2),
    *(
        Row(f"{method}_interp_v2", X=IMAGE, out_h=9, out_w=4, interp_method=method)
        for method in ("nearest", "bilinear", "bicubic")
    ),
    Row("linear_interp_v2", X=X, scale=[2.0], interp_method="linear"),
    Row("trilinear_interp_v2", X=VOLUME, scale=[2.0] * 3, interp_method="trilinear"),
]


# No test in PIR reaches these translators.
ONLY_HERE = {
    "cross_entropy": ["cross_entropy", "cross_entropy_grad"],
    "cross_entropy2": ["cross_entropy2", "cross_entropy_grad2"],
    "fake_quantize_range_abs_max": ["fake_quantize_range_abs_max"],
    "lookup_table": ["lookup_table", "lookup_table_grad"],
    "lrn": ["lrn", "lrn_grad"],
    "mul": ["matmul_with_flatten", "matmul_with_flatten_grad"],
    "top_k": ["topk_v1"],
}


def marked(row):
    return pytest.param(row, id=row.kind, marks=pytest.mark.covers(*ONLY_HERE.get(row.kind, ())))


@pytest.mark.parametrize("row", [marked(row) for row in ROWS])
def test_op(row):
    check(row.program())


@pytest.mark.parametrize("wanted", ["x", "y"])
def test_one_gradient_of_a_scaled_matmul(wanted):
    """Stock Paddle raises."""
    rng = np.random.default_rng(0)
    x, y = normal(3, 4).make(rng), normal(4, 5).make(rng)

    def scaled(x, y):
        return op("matmul", {"X": x, "Y": y}, alpha=0.5)

    with bridged():
        _, gradient = with_gradients(scaled, {"x": x, "y": y}, wanted).start().run()
    dout = 0.5 * np.cos(0.5 * x.astype("float64") @ y)
    assert_close(gradient, (dout @ y.T if wanted == "x" else x.T @ dout).astype("float32"))


def test_every_counterpart_has_a_test():
    in_programs = """
        accuracy assign_value batch_norm rnn set_value
        adadelta adagrad adam adamax adamw lamb momentum rmsprop sgd
    """
    assert set(COUNTERPARTS) == {row.kind for row in ROWS} | set(in_programs.split())
