"""Defines the primitives that have no operands."""

from collections.abc import Iterable, Sequence

from . import dims
from .dims import Dim, Poly, Shape
from .dtypes import DType
from .graph import Primitive, Type, Value, expect


@Primitive
def INPUT(*, name: str, dtype: DType, shape: Shape) -> Type:
    return Type(dtype, shape)


@Primitive
def FULL(*, value: Dim | float | bool, dtype: DType, shape: Shape) -> Type:
    return Type(dtype, shape)


@Primitive
def CONSTANT(*, values: tuple[float | bool, ...], dtype: DType, shape: Shape) -> Type:
    expect(len(values) == dims.product(shape), f"{len(values)} values do not fill {list(shape)}")
    return Type(dtype, shape)


@Primitive
def INDEX(*, expression: Dim, shape: Shape) -> Type:
    """Evaluates `expression` at each element's own position, `dims.indices(shape)`."""
    return Type(DType.int64, shape)


def placeholder(name: str, dtype: DType, shape: Iterable[Dim]) -> Value:
    return INPUT(name=name, dtype=dtype, shape=tuple(shape))


def full(shape: Iterable[Dim], value: Dim | float, dtype: DType) -> Value:
    stored = value if isinstance(value, Poly) else dtype.round(value)
    return FULL(value=stored, dtype=dtype, shape=tuple(shape))


def full_like(x: Value, value: Dim | float) -> Value:
    return full(x.shape, value, x.dtype)


def constant(values: Sequence[float], dtype: DType, shape: Iterable[Dim] | None = None) -> Value:
    """Returns a constant with these elements in row-major order. By default it is a vector."""
    sizes = (len(values),) if shape is None else tuple(shape)
    if len(values) <= 1 and len(values) == dims.product(sizes):
        return full(sizes, values[0] if values else 0, dtype)
    stored = dtype.array(values).tolist()
    return CONSTANT(values=tuple(stored), dtype=dtype, shape=sizes)


def iota(shape: Iterable[Dim], axis: int) -> Value:
    """Returns each element's position along `axis`."""
    sizes = tuple(shape)
    return INDEX(expression=dims.indices(sizes)[axis], shape=sizes)


def positions(shape: Shape) -> Value:
    """Returns each element's position in row-major order."""
    return INDEX(expression=dims.flatten_index(dims.indices(shape), shape), shape=shape)


def uniform_value(x: Value) -> Dim | float | None:
    """Returns the fill value if `x` was made by `full`, and otherwise None."""
    return x.node.attrs["value"] if x.node.op is FULL else None
