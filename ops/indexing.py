"""Translates indexing by a tensor. An index that is out of range is an error."""

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.ir import Dim, DType, Shape, Value, dims

from .registry import Outputs, corrects_paddle, require, translates


def checked(index: Value, size: Dim, *, from_end: bool = True, skip: int | None = None) -> Value:
    """Checks the range of `index` at run time, and returns it as positions from the front.

    Negative indices are allowed if `from_end`. An index equal to `skip` need not be valid.
    """
    ir.expect(index.dtype.is_integer, f"indices cannot be {index.dtype}")
    # Many of Paddle's kernels return early on an empty tensor, without looking at the indices.
    ir.assume_nonnegative((size - 1) * index.size, "there is nothing to index")
    index = index.astype(DType.int64)
    invalid = (index < (-size if from_end else 0)) | (index >= size)
    if skip is not None:
        invalid &= ir.not_equal(index, skip)
    limit = size if isinstance(size, int) else "size"
    ir.check(invalid, index, f"an index must be in [{f'-{limit}' if from_end else 0}, {limit})")
    return ir.where(index < 0, index + size, index) if from_end else index


def take(x: Value, positions: Value, axis: int) -> Value:
    """Replaces one axis of `x` by the axes of `positions`, as NumPy's `take` does."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    own = positions.shape or (1,)
    table = x.reshape((*before, x.shape[axis], *(1,) * (len(own) - 1), *after))
    taken = ir.gather(table, positions.reshape((1,) * axis + own + (1,) * len(after)), axis)
    return taken.reshape((*before, *positions.shape, *after))


def put(base: Value, positions: Value, values: Value, axis: int, *, accumulate: bool) -> Value:
    """Writes or adds `values` where `take` would read them. Of several writes, the last wins."""
    if accumulate and base.dtype is DType.bool:  # adding booleans is a logical or
        base, values = base.astype(DType.int64), values.astype(DType.int64)
        return put(base, positions, values, axis, accumulate=True) > 0
    return ir.primitives.scatter_along(base, positions, values, axis, accumulate=accumulate)


def _put_along(base: Value, positions: Value, values: Value, axis: int, accumulate: bool) -> Value:
    flat = ir.full((), 0, DType.int64)
    for a, size in enumerate(base.shape):
        flat = flat * size + (positions if a == axis else ir.iota(positions.shape, a))
    return put(base.reshape([base.size]), flat, values, 0, accumulate=accumulate).reshape(
        base.shape
    )


def add_along_axis(shape: Shape, positions: Value, values: Value, axis: int) -> Value:
    """Adds `values` into zeros at `positions`. This is the adjoint of `ir.gather`."""
    return _put_along(ir.full(shape, 0, values.dtype), positions, values, axis, accumulate=True)


def _padding(padding_idx: int) -> int | None:
    return None if padding_idx == -1 else padding_idx


@translates("embedding")
def embedding(x: Value, weight: Value, *, padding_idx: int) -> Value:
    ids = checked(x, weight.shape[0], from_end=False, skip=_padding(padding_idx))
    rows = take(weight, ids, 0)
    if _padding(padding_idx) is None:
        return rows
    return ir.where(ir.unsqueeze(ir.equal(ids, padding_idx), -1), 0, rows)


@translates("embedding_grad")
def embedding_grad(x: Value, weight: Value, out_grad: Value, *, padding_idx: int) -> Value:
    ids = x.astype(DType.int64)
    if _padding(padding_idx) is not None:
        ids = ir.where(ir.equal(ids, padding_idx), -1, ids)  # a row that does not exist
    return put(ir.full_like(weight, 0), ids, out_grad, 0, accumulate=True)


@translates("one_hot")
def one_hot(x: Value, *, num_classes: Dim) -> Value:
    classes = ir.unsqueeze(checked(x, num_classes, from_end=False), -1)
    return ir.equal(classes, ir.iota([num_classes], 0)).astype(DType.float32)


def _vector(index: Value) -> Value:
    """Flattens a column of indices to a vector, and leaves lower ranks as they are."""
    if index.rank < 2:
        return index
    return ir.with_shape(index, (index.shape[0], 1), "the index").reshape(index.shape[:1])


@translates("gather", "index_select")
def gather(x: Value, index: Value, *, axis: int) -> Value:
    axis = x.axis(axis)
    return take(x, checked(_vector(index), x.shape[axis]), axis)


@translates("gather_grad", "index_select_grad")
def gather_grad(x: Value, index: Value, out_grad: Value, *, axis: int) -> Value:
    axis = x.axis(axis)
    corrects_paddle(index.rank == 0 and axis > 0, "a scalar index")
    return put(ir.full_like(x, 0), checked(index, x.shape[axis]), out_grad, axis, accumulate=True)


@translates("index_add")
def index_add(x: Value, index: Value, add_value: Value, *, axis: int) -> Value:
    axis = x.axis(axis)
    values = ir.with_shape(add_value, ir.replaced(x.shape, axis, index.size), "add_value")
    return put(x, checked(index, x.shape[axis]), values, axis, accumulate=True)


@translates("index_add_grad")
def index_add_grad(index: Value, add_value: Value, out_grad: Value, *, axis: int) -> Outputs:
    return {"x_grad": out_grad, "add_value_grad": gather(out_grad, index, axis=axis)}


@translates("scatter")
def scatter(x: Value, index: Value, updates: Value, *, overwrite: bool) -> Value:
    """Replaces rows of `x`. Without `overwrite`, a row becomes the sum of its updates."""
    rows = checked(_vector(index), x.shape[0])
    if rows.rank:  # updates that have no index are ignored
        ir.assume_nonnegative(updates.shape[0] - rows.size, "there are more indices than updates")
        updates = ir.slice_axis(updates, 0, 0, rows.size)
    updates = ir.with_shape(updates, (*rows.shape, *x.shape[1:]), "updates")
    return put(x if overwrite else _cleared(x, rows), rows, updates, 0, accumulate=not overwrite)


def _cleared(x: Value, rows: Value) -> Value:
    return put(x, rows, ir.full((rows.size, *x.shape[1:]), 0, x.dtype), 0, accumulate=False)


@translates("scatter_grad")
def scatter_grad(index: Value, updates: Value, out_grad: Value) -> Outputs:
    rows = checked(_vector(index), out_grad.shape[0])
    taken = take(out_grad, rows, 0)
    if rows.rank:
        taken = ir.pad(
            taken, [0] * taken.rank, [updates.shape[0] - rows.size] + [0] * (taken.rank - 1)
        )
    return {"x_grad": _cleared(out_grad, rows), "updates_grad": taken}


def _as_rows(x: Value, index: Value) -> tuple[Value, Value]:
    """Returns `x` with the indexed axes merged into one, and the positions along that axis."""
    depth = index.shape[-1]
    if not isinstance(depth, int):
        raise Declined("the number of indexed axes is known only at run time")
    ir.expect(depth <= x.rank, f"{depth} indices are too many for {x.type}")
    rows = ir.full(index.shape[:-1], 0, DType.int64)
    for axis, size in enumerate(x.shape[:depth]):
        rows = rows * size + checked(ir.slice_axis(index, -1, axis, 1), size).reshape(rows.shape)
    return x.reshape((dims.product(x.shape[:depth]), *x.shape[depth:])), rows


@translates("gather_nd")
def gather_nd(x: Value, index: Value) -> Value:
    return take(*_as_rows(x, index), 0)


@translates("gather_nd_grad")
def gather_nd_grad(x: Value, index: Value, out_grad: Value) -> Value:
    return scatter_nd_add(ir.full_like(x, 0), index, out_grad)


@translates("scatter_nd_add")
def scatter_nd_add(x: Value, index: Value, updates: Value) -> Value:
    table, rows = _as_rows(x, index)
    updates = ir.with_shape(updates, (*rows.shape, *table.shape[1:]), "updates")
    return put(table, rows, updates, 0, accumulate=True).reshape(x.shape)


@translates("scatter_nd_add_grad")
def scatter_nd_add_grad(index: Value, updates: Value, out_grad: Value) -> Outputs:
    return {"x_grad": out_grad, "updates_grad": gather_nd(out_grad, index)}


def _stacked(indices: list[Value]) -> Value:
    """Stacks one index for each leading axis into the single tensor that `gather_nd` takes."""
    require(all(index.dtype.is_integer for index in indices), "the data decides what a mask picks")
    shape = ir.broadcast_shapes(*(index.shape for index in indices))
    return ir.concat(
        [ir.unsqueeze(i.astype(DType.int64).broadcast_to(shape), -1) for i in indices], -1
    )


@translates("index_put")
def index_put(x: Value, indices: list[Value], value: Value, *, accumulate: bool) -> Value:
    table, rows = _as_rows(x, _stacked(indices))
    shape = (*rows.shape, *table.shape[1:])
    require(value.rank <= len(shape), "the value has more axes than its place")
    return put(table, rows, value.broadcast_to(shape), 0, accumulate=accumulate).reshape(x.shape)


@translates("index_put_grad")
def index_put_grad(
    x: Value, indices: list[Value], value: Value, out_grad: Value, *, accumulate: bool
) -> Outputs:
    cleared = index_put(out_grad, indices, ir.full_like(value, 0), accumulate=False)
    return {
        "x_grad": out_grad if accumulate else cleared,
        "value_grad": ir.sum_to(gather_nd(out_grad, _stacked(indices)), value.shape),
    }


@translates("take_along_axis")
def take_along_axis(arr: Value, indices: Value, *, axis: int) -> Value:
    """Gathers along `axis`. Along the other axes, `indices` may be shorter than `arr`."""
    axis = arr.axis(axis)
    ir.expect(indices.rank == arr.rank, f"cannot index {arr.type} by {indices.type}")
    for a in set(range(arr.rank)) - {axis}:
        if isinstance(spare := arr.shape[a] - indices.shape[a], int) and spare < 0:
            # A failed check is final, whereas declining would let Paddle read past the end.
            size = ir.full((), indices.shape[a], DType.int64)
            ir.check(size > 0, size, f"axis {a} of the indices must not exceed {arr.shape[a]}")
            return ir.full(indices.shape, 0, arr.dtype)
        ir.assume_nonnegative(spare, "")
        arr = ir.slice_axis(arr, a, 0, indices.shape[a])
    return ir.gather(arr, checked(indices, arr.shape[axis]), axis)


@translates("take_along_axis_grad")
def take_along_axis_grad(arr: Value, indices: Value, out_grad: Value, *, axis: int) -> Value:
    axis = arr.axis(axis)
    return add_along_axis(arr.shape, checked(indices, arr.shape[axis]), out_grad, axis)


@translates("put_along_axis")
def put_along_axis(
    arr: Value, indices: Value, values: Value, *, axis: int, reduce: str, include_self: bool
) -> Value:
    require(reduce == "assign" or (reduce == "add" and include_self), f"it reduces by {reduce}")
    axis = arr.axis(axis)
    positions = checked(indices, arr.shape[axis])
    take_along_axis(arr, indices, axis=axis)  # for its checks of the shapes
    values = ir.with_shape(values, indices.shape, "values")
    return _put_along(arr, positions, values, axis, accumulate=reduce == "add")


@translates("put_along_axis_grad")
def put_along_axis_grad(
    arr: Value,
    indices: Value,
    values: Value,
    out: Value,
    out_grad: Value,
    *,
    axis: int,
    reduce: str,
    include_self: bool,
) -> Outputs:
    def written(base: Value, new: Value) -> Value:
        return put_along_axis(
            base, indices, new, axis=axis, reduce=reduce, include_self=include_self
        )

    cleared = written(out_grad, ir.full_like(values, 0))
    taken = take_along_axis(out_grad, indices, axis=axis)
    if reduce == "add":
        return {"arr_grad": out_grad, "values_grad": taken}
    # Only the last value written to a position was kept, so only it gets a gradient.
    writers = ir.positions(indices.shape)
    last = take_along_axis(written(ir.full(arr.shape, 0, DType.int64), writers), indices, axis=axis)
    return {"arr_grad": cleared, "values_grad": ir.where(ir.equal(last, writers), taken, 0)}


@translates("index_sample")
def index_sample(x: Value, index: Value) -> Value:
    index = ir.with_shape(index, (x.shape[0], index.shape[-1]), "the index")
    return ir.gather(x, checked(index, x.shape[1], from_end=False), 1)


@translates("index_sample_grad")
def index_sample_grad(x: Value, index: Value, out_grad: Value) -> Value:
    return add_along_axis(x.shape, index.astype(DType.int64), out_grad, 1)
