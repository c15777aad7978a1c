"""Defines RoIAlign (He et al., 2017), which pools each box of an image to a grid of bins.

A box is left, top, right and bottom, and `counts` says how many each image has. The number of
samples in a bin depends on the box unless `samples` is positive, which no primitive can express.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .graph import Type, expect
from .opaque import OpaqueOp

Array: TypeAlias = NDArray[Any]


def _pooled_type(x: Type, boxes: Type, counts: Type, *, bins: tuple[int, int], **_: Any) -> Type:
    fits = len(x.shape) == 4 and counts == (DType.int64, x.shape[:1])
    expect(
        fits and (boxes.dtype, boxes.shape[1:]) == (x.dtype, (4,)), f"cannot pool {boxes} of {x}"
    )
    return Type(x.dtype, (boxes.shape[0], x.shape[1], *bins))


def _gradient_types(
    like: Type, boxes: Type, counts: Type, dy: Type, **attrs: Any
) -> dict[str, Type]:
    expect(dy == _pooled_type(like, boxes, counts, **attrs), f"{dy} is not of {boxes} and {like}")
    return {"out": like}


def _weights(
    box: Array,
    image: tuple[int, ...],
    is_gradient: bool,
    *,
    bins: tuple[int, int],
    scale: float,
    samples: int,
    aligned: bool,
) -> list[Array]:
    """Returns a matrix for each axis, with each bin's weight for each pixel."""
    matrices = []
    ends = (box * box.dtype.type(scale) - box.dtype.type(aligned / 2)).reshape(2, 2).T[::-1]
    for (start, end), count, size in zip(ends, bins, image, strict=True):
        length = end - start if aligned and not is_gradient else max(end - start, 1)
        step = box.dtype.type(length) / box.dtype.type(count)
        each = samples if samples > 0 else int(np.nan_to_num(np.ceil(step)).clip(0))
        at = start + step * (np.arange(count)[:, None] + (np.arange(each) + 0.5) / each)
        shares = (1 - abs(at.clip(0, size - 1)[..., None] - np.arange(size))).clip(0)
        matrices.append((shares * ((at >= -1) & (at <= size))[..., None]).sum(1) / each)
    return matrices


def _owners(counts: Array) -> Array:
    return np.repeat(np.arange(len(counts)), counts)


def _pool(x: Array, boxes: Array, counts: Array, **attrs: Any) -> dict[str, Array]:
    out = np.zeros((len(boxes), x.shape[1], *attrs["bins"]))
    for i, (box, image) in enumerate(zip(boxes, _owners(counts), strict=True)):
        rows, columns = _weights(box, x.shape[2:], False, **attrs)
        out[i] = rows @ x[image] @ columns.T
    return {"out": out}


def _spread(like: Array, boxes: Array, counts: Array, dy: Array, **attrs: Any) -> dict[str, Array]:
    out = np.zeros(like.shape)
    for box, image, grad in zip(boxes, _owners(counts), dy, strict=True):
        rows, columns = _weights(box, like.shape[2:], True, **attrs)
        out[image] += rows.T @ grad @ columns
    return {"out": out}


ROI_ALIGN = OpaqueOp(
    "roi_align", lambda *x, **attrs: {"out": _pooled_type(*x, **attrs)}, _pool, _weights
)
# The first operand only gives the shape. As in Paddle, a box counts as at least a pixel wide here.
ROI_ALIGN_GRAD = OpaqueOp("roi_align_grad", _gradient_types, _spread, _weights)
