"""Translates joining and splitting."""

from collections.abc import Sequence

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.ir import Dim, Shape, Value, dims

from .registry import Outputs, translates


def cut(x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    """Splits `x` along `axis` into pieces of these lengths, which must add up to its size."""
    problem = f"cannot cut axis {axis} of {x.type} into {list(lengths)}"
    ir.assume_equal(dims.total(lengths), x.shape[x.axis(axis)], problem)
    pieces: list[Value] = []
    start: Dim = 0
    for length in lengths:
        ir.assume_nonnegative(length, problem)
        pieces.append(ir.slice_axis(x, axis, start, length))
        start += length
    return pieces


@translates("concat")
def concat(x: list[Value], *, axis: int) -> Value:
    return ir.concat(x, axis)


@translates("concat_grad")
def concat_grad(x: list[Value], out_grad: Value, *, axis: int) -> Outputs:
    return {"x_grad": cut(out_grad, axis, [piece.shape[axis] for piece in x])}


@translates("split")
def split(x: Value, *, sections: Shape, axis: int) -> Outputs:
    """Splits `x` into `sections`, where -1 stands for all that is left."""
    rest = x.shape[x.axis(axis)] - dims.total(n for n in sections if n != -1)
    return {"out": cut(x, axis, [rest if n == -1 else n for n in sections])}


@translates("split_with_num")
def split_with_num(x: Value, *, num: int, axis: int) -> Outputs:
    return {"out": cut(x, axis, [x.shape[x.axis(axis)] // num] * num)}


@translates("stack")
def stack(x: list[Value], *, axis: int) -> Value:
    return ir.concat([ir.unsqueeze(piece, axis) for piece in x], axis)


def _layers(x: Value, axis: int, count: int) -> list[Value]:
    shape = [n for a, n in enumerate(x.shape) if a != x.axis(axis)]
    return [layer.reshape(shape) for layer in cut(x, axis, [1] * count)]


@translates("stack_grad")
def stack_grad(x: list[Value], out_grad: Value, *, axis: int) -> Outputs:
    return {"x_grad": _layers(out_grad, axis, len(x))}


@translates("unstack")
def unstack(x: Value, *, axis: int, num: int) -> Outputs:
    return {"out": _layers(x, axis, num)}


@translates("unstack_grad")
def unstack_grad(out_grad: list[Value], *, axis: int) -> Value:
    return stack(out_grad, axis=axis)


@translates("unbind")
def unbind(input: Value, *, axis: int) -> Outputs:
    count = input.shape[input.axis(axis)]
    if not isinstance(count, int):
        raise Declined("the number of results is known only at run time")
    return {"out": _layers(input, axis, count)}
