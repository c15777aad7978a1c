"""An optimizer's step over all its parameters, as plain data and as a graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ... import ir
from ...ir import DType, Graph, Origin, Value, trace
from ...ops import registry

_SCALAR_OPERANDS = ("beta1", "beta2", "epsilon")


class Clip(NamedTuple):
    kind: str  # "value", "norm" or "global_norm"
    limit: float
    lower_limit: float = 0.0


class Penalty(NamedTuple):
    """Weight decay that is added to the gradient."""

    order: int  # L1 or L2
    coefficient: float


class Update(NamedTuple):
    """Of one parameter, by the translator of Paddle's op."""

    op: str
    attrs: tuple[tuple[str, Any], ...]
    state: tuple[str, ...]  # the operands that the optimizer keeps
    shape: tuple[int, ...]
    dtype: DType
    rate_factor: float
    penalty: Penalty | None
    clipped: bool


class Step(NamedTuple):
    updates: tuple[Update, ...]
    clip: Clip | None
    rate_dtype: DType


def step_graph(step: Step) -> Graph:
    """Its inputs are the learning rate, then for each update the gradient, parameter and state."""
    with ir.tracing():
        rate = ir.placeholder("learning_rate", step.rate_dtype, ())
        operands = [_operands(update) for update in step.updates]
        gradients = [named["grad"] for named in operands]
        new: dict[Value, Value] = {}
        if step.clip:
            chosen = [
                g for g, update in zip(gradients, step.updates, strict=True) if update.clipped
            ]
            with trace.originating_from((Origin(f"clip_by_{step.clip.kind}", 0),)):
                clipped = dict(zip(chosen, _clipped(chosen, step.clip), strict=True))
            if step.clip.kind == "global_norm":  # Paddle does that one in place, but for scalars
                new |= {old: value for old, value in clipped.items() if old.rank}
            gradients = [clipped.get(gradient, gradient) for gradient in gradients]
        for position, (update, named) in enumerate(zip(step.updates, operands, strict=True)):
            with trace.originating_from((Origin(update.op, position),)):
                new.update(_updated(update, named, gradients[position], rate))
    inputs = (rate, *(value for named in operands for value in named.values()))
    return Graph(inputs, (), {i: new[value] for i, value in enumerate(inputs) if value in new})


def _operands(update: Update) -> dict[str, Value]:
    return {
        name: ir.placeholder(name, update.dtype, (1,) if name.endswith("_pow") else update.shape)
        for name in ("grad", "param", *update.state)
    }


def _clipped(gradients: Sequence[Value], clip: Clip) -> list[Value]:
    if clip.kind == "value":
        return [ir.clip(gradient, clip.lower_limit, clip.limit) for gradient in gradients]
    squares = [(gradient * gradient).sum() for gradient in gradients]
    if clip.kind == "global_norm" and gradients:
        total = ir.concat(
            [square.astype(DType.float64).reshape([1]) for square in squares], 0
        ).sum()
        squares = [total] * len(gradients)
    factors = {square: clip.limit / ir.maximum(ir.sqrt(square), clip.limit) for square in squares}
    return [
        g * factors[square].astype(g.dtype) for g, square in zip(gradients, squares, strict=True)
    ]


def _updated(
    update: Update, named: dict[str, Value], gradient: Value, rate: Value
) -> Iterator[tuple[Value, Value]]:
    param, attrs = named["param"], dict(update.attrs)
    if penalty := update.penalty:
        sign = (param > 0).astype(param.dtype) - (param < 0).astype(param.dtype)
        gradient += (sign if penalty.order == 1 else param) * penalty.coefficient
    scalars = {n: ir.full((), attrs[n], param.dtype) for n in _SCALAR_OPERANDS if n in attrs}
    operands = named | scalars | {"grad": gradient, "learning_rate": rate * update.rate_factor}
    results = registry.lookup(update.op)(operands, attrs, ["param_out"])
    for name in ("param", *update.state):
        result = results[f"{name}_out"]
        assert isinstance(result, Value)
        yield named[name], result
