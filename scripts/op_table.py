"""Writes docs/ops.md from the registry of translators."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from paddle_bridge.ops.registry import TRANSLATORS

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
INTRODUCTION = """\
# Supported ops

<!-- Written by scripts/op_table.py. -->

The engine runs these {forward} ops and {backward} gradient ops, by their names in Paddle's PIR.
An in-place form such as `relu_` counts as its plain form. The engine also runs
[loops](loops.md) and [the ops that select boxes](detection.md). Paddle runs any other op, such as
the random `uniform`, and [the HTML report](diagnostics.md#the-html-report) says which and why.

- Tensors may be `float32`, `float64`, `int64`, `int32`, `int8`, `uint8`, `bool` or of a
  [half type](half-precision.md), with any size open, empty or 0-D. An op on another type stays with
  Paddle.
- Axes, shapes and slice bounds must be constants, or computed from the sizes of tensors and from
  integers that are fed. In [a routine](detection.md#sizes-that-depend-on-the-data), the data may
  decide a shape or a bound too.
- In dygraph on the CPU, `paddle.arange` can call the kernel `arange_tensor`, which Paddle runs.
- Most ops in the last column have no gradient, or one that Paddle builds from other ops.

| Family | With their gradient ops | Alone |
|---|---|---|
"""
HIGHER_ORDER = """
These have gradients of their gradients: {}. Paddle builds those of many others from the ops above.
`adam` also takes a sparse gradient in dygraph.
"""
NOTES = """
## Exports from GPU builds

Paddle's GPU builds save `linear_v2`, `var`, `std` and `nansum` where a CPU build saves several
simpler ops. The engine runs either form. Stock Paddle's CPU build has no kernel for `rms_norm`.
With the bridge on, `paddle.nn.functional.rms_norm` works in dygraph, in programs and in served
models.

The ops that only GPU builds can run are for inference. Each gives what the same layer gives in a
CPU build, and has not been compared with Paddle's GPU kernel. Attention with dropout, and
`flash_attn` with a causal mask and unequal lengths, are declined. Paddle then raises, as it has no
kernel for them.

## Quirks that are kept

Scripts depend on these, so the bridge does as Paddle does:

- `relu(NaN)` is 0, and `argmax` skips NaN.
- Batch norm passes a batch of one value a channel through unchanged, and learns nothing from it.
  Its running variance is the biased one.
- Of equal maxima in a pooling window, the first takes the whole gradient.
- A window that overhangs the image by less than its stride still gives one output.
- Interpolation computes its coordinates in float32, so the same pixel is the nearest.
- Without `stable=True`, `topk` and `argsort` put equal values in Paddle's own order on the CPU.
  On a GPU the first comes first. The same goes for the positions from `kthvalue` and `median`.
- `searchsorted` puts NaN and both infinities at the end.
- `lp_pool2d` takes powers of the elements themselves, not of their magnitudes.
- A shift by a negative count, or by the type's width or more, shifts every bit out.
"""


def forward_of(op: str) -> str:
    """Returns the forward op of a gradient op, and any other op unchanged."""
    if op == "adam_dense_param_sparse_grad":
        return "adam"
    return re.sub(r"(_double|_triple|_grad)?_grad(?=\d*$)", "", op)


def family_of(op: str) -> str:
    """Returns the title that follows "Translates" in the docstring of the translator's module."""
    docstring = inspect.getdoc(inspect.getmodule(TRANSLATORS[op].function)) or ""
    title = re.split(r"\.(?:\s|$)", docstring)[0].removeprefix("Translates ")
    return title[:1].upper() + title[1:]


def listed(ops: Iterable[str]) -> str:
    return ", ".join(f"`{op}`" for op in sorted(ops))


def page() -> str:
    ops = {op for op in TRANSLATORS if not op.startswith("builtin.")}
    higher = {op for op in ops if re.search("_(double|triple|grad)_grad", op)}
    differentiable = {forward_of(op) for op in ops if forward_of(op) != op and "sparse" not in op}
    forward = set(map(forward_of, ops))
    families = defaultdict(set)
    for op in forward:
        families[family_of(op)].add(op)
    rows = (
        f"| {family} | {listed(members & differentiable)} | {listed(members - differentiable)} |\n"
        for family, members in sorted(families.items())
    )
    introduction = INTRODUCTION.format(forward=len(forward), backward=len(differentiable))
    return (
        introduction
        + "".join(rows)
        + HIGHER_ORDER.format(listed(set(map(forward_of, higher))))
        + NOTES
    )


if __name__ == "__main__":
    PAGE.write_text(page())
