"""Runs a graph in NumPy. It is the definition of each primitive, and the oracle for backends."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import dims
from .dims import Dim, Shape, Symbol
from .elementwise import Arithmetic
from .fused_op import FusedOp
from .graph import Graph, Node, Value
from .opaque import OpaqueOp
from .primitives import identity_of

Array: TypeAlias = NDArray[Any]
Sizes: TypeAlias = dict[Symbol, Any]

UFUNCS: dict[str, Any] = {
    "negate": np.negative,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "atan": np.arctan,
    "round_even": np.rint,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}
_ON_ARRAYS = {"floordiv": np.floor_divide, "min": np.minimum, "max": np.maximum}


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Returns the outputs, and writes the updates into `inputs`.

    A failed check raises ValueError.
    """
    with np.errstate(all="ignore"):
        results = _run(graph, inputs, bind_sizes(graph, inputs), graph.results)
    results = [np.array(result, order="C") for result in results]  # no view of an input survives
    for position, result in zip(graph.updates, results[len(graph.outputs) :], strict=False):
        inputs[position][...] = result
    return results[: len(graph.outputs)]


def bind_sizes(graph: Graph, inputs: Sequence[Array]) -> Sizes:
    """Returns each symbol's value. Raises ValueError if the graph does not accept these inputs."""
    stated: list[tuple[Dim, int]] = []
    for position, (value, array) in enumerate(zip(graph.inputs, inputs, strict=True)):
        if (array.dtype, array.ndim) != (value.dtype.numpy, value.rank):
            raise ValueError(f"expected {value.type}, got {array.dtype}{list(array.shape)}")
        stated += zip(value.shape, array.shape, strict=True)
        stated += zip(graph.contents.get(position, ()), map(int, array.flat), strict=False)
    sizes: Sizes = {}
    for dim, actual in stated:
        if symbol := dims.as_symbol(dim):
            sizes.setdefault(symbol, actual)
    fits = all(actual >= 0 for actual in sizes.values())
    fits &= all(dims.substitute(dim, sizes) == actual for dim, actual in stated)
    if not fits or not all(dims.is_nonnegative(dims.substitute(g, sizes)) for g in graph.guards):
        raise ValueError(f"the graph does not accept the shapes {[a.shape for a in inputs]}")
    return sizes


def _run(
    graph: Graph, inputs: Sequence[Array], sizes: Sizes, wanted: Sequence[Value]
) -> list[Array]:
    needed = Graph(graph.inputs, tuple(wanted))
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    unread = Counter(needed.uses)
    for node in needed.nodes:
        if node.op.name == "input":
            continue
        if isinstance(node.op, FusedOp) and node.op.name not in _RULES:
            body, names = node.op.body(node)
            used = {
                n: v for n, v in zip(names, body.outputs, strict=True) if unread[node.outputs[n]]
            }
            results = _run(body, [arrays[v] for v in node.operands], sizes, list(used.values()))
            arrays.update(zip((node.outputs[name] for name in used), results, strict=True))
        else:
            operands = [None if value is None else arrays[value] for value in node.inputs]
            if isinstance(node.op, OpaqueOp):
                named = node.op.definition(*operands, **node.attrs)
            else:
                named = {"out": apply(node, operands, sizes)}
            for name, value in node.outputs.items():
                arrays[value] = value.dtype.array(named[name])
        for value in node.operands:
            unread[value] -= 1
            if not unread[value]:
                del arrays[value]
    return [arrays[value] for value in wanted]


def apply(node: Node, operands: Sequence[Array | None], sizes: Sizes) -> Any:
    """Returns one primitive's result, in whatever type NumPy gives it."""
    if isinstance(node.op, Arithmetic):
        return _ufunc(node.op.name)(*operands)
    return _RULES[node.op.name](_Sized(node, sizes), *operands, **node.attrs)


def _ufunc(name: str) -> Any:
    return UFUNCS.get(name) or getattr(np, name)


class _Sized:
    """Describes a node's output with its symbolic sizes resolved."""

    def __init__(self, node: Node, sizes: Sizes) -> None:
        self._symbolic, self._sizes = node.out.shape, sizes
        self.dtype = node.out.dtype
        self.shape = tuple(map(self.resolve, node.out.shape))

    def resolve(self, dim: Any) -> Any:
        return dims.substitute(dim, self._sizes) if isinstance(dim, dims.Poly) else dim

    def everywhere(self, expressions: Shape) -> list[Any]:
        """Evaluates expressions of the output's index, as arrays that broadcast to its shape."""
        own = map(dims.as_symbol, dims.indices(self._symbolic))
        grids = np.indices(self.shape, sparse=True)
        values = self._sizes | {s: grid for s, grid in zip(own, grids, strict=True) if s}
        return [dims.fold(e, values.__getitem__, _ON_ARRAYS) for e in expressions]


def _reindex(out: _Sized, x: Array, *, index: Shape, where: Shape, fill: float, **_: Any) -> Any:
    if x.size == 0:
        return np.full(out.shape, fill)
    clipped = (np.clip(i, 0, n - 1) for i, n in zip(out.everywhere(index), x.shape, strict=True))
    result = x[tuple(clipped)]
    for condition in out.everywhere(where):
        result = np.where(condition >= 0, result, out.dtype.array(fill))
    return np.broadcast_to(result, out.shape)


def _reduce(out: _Sized, x: Array, *, combine: str, axes: tuple[int, ...]) -> Any:
    wide = np.float64 if out.dtype.is_float else x.dtype
    start = identity_of(combine, out.dtype)
    return _ufunc(combine).reduce(x, axes, wide, keepdims=True, initial=start)


def _gather(out: _Sized, x: Array, index: Array, *, axis: int) -> Array:
    if x.size == 0:
        return np.zeros(out.shape)
    return np.take_along_axis(x, np.clip(index, 0, x.shape[axis] - 1), axis)


def _scatter_rows(
    out: _Sized, base: Array | None, rows: Array, updates: Array, *, accumulate: bool, **_: Any
) -> Array:
    result = np.zeros(out.shape, updates.dtype) if base is None else base.copy()
    exists = (rows >= 0) & (rows < len(result))
    if accumulate:
        np.add.at(result, rows[exists], updates[exists])
    else:
        result[rows[exists]] = updates[exists]
    return result


def _argsort(out: _Sized, x: Array, *, descending: bool, **_: Any) -> Any:
    if descending:  # mirrored twice, so that ties still keep their order
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(x, kind="stable")
    return order[..., : out.shape[-1]]


def _matmul(out: _Sized, a: Array, b: Array) -> Any:
    return out.dtype.array(a) @ out.dtype.array(b)


def _check(out: _Sized, failed: Array, culprit: Array, *, message: str) -> Array:
    if failed:
        raise ValueError(f"{message}, but got {culprit}")
    return np.empty(0)


_RULES: dict[str, Callable[..., Any]] = {
    "full": lambda out, value, **_: np.broadcast_to(out.resolve(value), out.shape),
    "constant": lambda out, values, **_: np.reshape(values, out.shape),
    "index": lambda out, expression, **_: np.broadcast_to(
        out.everywhere((expression,))[0], out.shape
    ),
    "select": lambda out, *operands: np.where(*operands),
    "cast": lambda out, x, **_: x,
    "bitcast": lambda out, x, dtype: x.view(dtype.numpy),
    "reshape": lambda out, x, **_: x.reshape(out.shape),
    "transpose": lambda out, x, permutation: x.transpose(permutation),
    "broadcast": lambda out, x, **_: np.broadcast_to(x, out.shape),
    "concat": lambda out, *pieces, axis: np.concatenate(pieces, axis),
    "reindex": _reindex,
    "reduce": _reduce,
    "gather": _gather,
    "scatter_rows": _scatter_rows,
    "argsort": _argsort,
    "check": _check,
    "matmul": _matmul,  # its decomposition would fill the memory
}
