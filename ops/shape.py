"""Translates changes of shape and of the order of axes, and repetition."""

from paddle_bridge import ir
from paddle_bridge.ir import Shape, Value, dims

from .images import channels_first, in_format
from .registry import Ints, Outputs, translates


@translates("reshape")
def reshape(x: Value, *, shape: Shape) -> Value:
    """Reshapes `x`. A 0 copies the size of that axis, unless `x` is empty and there is no -1."""
    if 0 in shape and -1 not in shape:
        if x.size == 0:
            return x.reshape(shape)
        ir.assume_nonnegative(x.size - 1, "")
    for axis, size in enumerate(shape):
        if isinstance(size, dims.Poly):  # were it 0 or -1, it would mean something else
            ir.assume_nonnegative(size - 1, "")
        ir.expect(size != 0 or axis < x.rank, f"{x.type} has no axis {axis} to copy the size of")
    ir.expect(shape.count(-1) <= 1, f"cannot infer the -1 in {list(shape)}")
    # The copied sizes cancel, so the -1 has a meaning even where one of them is 0.
    copied = {axis: x.shape[axis] for axis, size in enumerate(shape) if size == 0}
    others = dims.product(n for axis, n in enumerate(x.shape) if axis not in copied)
    inferred = others // dims.product(size for size in shape if size not in (0, -1))
    return x.reshape(inferred if n == -1 else copied.get(axis, n) for axis, n in enumerate(shape))


@translates("flatten")
def flatten(x: Value, *, start_axis: int, stop_axis: int) -> Value:
    if x.rank == 0:
        return x.reshape([1])
    start, stop = x.axis(start_axis), x.axis(stop_axis) + 1
    return x.reshape((*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]))


@translates("unsqueeze")
def unsqueeze(x: Value, *, axis: Ints) -> Value:
    for position in axis:
        x = ir.unsqueeze(x, position)
    return x


@translates("squeeze")
def squeeze(x: Value, *, axis: Ints) -> Value:
    """Removes the given axes, except those that are not of size 1."""
    named = x.axes(axis or None) if x.rank else ()
    for size in (x.shape[a] for a in named if not isinstance(x.shape[a], int)):
        ir.assume_nonnegative(size - 2, "")
    return x.reshape(n for a, n in enumerate(x.shape) if n != 1 or a not in named)


@translates("reshape_grad", "flatten_grad")
def reshape_grad(x: Value, out_grad: Value) -> Value:
    return out_grad.reshape(x.shape)


@translates("unsqueeze_grad", "squeeze_grad")
def squeeze_grad(x: Value, out_grad: Value, axis: Value | list[Value] | None) -> Value:
    return out_grad.reshape(x.shape)


@translates("transpose")
def transpose(x: Value, *, perm: Ints) -> Value:
    return x.transpose(perm)


@translates("transpose_grad")
def transpose_grad(out_grad: Value, *, perm: Ints) -> Value:
    return out_grad.transpose(ir.inverse_permutation(perm))


@translates("expand")
def expand(x: Value, *, shape: Shape) -> Value:
    """Broadcasts `x` to `shape`, where -1 keeps the size of that axis."""
    own = _with_rank(x.shape, len(shape))
    ir.expect(len(own) == len(shape), f"cannot expand {x.type} to {list(shape)}")
    sizes = [old if new == -1 else new for old, new in zip(own, shape, strict=True)]
    for size in sizes:
        ir.assume_nonnegative(size, f"cannot expand {x.type} to {list(shape)}")
    return x.broadcast_to(sizes)


@translates("expand_as")
def expand_as(x: Value, y: Value | None, *, target_shape: Shape) -> Value:
    return expand(x, shape=y.shape if y else target_shape)


@translates("expand_grad", "expand_as_grad")
def expand_grad(x: Value, out_grad: Value, shape: Value | list[Value] | None) -> Value:
    return ir.sum_to(out_grad, x.shape)


@translates("broadcast_tensors")
def broadcast_tensors(input: list[Value]) -> Outputs:
    shape = ir.broadcast_shapes(*(x.shape for x in input))
    return {"out": [x.broadcast_to(shape) for x in input]}


@translates("broadcast_tensors_grad")
def broadcast_tensors_grad(input: list[Value], out_grad: list[Value]) -> Outputs:
    return {"input_grad": [ir.sum_to(dy, x.shape) for x, dy in zip(input, out_grad, strict=True)]}


@translates("meshgrid")
def meshgrid(inputs: list[Value]) -> Outputs:
    return broadcast_tensors([ir.along(x, axis, len(inputs)) for axis, x in enumerate(inputs)])


@translates("meshgrid_grad")
def meshgrid_grad(inputs: list[Value], out_grad: list[Value]) -> Outputs:
    sums = (dy.sum(set(range(dy.rank)) - {axis}) for axis, dy in enumerate(out_grad))
    return {"inputs_grad": [dx.reshape(x.shape) for x, dx in zip(inputs, sums, strict=True)]}


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


class _Tiling:
    """Splits each axis of a tiled result in two: which copy, and the position within that copy."""

    def __init__(self, x: Value, repeats: Shape) -> None:
        pairs = [*zip(_with_rank(repeats, x.rank), _with_rank(x.shape, len(repeats)), strict=True)]
        self.one_copy = tuple(n for _, size in pairs for n in (1, size))
        self.all_copies = tuple(n for pair in pairs for n in pair)
        self.result = tuple(copies * size for copies, size in pairs)


@translates("tile")
def tile(x: Value, *, repeat_times: Shape) -> Value:
    for count in repeat_times:
        ir.assume_nonnegative(count, f"cannot repeat a tensor {count} times")
    tiling = _Tiling(x, repeat_times)
    return x.reshape(tiling.one_copy).broadcast_to(tiling.all_copies).reshape(tiling.result)


@translates("tile_grad")
def tile_grad(x: Value, out_grad: Value, *, repeat_times: Shape) -> Value:
    tiling = _Tiling(x, repeat_times)
    return ir.sum_to(out_grad.reshape(tiling.all_copies), tiling.one_copy).reshape(x.shape)


@translates("repeat_interleave")
def repeat_interleave(x: Value, *, repeats: int, axis: int) -> Value:
    ir.expect(repeats > 0, f"cannot repeat an element {repeats} times")
    axis = x.axis(axis)
    spaced = ir.unsqueeze(x, axis + 1)
    copies = spaced.broadcast_to(ir.replaced(spaced.shape, axis + 1, repeats))
    return copies.reshape(ir.replaced(x.shape, axis, x.shape[axis] * repeats))


@translates("repeat_interleave_grad")
def repeat_interleave_grad(x: Value, out_grad: Value, *, repeats: int, axis: int) -> Value:
    after = x.axis(axis) + 1
    return out_grad.reshape((*x.shape[:after], repeats, *x.shape[after:])).sum(after)


def _swap_channel_factors(x: Value, data_format: str, groups: int, *, inverse: bool) -> Value:
    x = channels_first(x, data_format)
    batch, channels, *image = x.shape
    factors = (channels // groups, groups) if inverse else (groups, channels // groups)
    swapped = ir.move_axis(x.reshape((batch, *factors, *image)), 1, 2)
    return in_format(swapped.reshape(x.shape), data_format)


@translates("channel_shuffle")
def channel_shuffle(x: Value, *, groups: int, data_format: str) -> Value:
    return _swap_channel_factors(x, data_format, groups, inverse=False)


@translates("channel_shuffle_grad")
def channel_shuffle_grad(out_grad: Value, *, groups: int, data_format: str) -> Value:
    return _swap_channel_factors(out_grad, data_format, groups, inverse=True)


@translates("pixel_shuffle")
def pixel_shuffle(x: Value, *, upscale_factor: int, data_format: str) -> Value:
    x, k = channels_first(x, data_format), upscale_factor
    n, c, h, w = x.shape
    blocks = x.reshape((n, c // (k * k), k, k, h, w)).transpose((0, 1, 4, 2, 5, 3))
    return in_format(blocks.reshape((n, c // (k * k), h * k, w * k)), data_format)


@translates("pixel_shuffle_grad")
def pixel_shuffle_grad(out_grad: Value, *, upscale_factor: int, data_format: str) -> Value:
    return pixel_unshuffle(out_grad, downscale_factor=upscale_factor, data_format=data_format)


@translates("pixel_unshuffle")
def pixel_unshuffle(x: Value, *, downscale_factor: int, data_format: str) -> Value:
    x, k = channels_first(x, data_format), downscale_factor
    n, c, h, w = x.shape
    blocks = x.reshape((n, c, h // k, k, w // k, k)).transpose((0, 1, 3, 5, 2, 4))
    return in_format(blocks.reshape((n, c * k * k, h // k, w // k)), data_format)


@translates("pixel_unshuffle_grad")
def pixel_unshuffle_grad(out_grad: Value, *, downscale_factor: int, data_format: str) -> Value:
    return pixel_shuffle(out_grad, upscale_factor=downscale_factor, data_format=data_format)
