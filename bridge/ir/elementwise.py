"""Defines the elementwise primitives.

A node's operands have one shape, but calling an op broadcasts them.
"""

from collections.abc import Callable

from . import sources, views
from .dtypes import DType
from .graph import Operand, Primitive, Type, Value, expect

Domain = Callable[[DType], bool]


def _anything(dtype: DType) -> bool:
    return True


def _numbers(dtype: DType) -> bool:
    return dtype is not DType.bool


def _floats(dtype: DType) -> bool:
    return dtype.is_float


def _integers(dtype: DType) -> bool:
    return dtype.is_integer


def _bits(dtype: DType) -> bool:
    return not dtype.is_float


class Elementwise(Primitive):
    """An elementwise op computes each element from the operands' elements at the same position."""


class Arithmetic(Elementwise):
    """An arithmetic op is elementwise, with operands of one type. Plain numbers take that type.

    No node has operands of a half type. Calling the op widens them, and rounds its result.
    """

    def __init__(self, name: str, domain: Domain, result: DType | None = None) -> None:
        def rule(first: Type, *others: Type) -> Type:
            is_allowed = domain(first.dtype) and not first.dtype.is_half
            if not is_allowed or others.count(first) != len(others):
                expect(False, f"cannot apply {name} to {', '.join(map(str, (first, *others)))}")
            return Type(result or first.dtype, first.shape)

        super().__init__(rule, name)

    def __call__(self, *operands: Operand) -> Value:  # type: ignore[override]
        values = _conform(operands)
        dtype = values[0].dtype
        if not dtype.is_half or any(x.dtype is not dtype for x in values):
            return self.node(*values).out
        result = self.node(*map(widened, values)).out
        return cast(result, dtype) if result.dtype.is_float else result


def _conform(operands: tuple[Operand, ...], *also: Value) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    shape = views.broadcast_shapes(*[x.shape for x in (*values, *also)])
    return [
        x.broadcast_to(shape) if isinstance(x, Value) else sources.full(shape, x, values[0].dtype)
        for x in (*operands, *also)
    ]


negate = Arithmetic("negate", _numbers)
absolute = Arithmetic("absolute", _numbers)
invert = Arithmetic("invert", _bits)
sqrt = Arithmetic("sqrt", _floats)
exp = Arithmetic("exp", _floats)
log = Arithmetic("log", _floats)
tanh = Arithmetic("tanh", _floats)
erf = Arithmetic("erf", _floats)
sin = Arithmetic("sin", _floats)
cos = Arithmetic("cos", _floats)
atan = Arithmetic("atan", _floats)
floor = Arithmetic("floor", _floats)
round_even = Arithmetic("round_even", _floats)

add = Arithmetic("add", _numbers)
subtract = Arithmetic("subtract", _numbers)
multiply = Arithmetic("multiply", _numbers)
divide = Arithmetic("divide", _floats)
floor_divide = Arithmetic("floor_divide", _integers)  # dividing by zero gives zero
fmod = Arithmetic("fmod", _floats)  # exact, with the sign of the dividend
power = Arithmetic("power", _floats)
copysign = Arithmetic("copysign", _floats)
maximum = Arithmetic("maximum", _anything)  # NaN wins, here and in `minimum`
minimum = Arithmetic("minimum", _anything)
bit_and = Arithmetic("bit_and", _bits)
bit_or = Arithmetic("bit_or", _bits)
bit_xor = Arithmetic("bit_xor", _bits)
shift_left = Arithmetic("shift_left", _integers)  # by less than the width, as in `shift_right`
shift_right = Arithmetic("shift_right", _integers)

equal = Arithmetic("equal", _anything, DType.bool)
not_equal = Arithmetic("not_equal", _anything, DType.bool)
less = Arithmetic("less", _anything, DType.bool)
less_equal = Arithmetic("less_equal", _anything, DType.bool)


@Elementwise
def SELECT(condition: Type, if_true: Type, if_false: Type) -> Type:
    if condition != (DType.bool, if_true.shape) or if_true != if_false:
        expect(False, f"cannot select between {if_true} and {if_false} by {condition}")
    return if_true


@Elementwise
def CAST(x: Type, *, dtype: DType) -> Type:
    return Type(dtype, x.shape)


@Elementwise
def BITCAST(x: Type, *, dtype: DType) -> Type:
    pairs = {DType.float32, DType.uint32}, {DType.bfloat16, DType.uint16}
    expect({x.dtype, dtype} in pairs, f"cannot read the bits of {x} as {dtype}")
    return Type(dtype, x.shape)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Selects by `condition`. At least one alternative must be a `Value`, to give the type."""
    yes, no, condition = _conform((if_true, if_false), condition)
    return SELECT(condition, yes, no)


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x
    if dtype.is_half and x.node.op is CAST and x.dtype is DType.float32:
        [source] = x.node.operands
        if source.dtype is dtype:  # widening is exact
            return source
    value = sources.uniform_value(x)
    if isinstance(value, int | float):
        return sources.full(x.shape, value, dtype)
    return CAST(x, dtype=dtype)


def widened(x: Value) -> Value:
    """Converts a half type to float32, and leaves any other type as it is."""
    return cast(x, DType.float32) if x.dtype.is_half else x


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def relu(x: Value) -> Value:
    """Returns the positive part of `x`. NaN becomes 0, as in Paddle and oneDNN."""
    return where(x > 0, x, 0)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    """Clamps `x` and keeps NaN.

    For floats, this form compiles to one instruction for each bound.
    """
    if not x.dtype.is_float:
        return minimum(maximum(x, low), high)
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def log1p(x: Value) -> Value:
    """Returns `log(1 + x)`, corrected for the digits of a small `x` that adding 1 rounds away."""
    total = 1 + x
    kept = total - 1
    return where(equal(kept, 0), x, log(total) * where(equal(kept, x), 1, x / kept))
