"""Translates reductions. An empty list of axes means all of them."""

import math

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, dims

from .arithmetic import power
from .registry import Ints, Outputs, is_bug_compatible, translates
from .unary import sign


def reduced_axes(x: Value, axis: Ints, reduce_all: bool = False) -> Ints:
    return x.axes(None if reduce_all or not axis or x.rank == 0 else axis)


def spread(gradient: Value, x: Value, axes: Ints) -> Value:
    """Broadcasts a reduction's result or gradient back to the shape of its operand `x`."""
    return gradient.reshape(1 if a in axes else n for a, n in enumerate(x.shape)).broadcast_to(
        x.shape
    )


def _from_zero(total: Value, x: Value) -> Value:
    """Turns -0 into +0 in a sum of one term, because a sum starts from +0."""
    return total + 0 if total.size == x.size and total.dtype.is_float else total


@translates("sum")
def sum_(x: Value, *, axis: Ints, dtype: DType | None, keepdim: bool) -> Value:
    widened = DType.int64 if x.dtype in (DType.bool, DType.int32) else x.dtype
    return _from_zero(x.astype(dtype or widened).sum(reduced_axes(x, axis), keepdim), x)


@translates("sum_grad")
def sum_grad(x: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    return spread(out_grad.astype(x.dtype), x, reduced_axes(x, axis, reduce_all))


@translates("nansum")
def nansum(x: Value, *, axis: Ints, dtype: DType | None, keepdim: bool) -> Value:
    return sum_(ir.where(ir.is_nan(x), 0, x), axis=axis, dtype=dtype, keepdim=keepdim)


@translates("nansum_grad")
def nansum_grad(x: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    return ir.where(ir.is_nan(x), 0, sum_grad(x, out_grad, axis=axis, reduce_all=reduce_all))


@translates("mean")
def mean(x: Value, *, axis: Ints, keepdim: bool) -> Value:
    return _from_zero(x.mean(reduced_axes(x, axis), keepdim), x)


@translates("mean_grad")
def mean_grad(x: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    axes = reduced_axes(x, axis, reduce_all)
    return spread(out_grad / dims.product(x.shape[a] for a in axes), x, axes)


@translates("mean_all")
def mean_all(x: Value) -> Value:
    return x.mean()


@translates("mean_all_grad")
def mean_all_grad(x: Value, out_grad: Value) -> Value:
    return mean_grad(x, out_grad, axis=(), reduce_all=True)


def _deviations(x: Value, axes: Ints, correction: float) -> tuple[Value, Value]:
    """Returns `x` less its mean, and the degrees of freedom.

    A single element may have none, and gives NaN. Any other sample without one is declined, as
    Paddle treats it specially.
    """
    count = dims.product(x.shape[a] for a in axes)
    fewest = 1 if correction <= 1 else math.floor(correction) + 1
    ir.assume_nonnegative(count - fewest, f"{count} elements leave no degree of freedom")
    return x - x.mean(axes, keepdims=True), ir.full((), count, x.dtype) - correction


@translates("var")
def var(x: Value, *, axis: Ints, keepdim: bool, correction: float) -> Value:
    axes = reduced_axes(x, axis)
    deviations, freedom = _deviations(x, axes, correction)
    return (deviations * deviations).sum(axes, keepdim) / freedom


@translates("var_grad")
def var_grad(x: Value, out_grad: Value, *, axis: Ints, correction: float) -> Value:
    axes = reduced_axes(x, axis)
    deviations, freedom = _deviations(x, axes, correction)
    return spread(2 / freedom * out_grad, x, axes) * deviations


@translates("std")
def std(x: Value, *, axis: Ints, keepdim: bool, correction: float) -> Value:
    return ir.sqrt(var(x, axis=axis, keepdim=keepdim, correction=correction))


@translates("std_grad")
def std_grad(x: Value, out: Value, out_grad: Value, *, axis: Ints, correction: float) -> Value:
    dvar = ir.where(ir.equal(out, 0), 0, out_grad / (2 * out))
    return var_grad(x, dvar, axis=axis, correction=correction)


def nonempty_axes(x: Value, axis: Ints) -> Ints:
    """Returns the reduced axes and requires that none is empty, as a maximum or minimum needs."""
    axes = reduced_axes(x, axis)
    for a in axes:
        ir.assume_nonnegative(x.shape[a] - 1, f"axis {a} of {x.type} is empty")
    return axes


@translates("max", "amax")
def max_(x: Value, *, axis: Ints, keepdim: bool) -> Value:
    return x.max(nonempty_axes(x, axis), keepdim)


@translates("min", "amin")
def min_(x: Value, *, axis: Ints, keepdim: bool) -> Value:
    return x.min(nonempty_axes(x, axis), keepdim)


@translates("max_grad", "min_grad", "amax_grad", "amin_grad")
def max_grad(x: Value, out: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    """Shares the gradient evenly among equal extremes."""
    axes = reduced_axes(x, axis, reduce_all)
    extreme = ir.equal(x, spread(out, x, axes)).astype(x.dtype)
    return extreme * spread(out_grad, x, axes) / extreme.sum(axes, keepdims=True)


@translates("prod")
def prod(x: Value, *, axis: Ints, keepdim: bool, reduce_all: bool) -> Value:
    return ir.reduce(x, "multiply", reduced_axes(x, axis, reduce_all), keepdim)


@translates("prod_grad")
def prod_grad(x: Value, out: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    """Multiplies by the product of the other elements, which `out / x` cannot give at a zero."""
    axes, zero = reduced_axes(x, axis, reduce_all), ir.equal(x, 0)
    if is_bug_compatible():
        return spread(out_grad, x, axes) * spread(out, x, axes) / x
    factors, zeros = ir.where(zero, 1, x), zero.astype(DType.int64)
    others = ir.reduce(factors, "multiply", axes, keepdims=True) / factors
    other_zeros = zeros.sum(axes, keepdims=True) > zeros
    return spread(out_grad, x, axes) * ir.where(other_zeros, 0, others)


@translates("any")
def any_(x: Value, *, axis: Ints, keepdim: bool) -> Value:
    return x.astype(DType.bool).max(reduced_axes(x, axis), keepdim)


@translates("all")
def all_(x: Value, *, axis: Ints, keepdim: bool) -> Value:
    return x.astype(DType.bool).min(reduced_axes(x, axis), keepdim)


@translates("logsumexp")
def logsumexp(x: Value, *, axis: Ints, keepdim: bool, reduce_all: bool) -> Value:
    axes = reduced_axes(x, axis, reduce_all)
    largest = x.max(axes, keepdims=True)
    shift = (
        largest if is_bug_compatible() else ir.where(ir.absolute(largest) < math.inf, largest, 0)
    )
    total = ir.exp(x - shift).sum(axes, keepdim)
    return ir.log(total) + shift.reshape(total.shape)


@translates("logsumexp_grad")
def logsumexp_grad(x: Value, out: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    axes = reduced_axes(x, axis, reduce_all)
    return spread(out_grad, x, axes) * ir.exp(x - spread(out, x, axes))


@translates("squared_l2_norm")
def squared_l2_norm(x: Value) -> Value:
    return (x * x).sum().reshape([1])


@translates("squared_l2_norm_grad")
def squared_l2_norm_grad(x: Value, out_grad: Value) -> Value:
    return x * (2 * out_grad.reshape(()))


@translates("p_norm")
def p_norm(x: Value, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Value:
    axes, sizes = reduced_axes(x, (axis,), asvector), ir.absolute(x)
    if porder == 0:
        return ir.not_equal(x, 0).astype(x.dtype).sum(axes, keepdim)
    if math.isinf(porder):
        return (max_ if porder > 0 else min_)(sizes, axis=axes, keepdim=keepdim)
    return power(power(sizes, y=porder).sum(axes, keepdim), y=1 / porder)


@translates("p_norm_grad")
def p_norm_grad(
    x: Value,
    out: Value,
    out_grad: Value,
    *,
    porder: float,
    axis: int,
    asvector: bool,
    epsilon: float = 1e-12,
) -> Value:
    axes, sizes = reduced_axes(x, (axis,), asvector), ir.absolute(x)
    if porder == 0:
        return ir.full_like(x, 0)
    if math.isinf(porder):  # as in Paddle, equal extremes each get the whole gradient
        slope = ir.equal(sizes, spread(out, x, axes)).astype(x.dtype)
    else:
        slope = power(sizes, y=porder - 1) / spread(power(out, y=porder - 1) + epsilon, x, axes)
    return slope * spread(out_grad, x, axes) * sign(x)


@translates("dist")
def dist(x: Value, y: Value, *, p: float) -> Value:
    gap = x - y
    nonempty_axes(gap, ())
    return p_norm(gap, porder=p, axis=-1, keepdim=False, asvector=True)


@translates("dist_grad")
def dist_grad(x: Value, y: Value, out: Value, out_grad: Value, *, p: float) -> Outputs:
    dgap = p_norm_grad(x - y, out, out_grad, porder=p, axis=-1, asvector=True)
    return {"x_grad": ir.sum_to(dgap, x.shape), "y_grad": ir.sum_to(-dgap, y.shape)}


@translates("frobenius_norm")
def frobenius_norm(x: Value, *, axis: Ints, keep_dim: bool, reduce_all: bool) -> Value:
    return ir.sqrt((x * x).sum(reduced_axes(x, axis, reduce_all), keep_dim))


@translates("frobenius_norm_grad")
def frobenius_norm_grad(
    x: Value, out: Value, out_grad: Value, *, axis: Ints, reduce_all: bool
) -> Value:
    factor = ir.where(ir.equal(out, 0), 0, out_grad / out)
    return x * spread(factor, x, reduced_axes(x, axis, reduce_all))


@translates("norm")
def norm(x: Value, *, axis: int, epsilon: float) -> Outputs:
    """Scales vectors to unit length."""
    length = ir.sqrt((x * x).sum(axis, keepdims=True) + epsilon)
    return {"out": x / length, "norm": length}


@translates("norm_grad")
def norm_grad(x: Value, norm: Value, out_grad: Value, *, axis: int) -> Value:
    unit = x / norm
    return (out_grad - unit * (unit * out_grad).sum(axis, keepdims=True)) / norm
