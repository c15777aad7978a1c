"""Translates LSTM, GRU and simple recurrent networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, fused
from paddle_bridge.ir.recurrence import CELLS, RECURRENCE, RECURRENCE_GRAD

from .dropout import dropout_grad, kept_at_random
from .registry import Outputs, corrects_paddle, require, translates

_CELL_OF_MODE = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}


class _Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value
    hidden_bias: Value


class _SweepGrads(NamedTuple):
    x: Value
    weights: _Weights
    states: list[Value]


def _rows(sequence: Value) -> Value:
    steps, batch, width = sequence.shape
    return sequence.reshape((steps * batch, width))


class _Sweep:
    """A sweep is one layer run in one direction."""

    def __init__(
        self,
        x: Value,
        weights: _Weights,
        states: Sequence[Value],
        lengths: Value | None,
        cell: str,
        reverse: bool,
    ) -> None:
        units = states[0].shape[1]
        width = CELLS[cell].gates * units
        shapes = [(width, x.shape[2]), (width, units), (width,), (width,)]
        weights = _Weights(*map(ir.with_shape, weights, shapes, ["a weight"] * 4))
        self._x, self._weights, self._lengths, self._reverse = x, weights, lengths, reverse
        self._attrs = {"cell": cell, "reverse": reverse}
        projected = fused.linear(_rows(x), weights.input.transpose([1, 0]), weights.input_bias)
        self._results = RECURRENCE.node(
            projected.reshape((*x.shape[:2], width)),
            weights.hidden,
            weights.hidden_bias,
            *(*states, None)[:2],
            lengths,
            **self._attrs,
        ).outputs

    def _hiddens(self, *, after: bool) -> Value:
        start = int(after != self._reverse)
        return ir.slice_axis(self._results["hiddens"], 0, start, self._x.shape[0])

    @property
    def out(self) -> Value:
        out = self._hiddens(after=True)
        if self._lengths is None:
            return out
        return ir.where(ir.iota(out.shape, 0) < ir.along(self._lengths, 1, 3), out, 0)

    @property
    def last_states(self) -> list[Value]:
        histories = (self._results.get(name) for name in ("hiddens", "memories"))
        return [_at(h, 0 if self._reverse else self._x.shape[0]) for h in histories if h]

    def backward(self, dout: Value, dstates: Sequence[Value]) -> _SweepGrads:
        grads = RECURRENCE_GRAD.node(
            self._results["saved"],
            self._weights.hidden,
            self._results["hiddens"],
            self._results.get("memories"),
            dout,
            *(*dstates, None)[:2],
            self._lengths,
            **self._attrs,
        ).outputs
        dprojected = _rows(grads["dprojected"])
        drecurrent = _rows(grads["drecurrent"]) if "drecurrent" in grads else dprojected
        dweights = _Weights(
            fused.matmul(dprojected.transpose([1, 0]), _rows(self._x)),
            fused.matmul(drecurrent.transpose([1, 0]), _rows(self._hiddens(after=False))),
            dprojected.sum(0),
            drecurrent.sum(0),
        )
        dx = fused.matmul(dprojected, self._weights.input).reshape(self._x.shape)
        return _SweepGrads(dx, dweights, [grads[n] for n in ("dhidden", "dmemory") if n in grads])


def _at(x: Value, position: ir.Dim) -> Value:
    return ir.slice_axis(x, 0, position, 1).reshape(x.shape[1:])


def _stacked(states: Sequence[Sequence[Value]]) -> list[Value]:
    """Stacks the states of all sweeps into one tensor for each kind of state."""
    kinds = zip(*states, strict=True)
    return [ir.concat([ir.unsqueeze(state, 0) for state in kind], 0) for kind in kinds]


@dataclass(frozen=True)
class _Dropout:
    """Applies dropout between layers. As in Paddle, all layers share one mask."""

    kept: Value | None
    probability: float

    def __call__(self, x: Value, layer: int) -> Value:
        if self.kept is None or layer == 0:
            return x
        kept = ir.with_shape(self.kept, x.shape, "the mask")
        return dropout_grad(kept, x, p=self.probability, is_test=False, mode="upscale_in_train")


class _Network:
    def __init__(
        self,
        x: Value,
        states: Sequence[Value],
        weights: Sequence[Value],
        lengths: Value | None,
        dropout: _Dropout,
        mode: str,
        layers: int,
        is_bidirec: bool,
    ) -> None:
        require(mode in _CELL_OF_MODE, f"the mode {mode} is not supported")
        cell, directions = _CELL_OF_MODE[mode], 1 + is_bidirec
        count = layers * directions
        require(len(weights) == 4 * count, "a weight or a bias is missing")
        ir.expect(x.rank == 3, f"needs a sequence of shape [time, batch, width], got {x.type}")
        ir.expect(len(states) == 1 + CELLS[cell].has_memory, f"has {len(states)} initial states")
        self._dropout, self._state_shape = dropout, (count, x.shape[1], weights[1].shape[-1])
        states = [ir.with_shape(s, self._state_shape, "the initial state") for s in states]
        lengths = lengths and _checked_lengths(lengths, x)

        self.layers: list[list[_Sweep]] = []
        for layer, first in enumerate(range(0, count, directions)):
            x, sweeps = dropout(x, layer), []
            for i in range(first, first + directions):
                own = _Weights(*weights[2 * i :][:2], *weights[2 * (count + i) :][:2])
                sweeps.append(_Sweep(x, own, [_at(s, i) for s in states], lengths, cell, i > first))
            x = ir.concat([sweep.out for sweep in sweeps], 2)
            self.layers.append(sweeps)
        self.out = x

    def backward(self, dout: Value, dstates: Sequence[Value]) -> Outputs:
        dout, units = ir.with_shape(dout, self.out.shape, "the gradient"), self._state_shape[2]
        dstates = [ir.with_shape(d, self._state_shape, "the gradient") for d in dstates]
        grads: list[_SweepGrads] = []
        for layer, sweeps in reversed(list(enumerate(self.layers))):
            own = [
                sweep.backward(
                    ir.slice_axis(dout, 2, i * units, units),
                    [_at(d, layer * len(sweeps) + i) for d in dstates],
                )
                for i, sweep in enumerate(sweeps)
            ]
            dout = self._dropout(sum((other.x for other in own[1:]), own[0].x), layer)
            grads[:0] = own
        matrices, biases = ([w for g in grads for w in g.weights[i : i + 2]] for i in (0, 2))
        return {
            "x_grad": dout,
            "pre_state_grad": _stacked([g.states for g in grads]),
            "weight_list_grad": matrices + biases,
        }


def _checked_lengths(lengths: Value, x: Value) -> Value:
    lengths = ir.with_shape(lengths, x.shape[1:2], "sequence_length").astype(DType.int64)
    invalid = (lengths < 0) | (lengths > x.shape[0])
    ir.check(invalid, lengths, "each sequence length must be from 0 to the number of steps")
    return lengths


def _drops(probability: float, layers: int, is_test: bool) -> bool:
    return probability > 0 and layers > 1 and not is_test


@translates("rnn", private=("reserve", "dropout_state_out"))
def rnn(
    x: Value,
    pre_state: list[Value],
    weight_list: list[Value],
    sequence_length: Value | None,
    dropout_state_in: Value | None,
    *,
    dropout_prob: float,
    is_bidirec: bool,
    num_layers: int,
    mode: str,
    seed: int = 0,
    is_test: bool = False,
) -> Outputs:
    """Translates a whole network. Unlike Paddle's, its `reserve` holds only the dropout mask."""
    kept = None
    if _drops(dropout_prob, num_layers, is_test):
        width = weight_list[1].shape[-1] * (1 + is_bidirec)
        kept = kept_at_random((*x.shape[:2], width), dropout_prob, seed)
    dropout = _Dropout(kept, dropout_prob)
    network = _Network(
        x, pre_state, weight_list, sequence_length, dropout, mode, num_layers, is_bidirec
    )
    return {
        "out": network.out,
        "state": _stacked([sweep.last_states for layer in network.layers for sweep in layer]),
        "reserve": kept or ir.full((), False, DType.bool),
        "dropout_state_out": ir.full([0], 0, DType.uint8),
    }


@translates("rnn_grad")
def rnn_grad(
    x: Value,
    pre_state: list[Value],
    weight_list: list[Value],
    sequence_length: Value | None,
    out: Value,
    dropout_state_out: Value,
    reserve: Value,
    out_grad: Value,
    state_grad: list[Value],
    *,
    dropout_prob: float,
    is_bidirec: bool,
    num_layers: int,
    mode: str,
    is_test: bool = False,
) -> Outputs:
    """Rebuilds the forward pass and returns its gradients.

    If the forward op is in the same segment, the two forward passes are merged into one.
    """
    require(reserve.dtype is DType.bool, "Paddle runs its forward op")
    corrects_paddle(is_bidirec and sequence_length, "both directions with lengths")
    dropout = _Dropout(reserve if _drops(dropout_prob, num_layers, is_test) else None, dropout_prob)
    network = _Network(
        x, pre_state, weight_list, sequence_length, dropout, mode, num_layers, is_bidirec
    )
    return network.backward(out_grad, state_grad)


@translates("coalesce_tensor", mistyped=("fused_output",))
def coalesce_tensor(
    input: list[Value], *, copy_data: bool, set_constant: bool, use_align: bool
) -> Outputs:
    """Joins tensors into one buffer.

    Recurrent layers emit this op to lay their weights out for cuDNN, and never read the result.
    """
    require(copy_data and not set_constant and not use_align, "it does not just join its operands")
    return {"output": input, "fused_output": ir.concat([x.reshape([x.size]) for x in input], 0)}
