"""Defines the part of one recurrent layer, in one direction, that must step through time.

The projection of the inputs, and the gradients of all weights, are ordinary matrix products.
Sequences are `[time, batch, width]`. A history of states has one more step, for the initial state,
which comes last if time is reversed. Beyond its length, a sequence keeps its state.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .graph import Type, expect
from .opaque import OpaqueOp

Array: TypeAlias = NDArray[Any]


class Cell(NamedTuple):
    """Describes a kind of recurrent cell."""

    gates: int  # blocks of rows in the weights
    saved: int  # activations that each unit keeps for its gradient
    has_memory: bool = False  # a second state, besides the hidden one


CELLS = {
    "lstm": Cell(gates=4, saved=4, has_memory=True),  # input, forget, candidate, output
    "gru": Cell(gates=3, saved=4),  # reset, update, candidate
    "tanh": Cell(gates=1, saved=1),
    "relu": Cell(gates=1, saved=1),
}


def _present(**outputs: Any) -> dict[str, Any]:
    return {name: output for name, output in outputs.items() if output is not None}


def _forward_types(
    projected: Type,
    weight: Type,
    bias: Type,
    hidden: Type,
    memory: Type | None,
    lengths: Type | None,
    *,
    cell: str,
    reverse: bool,
) -> dict[str, Type]:
    kind, dtype = CELLS[cell], projected.dtype
    (steps, batch, width), units = projected.shape, weight.shape[-1]
    state = Type(dtype, (batch, units))
    expect(
        width == kind.gates * units
        and (weight, bias) == (Type(dtype, (width, units)), Type(dtype, (width,)))
        and (hidden, memory) == (state, state if kind.has_memory else None)
        and lengths in (None, Type(DType.int64, (batch,))),
        f"{cell} cells cannot step through {projected} with the weights {weight} from {hidden}",
    )
    history = Type(dtype, (steps + 1, batch, units))
    saved = Type(dtype, (steps, batch, kind.saved * units))
    return _present(hiddens=history, memories=memory and history, saved=saved)


def _backward_types(
    saved: Type,
    weight: Type,
    hiddens: Type,
    memories: Type | None,
    dout: Type,
    dhidden: Type,
    dmemory: Type | None,
    lengths: Type | None,
    *,
    cell: str,
    reverse: bool,
) -> dict[str, Type]:
    steps, batch, units = dout.shape
    gates = Type(dout.dtype, (steps, batch, CELLS[cell].gates * units))
    bias = Type(dout.dtype, gates.shape[2:])
    forward = _forward_types(
        gates, weight, bias, dhidden, dmemory, lengths, cell=cell, reverse=reverse
    )
    given = _present(hiddens=hiddens, memories=memories, saved=saved)
    expect(given == forward, f"{dout} is not the gradient of a recurrence that gave {given}")
    drecurrent = gates if cell == "gru" else None  # for the rest, it equals `dprojected`
    return _present(dprojected=gates, drecurrent=drecurrent, dhidden=dhidden, dmemory=dmemory)


def _timeline(steps: int, reverse: bool) -> list[tuple[int, int, int]]:
    """Returns each time step in order, with the history indices of its old and new states."""
    return [(t, t + reverse, t + 1 - reverse) for t in range(steps)[:: -1 if reverse else 1]]


def _active(time: int, lengths: Array | None) -> Any:
    return True if lengths is None else (time < lengths)[:, None]


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _step(cell: str, projected: Array, recurrent: Array, hidden: Array, memory: Array) -> Any:
    """Returns the new hidden state, the new memory, and the activations to save."""
    if cell == "lstm":
        i, f, g, o = np.hsplit(projected + recurrent, 4)
        i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
        memory = f * memory + i * g
        return o * np.tanh(memory), memory, [i, f, g, o]
    if cell == "gru":
        r, z, _ = map(_sigmoid, np.hsplit(projected + recurrent, 3))
        recalled = np.hsplit(recurrent, 3)[2]
        n = np.tanh(np.hsplit(projected, 3)[2] + r * recalled)
        return n + z * (hidden - n), memory, [r, z, n, recalled]
    total = projected + recurrent
    hidden = np.tanh(total) if cell == "tanh" else np.where(total > 0, total, 0)
    return hidden, memory, [hidden]


def _forward(
    projected: Array,
    weight: Array,
    bias: Array,
    hidden: Array,
    memory: Array | None,
    lengths: Array | None,
    *,
    cell: str,
    reverse: bool,
) -> dict[str, Array]:
    steps, (batch, units) = len(projected), hidden.shape
    hiddens, memories = np.zeros((2, steps + 1, batch, units))
    saved = np.zeros((steps, batch, CELLS[cell].saved * units))
    hiddens[steps * reverse], memories[steps * reverse] = hidden, 0 if memory is None else memory
    for time, before, after in _timeline(steps, reverse):
        active, h, c = _active(time, lengths), hiddens[before], memories[before]
        new_h, new_c, activations = _step(cell, projected[time], h @ weight.T + bias, h, c)
        hiddens[after], memories[after] = np.where(active, new_h, h), np.where(active, new_c, c)
        saved[time] = np.where(active, np.hstack(activations), 0)
    return {"hiddens": hiddens, "memories": memories, "saved": saved}


def _step_back(
    cell: str, saved: Array, hidden: Array, memory: Array, dh: Array, dc: Array
) -> tuple[Any, ...]:
    """Returns the gradients of `_step`'s operands, in their order."""
    if cell == "lstm":
        i, f, g, o = np.hsplit(saved, 4)
        squashed = np.tanh(f * memory + i * g)
        dc = dc + dh * o * (1 - squashed**2)
        di, df, dg = dc * g * i * (1 - i), dc * memory * f * (1 - f), dc * i * (1 - g**2)
        dgates = np.hstack([di, df, dg, dh * squashed * o * (1 - o)])
        return dgates, dgates, 0, dc * f
    if cell == "gru":
        r, z, n, recalled = np.hsplit(saved, 4)
        dn = dh * (1 - z) * (1 - n**2)
        dr, dz = dn * recalled * r * (1 - r), dh * (hidden - n) * z * (1 - z)
        return np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r]), dh * z, dc
    dgates = dh * (1 - saved**2) if cell == "tanh" else np.where(saved > 0, dh, 0)
    return dgates, dgates, 0, dc


def _backward(
    saved: Array,
    weight: Array,
    hiddens: Array,
    memories: Array | None,
    dout: Array,
    dhidden: Array,
    dmemory: Array | None,
    lengths: Array | None,
    *,
    cell: str,
    reverse: bool,
) -> dict[str, Array]:
    dprojected, drecurrent = np.zeros((2, *dout.shape[:2], len(weight)))
    dh, dc = dhidden, np.zeros_like(dhidden) if dmemory is None else dmemory
    memories = np.zeros_like(hiddens) if memories is None else memories
    for time, before, _ in reversed(_timeline(len(dout), reverse)):
        grads = _step_back(
            cell, saved[time], hiddens[before], memories[before], dh + dout[time], dc
        )
        idle: tuple[Any, ...] = (0, 0, dh, dc)
        dprojected[time], drecurrent[time], dh, dc = (
            np.where(_active(time, lengths), *pair) for pair in zip(grads, idle, strict=True)
        )
        dh = dh + drecurrent[time] @ weight
    return {"dprojected": dprojected, "drecurrent": drecurrent, "dhidden": dh, "dmemory": dc}


RECURRENCE = OpaqueOp("recurrence", _forward_types, _forward)
# This op takes the cotangents of each step's output and of the last states. It ignores `dout`
# beyond each sequence's length.
RECURRENCE_GRAD = OpaqueOp("recurrence_grad", _backward_types, _backward)
