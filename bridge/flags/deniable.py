"""Knows the names that FLAGS_bridge_deny takes, without importing Paddle or the compiler.

The tests compare these lists with the pipeline, the executor's kernels and Paddle's registries.
"""

# ruff: noqa: SIM905  (a list would take a line for each name)
import difflib
import re

from .paddle_ops import PADDLE_OPS

FEATURES = "background frozen_weights plan_cache".split()
PASSES = """
    attention constants decompose depth_first epilogues hand_written_loss layers
    linear_cross_entropy narrow_attention narrow_products norms pooling quantization read_halves
    recomputation rotary simplify stored_weights
""".split()
KERNELS = """
    absorbed_grad append argsort attention attention_grad blas.matmul check ctc depthwise
    depthwise_conv depthwise_input_grad depthwise_weight_grad direct_conv direct_input_grad
    direct_weight_grad gemm half_matmul integer largest_product layer linear_cross_entropy loop
    max_pool_grad multiclass_nms nms proposals roi_align roi_align_grad scan scatter_rows
    small_matmul strips strips_input_grad strips_weight_grad training_attention weight_only winograd
    winograd_weight_grad
    onednn.batch_norm onednn.batch_norm_grad onednn.conv onednn.conv_input_grad
    onednn.conv_weight_grad onednn.matmul onednn.recurrence onednn.recurrence_grad
    cublas.matmul cublas.matmul64 cublas.recurrence cublas.recurrence_grad
    cudnn.attention cudnn.attention_grad cudnn.avg_pool cudnn.batch_norm cudnn.batch_norm_grad
    cudnn.conv cudnn.conv_input_grad cudnn.conv_weight_grad cudnn.max_pool
""".split()

# A name for all kernels of one library, or for one implementation, stands for these kernels.
_STANDS_FOR = {
    f"{library}.*": [kernel for kernel in KERNELS if kernel.startswith(f"{library}.")]
    for library in ("onednn", "cublas", "cudnn")
} | {implementation: ["small_matmul"] for implementation in ("bands", "dots", "panels", "stacks")}
_OWN = {*FEATURES, *PASSES, *KERNELS, *_STANDS_FOR}
_OPEN_DIALECTS = ("custom_op.", "py_op.", "onednn_op.")  # their ops are made at run time, or copied


def meaning_of(name: str) -> list[str]:
    """Returns the names that this one denies, which are none if it is unknown."""
    is_known = name in _OWN or forward_op(name) in PADDLE_OPS or name.startswith(_OPEN_DIALECTS)
    return _STANDS_FOR.get(name, [name]) if is_known else []


def forward_op(op: str) -> str:
    """Strips an op's name of its prefix, and of the endings of gradients and in-place forms."""
    return re.sub(r"^pd_op\.|(_(double_|triple_)?grad)*_?$", "", op)


def advice_on(unknown: str) -> str:
    """Suggests the nearest known name, if any is near."""
    if len(names := re.split(r"[\s;]+", unknown)) > 1 and all(map(meaning_of, names)):
        return f"Did you mean {','.join(names)!r}?"
    known = {*_OWN, *PADDLE_OPS, *(f"{op}_grad" for op in PADDLE_OPS)}
    near = difflib.get_close_matches(unknown.lower().removeprefix("pd_op."), known)
    return f"Did you mean {near[0]!r}?" if near else "FLAGS_bridge_report=1 shows the names in use."
