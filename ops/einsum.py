"""Translates Einstein summation. Each product becomes a batch of matrix products."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import Dim, Value, dims

from .matmul import matmul
from .registry import Outputs, require, translates


class _Term(NamedTuple):
    """A term is a tensor with a one-letter label for each axis."""

    value: Value
    labels: str

    def summed_to(self, kept: str) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(self.value.sum(axes), "".join(c for c in self.labels if c in kept))

    def arranged(self, order: str) -> Value:
        """Returns the value with its axes in `order`, and size 1 for each label that it lacks."""
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        moved = self.value.transpose(self.labels.index(c) for c in order if c in sizes)
        return moved.reshape(sizes.get(label, 1) for label in order)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], str]:
    left, arrow, result = equation.partition("->")
    require(arrow and "." not in equation, "its equation leaves axes implicit")
    inputs = left.split(",")
    ranks = [x.rank for x in operands]
    ir.expect(list(map(len, inputs)) == ranks, f"{equation} does not fit ranks of {ranks}")
    require(all(len(set(s)) == len(s) for s in (*inputs, result)), "it takes a diagonal")
    require(all(x.dtype.is_float for x in operands), "it needs floats")
    return list(map(_Term, operands, inputs)), result


def _product(a: _Term, b: _Term, kept: str) -> _Term:
    a, b = a.summed_to(kept + b.labels), b.summed_to(kept + a.labels)
    batch = "".join(c for c in kept if c in a.labels and c in b.labels)
    rows = "".join(c for c in a.labels if c not in b.labels)
    columns = "".join(c for c in b.labels if c not in a.labels)
    inner = "".join(c for c in a.labels if c not in kept)
    if not inner:
        return _Term(a.arranged(kept := batch + rows + columns) * b.arranged(kept), kept)

    order = batch + rows + inner + columns
    shape = ir.broadcast_shapes(a.arranged(order).shape, b.arranged(order).shape)
    sizes = dict(zip(order, shape, strict=True))

    def shape_of(labels: str) -> list[Dim]:
        return [sizes[label] for label in labels]

    def matrices(term: _Term, *sides: str) -> Value:
        labels = batch + "".join(sides)
        whole = term.arranged(labels).broadcast_to(shape_of(labels))
        return whole.reshape((*shape_of(batch), *(dims.product(shape_of(s)) for s in sides)))

    product = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(product.reshape(shape_of(batch + rows + columns)), batch + rows + columns)


def _contract(terms: Sequence[_Term], result: str) -> Value:
    require(len(terms) <= 2, "it has more than two operands")  # Paddle splits those into pairs
    term = functools.reduce(lambda a, b: _product(a, b, result), terms)
    return term.summed_to(result).arranged(result)


@translates("einsum", private=["inner_cache", "xshape"])
def einsum(x: list[Value], *, equation: str) -> Outputs:
    return {
        "out": _contract(*_parse(equation, x)),
        "inner_cache": [ir.full([0], 0, operand.dtype) for operand in x],
        "xshape": x,
    }


@translates("einsum_grad")
def einsum_grad(
    x_shape: list[Value], inner_cache: list[Value], out_grad: Value, *, equation: str
) -> list[Value]:
    """Returns the gradient of each operand. Despite its name, `x_shape` holds the operands."""
    terms, result = _parse(equation, x_shape)
    grads = []
    for i, (x, labels) in enumerate(terms):
        grad = _contract([_Term(out_grad, result), *terms[:i], *terms[i + 1 :]], labels)
        grads.append(
            ir.sum_to(grad.broadcast_to(ir.broadcast_shapes(grad.shape, x.shape)), x.shape)
        )
    return grads
