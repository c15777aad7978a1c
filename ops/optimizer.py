"""Translates parameter updates.

Each becomes one loop that overwrites the parameter and its state.
"""

from typing import Any

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value

from .indexing import put, take
from .registry import Number, Outputs, number, require, scalar, translates


def _averaged(old: Value, new: Value, decay: float) -> Value:
    return decay * old + (1 - decay) * new


def _norm(x: Value) -> Value:
    return ir.sqrt((x * x).sum())


@translates("sgd")
def sgd(param: Value, learning_rate: Value, grad: Value) -> Value:
    return param - scalar(learning_rate, param.dtype) * grad


@translates("momentum", mistyped=["param_out", "velocity_out"])  # declared float32, even if half
def momentum(
    param: Value,
    grad: Value,
    velocity: Value,
    learning_rate: Value,
    *,
    mu: Number,
    use_nesterov: bool,
    regularization_method: str,
    regularization_coeff: float,
    rescale_grad: float,
) -> Outputs:
    require(rescale_grad == 1, "rescale_grad is not supported")
    if regularization_method == "l2_decay":
        grad = grad + param * regularization_coeff
    mu = number(mu, param.dtype)
    velocity = velocity * mu + grad
    direction = grad + velocity * mu if use_nesterov else velocity
    step = scalar(learning_rate, param.dtype) * direction
    return {"param_out": param - step, "velocity_out": velocity}


@translates("adam", "adamw")
def adam(
    param: Value,
    grad: Value,
    learning_rate: Value,
    moment1: Value,
    moment2: Value,
    moment2_max: Value | None,
    beta1_pow: Value,
    beta2_pow: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    skip_update: Value | None = None,
    *,
    use_global_beta_pow: bool,
    amsgrad: bool = False,
    with_decay: bool = False,
    coeff: Number = 0.0,
    lr_ratio: float = 1.0,
) -> Outputs:
    require(lr_ratio == 1, "lr_ratio is not supported")
    require(not use_global_beta_pow, "use_global_beta_pow is not supported")
    rate, b1, b2, eps, b1_pow, b2_pow = (
        scalar(value, param.dtype)
        for value in (learning_rate, beta1, beta2, epsilon, beta1_pow, beta2_pow)
    )
    before = param, moment1, moment2, moment2_max, beta1_pow, beta2_pow
    if with_decay:
        param = param - rate * number(coeff, param.dtype) * param
    moment1 = b1 * moment1 + (1 - b1) * grad
    moment2 = spread = b2 * moment2 + (1 - b2) * grad * grad
    if amsgrad and moment2_max:
        moment2_max = spread = ir.maximum(moment2_max, moment2)
    correction = ir.sqrt(1 - b2_pow)
    step = rate * correction / (1 - b1_pow) * (moment1 / (ir.sqrt(spread) + eps * correction))
    after = {
        "param_out": param - step,
        "moment1_out": moment1,
        "moment2_out": moment2,
        "moment2_max_out": moment2_max,
        "beta1_pow_out": beta1_pow * b1,
        "beta2_pow_out": beta2_pow * b2,
    }
    if skip_update is None:
        return after
    skips = scalar(skip_update, DType.bool)
    pairs = zip(after.items(), before, strict=True)
    return {name: old and new and ir.where(skips, old, new) for (name, new), old in pairs}


@translates("adam_dense_param_sparse_grad")
def sparse_adam(
    param: Value,
    grad: Value,
    rows: Value,
    firsts: Value,
    learning_rate: Value,
    moment1: Value,
    moment2: Value,
    moment2_max: Value | None,
    beta1_pow: Value,
    beta2_pow: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    *,
    lazy_mode: bool,
    use_global_beta_pow: bool,
    amsgrad: bool,
) -> Outputs:
    """Translates Adam with a sparse gradient.

    `grad[i]` is a gradient for the parameter's row `rows[i]`. Rows may repeat, and `firsts[i]` is
    the position at which `rows[i]` first appears.
    """
    # Unlike the dense kernel, this one advances the powers before it uses them.
    powers = beta1_pow * scalar(beta1, param.dtype), beta2_pow * scalar(beta2, param.dtype)

    def update(
        param: Value, grad: Value, first: Value, second: Value, most: Value | None, eps: Value
    ) -> dict[str, Any]:
        return dict(adam(
            param, grad, learning_rate, first, second, most, *powers, beta1, beta2,
            eps, use_global_beta_pow=use_global_beta_pow, amsgrad=amsgrad,
        )) | {"beta1_pow_out": powers[0], "beta2_pow_out": powers[1]}  # fmt: skip

    most = moment2_max if amsgrad else None
    if not lazy_mode:
        dense = put(ir.full_like(param, 0), rows, grad, 0, accumulate=True)
        results = update(param, dense, moment1, moment2, most, epsilon)
        # In a row that has no gradient, Paddle does not scale epsilon by the bias correction.
        unscaled = scalar(epsilon, param.dtype) / ir.sqrt(1 - scalar(powers[1], param.dtype))
        coasting = update(param, dense, moment1, moment2, most, unscaled)["param_out"]
        marks = ir.full([rows.size], True, DType.bool)
        has_gradient = put(
            ir.full(param.shape[:1], False, DType.bool), rows, marks, 0, accumulate=False
        )
        moved = ir.where(ir.along(has_gradient, 0, param.rank), results["param_out"], coasting)
        return results | {"param_out": moved}
    merged = put(ir.full_like(grad, 0), firsts, grad, 0, accumulate=True)
    weights, first, second = (take(table, rows, 0) for table in (param, moment1, moment2))
    results = update(weights, merged, first, second, most and take(most, rows, 0), epsilon)
    once = ir.where(ir.equal(firsts, ir.iota(firsts.shape, 0)), rows, -1)  # -1 is no row
    tables = {"param": param, "moment1": moment1, "moment2": moment2, "moment2_max": most}
    for name, table in tables.items():
        if table:
            results[f"{name}_out"] = put(table, once, results[f"{name}_out"], 0, accumulate=False)
    return results


@translates("rmsprop", mistyped=["mean_grad_out"])
def rmsprop(
    param: Value,
    mean_square: Value,
    grad: Value,
    moment: Value,
    learning_rate: Value,
    mean_grad: Value | None,
    *,
    epsilon: float,
    decay: float,
    momentum: float,
    centered: bool,
) -> Outputs:
    mean_square = variance = _averaged(mean_square, grad * grad, decay)
    if centered and mean_grad:
        mean_grad = _averaged(mean_grad, grad, decay)
        variance = mean_square - mean_grad * mean_grad
    step = scalar(learning_rate, param.dtype) * grad / ir.sqrt(variance + epsilon)
    moment = momentum * moment + step
    return {
        "param_out": param - moment,
        "moment_out": moment,
        "mean_square_out": mean_square,
        "mean_grad_out": mean_grad,
    }


@translates("adagrad")
def adagrad(
    param: Value, grad: Value, moment: Value, learning_rate: Value, *, epsilon: float
) -> Outputs:
    moment = moment + grad * grad
    step = scalar(learning_rate, param.dtype) * grad / (ir.sqrt(moment) + epsilon)
    return {"param_out": param - step, "moment_out": moment}


@translates("adadelta")
def adadelta(
    param: Value,
    grad: Value,
    avg_squared_grad: Value,
    avg_squared_update: Value,
    learning_rate: Value,
    *,
    rho: float,
    epsilon: float,
) -> Outputs:
    avg_squared_grad = _averaged(avg_squared_grad, grad * grad, rho)
    update = ir.sqrt(avg_squared_update + epsilon) / ir.sqrt(avg_squared_grad + epsilon) * grad
    return {
        "param_out": param - scalar(learning_rate, param.dtype) * update,
        "moment_out": avg_squared_grad,
        "inf_norm_out": _averaged(avg_squared_update, update * update, rho),
    }


@translates("adamax")
def adamax(
    param: Value,
    grad: Value,
    learning_rate: Value,
    moment: Value,
    inf_norm: Value,
    beta1_pow: Value,
    *,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> Outputs:
    moment = _averaged(moment, grad, beta1)
    inf_norm = ir.maximum(ir.absolute(grad), beta2 * inf_norm + epsilon)
    rate = scalar(learning_rate, param.dtype) / (1 - scalar(beta1_pow, param.dtype))
    return {
        "param_out": param - rate * (moment / inf_norm),
        "moment_out": moment,
        "inf_norm_out": inf_norm,
    }


@translates("lamb")
def lamb(
    param: Value,
    grad: Value,
    learning_rate: Value,
    moment1: Value,
    moment2: Value,
    beta1_pow: Value,
    beta2_pow: Value,
    *,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    always_adapt: bool = False,
) -> Outputs:
    rate, b1_pow, b2_pow = (scalar(v, param.dtype) for v in (learning_rate, beta1_pow, beta2_pow))
    moment1, moment2 = _averaged(moment1, grad, beta1), _averaged(moment2, grad * grad, beta2)
    direction = moment1 / (1 - b1_pow) / (ir.sqrt(moment2 / (1 - b2_pow)) + epsilon)
    direction += weight_decay * param
    if weight_decay > 0 or always_adapt:
        size, length = _norm(param), _norm(direction)
        rate *= ir.where((size > 0) & (length > 0), size / length, 1)
    return {
        "param_out": param - rate * direction,
        "moment1_out": moment1,
        "moment2_out": moment2,
        "beta1_pow_out": beta1_pow * beta1,
        "beta2_pow_out": beta2_pow * beta2,
    }


@translates("clip_by_norm")
def clip_by_norm(x: Value, *, max_norm: float) -> Value:
    norm = _norm(x)
    return x * ir.where(norm <= max_norm, 1, max_norm / norm)
