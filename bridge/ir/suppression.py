"""Defines greedy non-maximum suppression, and the two ops of detectors that are built on it.

A box is left, top, right and bottom. Each result has room for the most rows that there can be, and
zeros after those that there are, whose number for each image is in `counts`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import dims
from .dims import Dim
from .dtypes import DType
from .graph import Type, expect
from .opaque import OpaqueOp

Array: TypeAlias = NDArray[Any]


def _padded(rows: Sequence[Any], count: Dim, *shape: int) -> Array:
    out = np.zeros((dims.estimate(count), *shape))
    out[: len(rows)] = np.reshape(rows, (len(rows), *shape))
    return out


def _intersections(box: Array, others: Array) -> Array:
    """Returns their widths and heights, which are negative for boxes that lie apart."""
    return np.asarray(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]))


def _survivors(boxes: Array, *, threshold: float, decay: float, in_pixels: bool) -> list[int]:
    """Suppresses as detectors do. Boxes `in_pixels` include their last pixel."""
    number, kept = boxes.dtype.type, list[int]()
    limit, extra, sides = number(threshold), number(in_pixels), boxes[:, 2:] - boxes[:, :2]
    areas = np.where((sides < 0).any(1), number(0), (sides + extra).prod(1))
    for i, box in enumerate(boxes):
        shared = (_intersections(box, others := boxes[kept]) + extra).prod(1)
        is_apart = ((others[:, :2] > box[2:]) | (others[:, 2:] < box[:2])).any(1)
        if (np.where(is_apart, 0, shared / (areas[i] + areas[kept] - shared)) <= limit).all():
            kept.append(i)
            limit *= number(decay if decay < 1 and limit > 0.5 else 1)
    return kept


def _nms_types(boxes: Type, *, threshold: float) -> dict[str, Type]:
    expect(boxes.shape[1:] == (4,), f"{boxes} is no list of boxes")
    return {"out": Type(DType.int64, boxes.shape[:1]), "counts": Type(DType.int32, (1,))}


def _nms(boxes: Array, *, threshold: float) -> dict[str, Array]:
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), list[int]()
    for i, box in enumerate(boxes):
        shared = _intersections(box, boxes[kept]).clip(0).prod(1)
        if not (shared / (areas[i] + areas[kept] - shared) > boxes.dtype.type(threshold)).any():
            kept.append(i)
    return {"out": _padded(kept, len(boxes)), "counts": np.array([len(kept)])}


def _most_detections(scores: Sequence[Dim], images: Dim, most_kept: int) -> Dim:
    return images * most_kept if most_kept >= 0 else dims.product(scores)


def _multiclass_types(
    boxes: Type, scores: Type, sizes: Type | None, *, most_kept: int, **_: Any
) -> dict[str, Type]:
    shape = scores.shape
    expect(len(shape) == (2 if sizes else 3), f"the scores cannot be {scores}")
    expect(boxes == (scores.dtype, (shape[0], shape[-1], 4)), f"{scores} does not fit {boxes}")
    expect(not sizes or (sizes.dtype, len(sizes.shape)) == (DType.int64, 1), "the sizes are wrong")
    images = (sizes or scores).shape[0]
    rows = _most_detections(shape, images, most_kept)
    return {
        "out": Type(boxes.dtype, (rows, 6)),
        "index": Type(DType.int32, (rows, 1)),
        "counts": Type(DType.int32, (images,)),
    }


def _multiclass(
    boxes: Array,
    scores: Array,
    sizes: Array | None,
    *,
    least_score: float,
    most_offered: int,
    most_kept: int,
    background: int,
    **suppression: Any,
) -> dict[str, Array]:
    places = np.arange(boxes.size // 4).reshape(boxes.shape[:2])
    if sizes is None:
        images = [*zip(scores, np.broadcast_to(places[:, None], scores.shape), strict=True)]
    else:
        ranges = (slice(end - n, end) for n, end in zip(sizes, sizes.cumsum(), strict=True))
        images = [(scores[each].T, places[each].T) for each in ranges]
    boxes, found, counts = boxes.reshape(-1, 4), [], list[int]()

    def by_class(detection: tuple[int, float, int]) -> tuple[int, int]:
        return detection[0], 0 if sizes is None else detection[2]

    for table, index in images:
        kept = []
        for label in (c for c in range(len(table)) if c != background):
            order = np.argsort(-table[label], kind="stable")
            order = order[table[label, order] > scores.dtype.type(least_score)]
            order = order if most_offered < 0 else order[:most_offered]
            order = order[_survivors(boxes[index[label, order]], **suppression)]
            kept += [(label, table[label, i], index[label, i]) for i in order]
        best = sorted(sorted(kept, key=by_class), key=lambda detection: -detection[1])
        found += sorted(best if most_kept < 0 else best[:most_kept], key=by_class)
        counts.append(len(found) - sum(counts))
    rows = _most_detections(scores.shape, len(images), most_kept)
    return {
        "out": _padded([(label, score, *boxes[i]) for label, score, i in found], rows, 6),
        "index": _padded([i for *_, i in found], rows, 1),
        "counts": np.array(counts),
    }


def _most_proposals(images: Dim, anchors: Dim, most_offered: int) -> Dim:
    return images * (most_offered if most_offered > 0 else anchors + 1)


def _proposal_types(
    scores: Type, deltas: Type, sides: Type, *anchors: Type, most_offered: int, **_: Any
) -> dict[str, Type]:
    dtype, shape = scores
    fits = len(shape) == 2 and deltas == (dtype, (*shape, 4)) and sides == (dtype, (shape[0], 2))
    expect(fits and anchors == ((dtype, (shape[1], 4)),) * 2, f"the operands do not fit {scores}")
    rows = _most_proposals(shape[0], shape[1], most_offered)
    return {
        "out": Type(dtype, (rows, 4)),
        "out_scores": Type(dtype, (rows, 1)),
        "counts": Type(DType.int32, shape[:1]),
    }


def _proposals(
    scores: Array,
    deltas: Array,
    sides: Array,
    anchors: Array,
    variances: Array,
    *,
    least_side: float,
    most_offered: int,
    most_kept: int,
    **suppression: Any,
) -> dict[str, Array]:
    extra = scores.dtype.type(suppression["in_pixels"])
    size, found = anchors[:, 2:] - anchors[:, :2] + extra, []
    for own, moves, limits in zip(scores, variances * deltas, sides[:, ::-1], strict=True):
        centre = moves[:, :2] * size + (anchors[:, :2] + size / 2)
        half = np.exp(np.minimum(moves[:, 2:], scores.dtype.type(np.log(1000 / 16)))) * size / 2
        low, high = (
            x.clip(None, limits - extra).clip(0) for x in (centre - half, centre + half - extra)
        )
        visible = high - low + extra
        is_valid = (visible >= max(least_side, 1)) & ((low + visible / 2 <= limits) | (not extra))
        order = np.argsort(-own, kind="stable")[: most_offered if most_offered > 0 else None]
        rows = np.column_stack([low, high, own])[order[is_valid[order].all(1)]]
        if suppression["threshold"] > 0:
            rows = rows[_survivors(rows[:, :4], **suppression)[: max(most_kept, 0) or None]]
        found.append(rows if len(rows) else np.zeros((1, 5)))
    count = _most_proposals(len(scores), len(anchors), most_offered)
    out = _padded([row for rows in found for row in rows], count, 5)
    return {"out": out[:, :4], "out_scores": out[:, 4:], "counts": np.array([*map(len, found)])}


# This op lists the boxes whose overlap with each earlier survivor is at most the threshold.
NMS = OpaqueOp("nms", _nms_types, _nms)
# This op gives rows of a label, a score and a box. With the `sizes` of the images' ranges of
# candidates, it takes [candidate, class, 4] and [candidate, class]. Without, it takes
# [image, candidate, 4] and [image, class, candidate].
MULTICLASS_NMS = OpaqueOp("multiclass_nms", _multiclass_types, _multiclass, _survivors)
# This op proposes regions as Faster R-CNN does (Ren et al., 2015). Equal scores come in any order,
# and so do all without a threshold. The CPU gives Paddle's.
PROPOSALS = OpaqueOp("proposals", _proposal_types, _proposals, _survivors)
