"""Maps each old op to its PIR counterpart.

A gradient op follows its forward op's row.

A slot's new name is its old one in snake case, and an attribute's is the same, unless the row
renames it. Where a tensor overrides an attribute, both get the same name.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeAlias

Attrs: TypeAlias = dict[str, Any]
GRAD = "@GRAD"


class Counterpart:
    """A counterpart names an old op's PIR op, and renames its slots and attributes.

    `ignored` lists attributes that cannot change a result. `adjust` edits the attributes after
    renaming.
    """

    def __init__(
        self,
        name: str | Callable[[Attrs], str],
        ignored: str = "",
        adjust: Callable[[Attrs], None] = lambda attrs: None,
        /,
        **renames: str,
    ) -> None:
        self._name, self.ignored, self.adjust = name, ignored.split(), adjust
        self._renames = renames

    def name(self, attrs: Attrs) -> str:
        return self._name if isinstance(self._name, str) else self._name(attrs)

    def renamed(self, old: str) -> str:
        if old.endswith(GRAD):
            return f"{self.renamed(old.removesuffix(GRAD))}_grad"
        return self._renames.get(old) or re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", old).lower()


def _exact_value(attrs: Attrs) -> None:
    """Takes the value from `str_value` if set, because `value` may have been rounded to float32."""
    if text := attrs.pop("str_value"):
        attrs["value"] = int(text) if text.lstrip("-").isdigit() else float(text)


def _all_axes(attrs: Attrs) -> None:
    if attrs["reduce_all"]:
        attrs["axis"] = ()


def _reduction(name: str, **renames: str) -> Counterpart:
    return Counterpart(name, "reduce_all in_dtype", _all_axes, dim="axis", **renames)


def _tensors(*names: str) -> dict[str, str]:
    """Returns renames such as `StartsTensor` and `StartsTensorList` to `starts`."""
    return {f"{n.title()}Tensor{suffix}": n for n in names for suffix in ("", "List")}


_UNCHANGED = """
    abs acos acosh adagrad adamax addmm argsort asin asinh assign assign_value atan atanh
    bitwise_and bitwise_not bitwise_or bitwise_xor bmm ceil celu channel_shuffle clip clip_by_norm
    cos cosh cumprod cumsum dist dot elementwise_pow elu equal erf exp expm1 eye flip floor gather
    gather_nd gelu greater_equal greater_than index_add index_sample instance_norm kthvalue lamb
    lerp less_equal less_than log log10 log1p log2 log_softmax logical_and logical_not logical_or
    logical_xor logit logsigmoid logsumexp lrn momentum not_equal pad pixel_shuffle pixel_unshuffle
    prelu reciprocal relu relu6 rmsprop round rsqrt scatter_nd_add searchsorted selu sgd shape
    sigmoid sigmoid_cross_entropy_with_logits sign silu sin sinh softmax softplus softsign sqrt
    square squared_l2_norm stanh swish tan tanh tanh_shrink thresholded_relu where
"""
_QUANTIZERS = """
    dequantize_abs_max dequantize_linear fake_channel_wise_dequantize_max_abs
    fake_channel_wise_quantize_abs_max fake_channel_wise_quantize_dequantize_abs_max
    fake_dequantize_max_abs fake_quantize_abs_max fake_quantize_dequantize_abs_max
    fake_quantize_dequantize_moving_average_abs_max fake_quantize_moving_average_abs_max
    fake_quantize_range_abs_max moving_average_abs_max_scale quantize_linear
"""
_RENAMED = {
    "arg_max": "argmax",
    "arg_min": "argmin",
    "brelu": "hardtanh",
    "elementwise_add": "add",
    "elementwise_div": "divide",
    "elementwise_floordiv": "floor_divide",
    "elementwise_max": "maximum",
    "elementwise_min": "minimum",
    "elementwise_mod": "remainder",
    "elementwise_mul": "multiply",
    "elementwise_sub": "subtract",
    "expand_as_v2": "expand_as",
    "fill_any_like": "full_like",
    "flatten_contiguous_range": "flatten",
    "grad_add": "add",
    "hard_shrink": "hardshrink",
    "hard_sigmoid": "hardsigmoid",
    "hard_swish": "hardswish",
    "isfinite_v2": "isfinite",
    "isinf_v2": "isinf",
    "isnan_v2": "isnan",
    "mean": "mean_all",
    "mul": "matmul_with_flatten",
    "range": "arange",
}
_CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d")
_INTERPOLATIONS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")
_REDUCTIONS = ("all", "amax", "amin", "any", "max", "mean", "min", "prod")
_ADAM = {"Beta1Tensor": "beta1", "Beta2Tensor": "beta2", "EpsilonTensor": "epsilon"}
_AXES = {"axes": "axis", "AxesTensor": "axis", "AxesTensorList": "axis"}
_SPARSITY = "is_sparse remote_prefetch"  # a sparse gradient is declined by its type
# A quantiser's kernel does not read those of these that its translator lacks.
_NOT_QUANTIZING = "bit_length moving_rate qmin round_type window_size"

_Op = Counterpart
COUNTERPARTS: dict[str, Counterpart] = {
    **{op: _Op(op) for op in _UNCHANGED.split()},
    **{op: _Op(op, _NOT_QUANTIZING) for op in _QUANTIZERS.split()},
    **{op: _Op(name) for op, name in _RENAMED.items()},
    **{op: _Op(op, Output="out") for op in _CONVOLUTIONS},
    **{f"{op}_transpose": _Op(f"{op}_transpose", Input="x", Output="out") for op in _CONVOLUTIONS},
    **{
        f"{op}_interp_v2": _Op(
            f"{op}_interp", Out="output", Scale="scale_tensor", data_layout="data_format"
        )
        for op in _INTERPOLATIONS
    },
    **{f"reduce_{op}": _reduction(op, keep_dim="keepdim") for op in _REDUCTIONS},
    **{op: _Op(op, "lazy_mode multi_precision", **_ADAM) for op in ("adam", "adamw")},
    **{op: _Op(op, ksize="kernel_size") for op in ("pool2d", "pool3d", "max_pool2d_with_index")},
    "accuracy": _Op("accuracy", Out="x"),
    "adadelta": _Op("adadelta", AvgSquaredGradOut="moment_out", AvgSquaredUpdateOut="inf_norm_out"),
    "atan2": _Op("atan2", X1="x", X2="y"),
    "batch_norm": _Op("batch_norm", Y="out", data_layout="data_format"),
    "bce_loss": _Op("bce_loss", X="input"),
    "broadcast_tensors": _Op("broadcast_tensors", X="input"),
    "cast": _Op("cast", "in_dtype", out_dtype="dtype"),
    "concat": _Op("concat", "num sections", AxisTensor="axis"),  # it is also split's gradient
    "cross_entropy": _Op("cross_entropy", Y="out"),
    "cross_entropy2": _Op("cross_entropy2", Y="out", XShape="x_shape"),
    "dropout": _Op("dropout", Seed="seed_tensor", dropout_prob="p", dropout_implementation="mode"),
    "expand_v2": _Op("expand", expand_shapes_tensor="shape"),
    "fill_constant": _Op("full", "", _exact_value, ValueTensor="value", **_tensors("shape")),
    "fill_constant_batch_size_like": _Op("full_batch_size_like", "", _exact_value),
    "frobenius_norm": _reduction("frobenius_norm"),
    "group_norm": _Op("group_norm", data_layout="data_format"),
    "huber_loss": _Op("huber_loss", X="input", Y="label"),
    "increment": _Op("increment", step="value"),
    "index_select": _Op("index_select", dim="axis"),
    "kldiv_loss": _Op("kldiv_loss", Target="label", Loss="out"),
    "label_smooth": _Op("label_smooth", X="label"),
    "layer_norm": _Op("layer_norm", Y="out"),
    "leaky_relu": _Op("leaky_relu", alpha="negative_slope"),
    "log_loss": _Op("log_loss", Predicted="input", Labels="label", Loss="out"),
    "lookup_table": _Op("lookup_table", _SPARSITY),
    "lookup_table_v2": _Op("embedding", _SPARSITY, Ids="x", W="weight"),
    "matmul": _Op("matmul"),
    "matmul_v2": _Op("matmul", trans_x="transpose_x", trans_y="transpose_y"),
    "meshgrid": _Op("meshgrid", X="inputs"),
    "mish": _Op("mish", threshold="lambda_"),
    "nll_loss": _Op("nll_loss", X="input"),
    "norm": _Op("norm"),
    "one_hot_v2": _Op("one_hot", depth="num_classes", depth_tensor="num_classes"),
    "p_norm": _Op("p_norm", "epsilon"),
    "pad3d": _Op("pad3d", value="pad_value"),
    "pow": _Op("pow", factor="y", FactorTensor="y"),
    "reduce_sum": _reduction("sum", keep_dim="keepdim", out_dtype="dtype"),
    "repeat_interleave": _Op("repeat_interleave", dim="axis"),
    "reshape2": _Op("reshape", ShapeTensor="shape"),
    "rnn": _Op("rnn", "input_size hidden_size", Input="x", DropoutState="dropout_state_out"),
    "roll": _Op("roll", ShiftsTensor="shifts"),
    "scale": _Op("scale", ScaleTensor="scale"),
    "scatter": _Op("scatter", Ids="index"),
    "sequence_mask": _Op("sequence_mask", maxlen="max_len", MaxLenTensor="max_len"),
    "set_value": _Op("set_value", "dtype", Input="x", **_tensors("starts", "ends", "steps")),
    "size": _Op("numel", Input="x"),
    "slice": _Op("slice", "infer_flags", **_tensors("starts", "ends")),
    "softmax_with_cross_entropy": _Op(
        "cross_entropy_with_softmax", "numeric_stable_mode", Logits="input"
    ),
    "softshrink": _Op("softshrink", **{"lambda": "threshold"}),
    "split": _Op(
        lambda attrs: "split_with_num" if attrs["num"] > 0 else "split",
        **_tensors("axis", "sections"),
    ),
    "squeeze2": _Op("squeeze", **_AXES),
    "stack": _Op("stack", Y="out"),
    "strided_slice": _Op(
        "strided_slice", "infer_flags", Input="x", **_tensors("starts", "ends", "strides")
    ),
    "sum": _Op("add_n", X="inputs"),
    "take_along_axis": _Op("take_along_axis", Input="arr", Index="indices", Result="out"),
    "tile": _Op("tile", repeat_times_tensor="repeat_times"),
    "top_k": _Op("topk_v1"),
    "top_k_v2": _Op("topk", "sorted"),
    "transpose": _Op("transpose", axis="perm"),
    "transpose2": _Op("transpose", axis="perm"),
    "tril_triu": _Op(lambda attrs: "tril" if attrs["lower"] else "triu", "lower"),
    "trunc": _Op("trunc", X="input"),
    "unbind": _Op("unbind", X="input"),
    "unsqueeze2": _Op("unsqueeze", **_AXES),
    "unstack": _Op("unstack", Y="out"),
}
