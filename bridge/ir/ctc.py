"""Defines the loss of connectionist temporal classification (Graves et al., 2006).

The NumPy definition uses the forward-backward algorithm.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .graph import Type, expect
from .opaque import OpaqueOp

Array: TypeAlias = NDArray[Any]


def _types(
    log_probs: Type, labels: Type, steps: Type, lengths: Type, *, blank: int
) -> dict[str, Type]:
    expect(len(log_probs.shape) == 3 and log_probs.dtype.is_float, f"cannot align {log_probs}")
    counts = Type(DType.int64, log_probs.shape[1:2])
    fits = len(labels.shape) == 2 and steps == lengths == counts == (labels.dtype, labels.shape[:1])
    expect(fits, f"cannot align {log_probs} with {labels}, {steps} and {lengths}")
    return {"loss": Type(log_probs.dtype, counts.shape), "grad": log_probs}


def _forward_variables(emitted: Array, states: Array) -> Array:
    """Returns the log-probability of all paths that are in each state after each step."""
    may_skip = np.zeros(len(states), bool)
    may_skip[2:] = states[2:] != states[:-2]
    alpha = np.full(emitted.shape, -np.inf)
    alpha[0, :2] = emitted[0, :2]
    for t in range(1, len(emitted)):
        before = np.pad(alpha[t - 1], (2, 0), constant_values=-np.inf)
        ways = before[2:], before[1:-1], np.where(may_skip, before[:-2], -np.inf)
        alpha[t] = emitted[t] + np.logaddexp.reduce(ways)
    return alpha


def _define(
    log_probs: Array, labels: Array, steps: Array, lengths: Array, *, blank: int
) -> dict[str, Array]:
    loss, grad = np.zeros(len(labels), log_probs.dtype), np.zeros_like(log_probs)
    for n, (count, length) in enumerate(zip(steps, lengths, strict=True)):
        label = labels[n, :length]
        if count == 0 or length + np.sum(label[1:] == label[:-1]) > count:
            continue
        states = np.full(2 * length + 1, blank)
        states[1::2] = label
        emitted = log_probs[:count, n][:, states].astype(np.float64)
        alpha = _forward_variables(emitted, states)
        beta = _forward_variables(emitted[::-1, ::-1], states[::-1])[::-1, ::-1]
        total = np.logaddexp.reduce(alpha[-1, -2:])
        paths = np.nan_to_num(np.exp(alpha + beta - emitted - total))
        loss[n], grad[:count, n] = -total, np.exp(log_probs[:count, n])
        np.subtract.at(grad[:count, n].T, states, paths.T)
    return {"loss": loss, "grad": grad}


# This op maps log-probabilities of shape [time, batch, classes] to each sequence's loss and its
# gradient with respect to the logits. Both are zero for a label that is too long to be aligned.
CTC = OpaqueOp("ctc", _types, _define)
