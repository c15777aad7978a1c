"""Parameter updates. Each becomes one loop that overwrites the parameter and its state."""

from paddle_bridge import ir
from paddle_bridge.ir import Value

from .registry import Outputs, require, scalar, translates


@translates("sgd")
def sgd(param: Value, learning_rate: Value, grad: Value) -> Value:
    return param - scalar(learning_rate, param.dtype) * grad


@translates("momentum")
def momentum(
    param: Value,
    grad: Value,
    velocity: Value,
    learning_rate: Value,
    *,
    mu: float,
    use_nesterov: bool,
    regularization_method: str,
    regularization_coeff: float,
    rescale_grad: float,
) -> Outputs:
    require(rescale_grad == 1, "rescale_grad is not supported")
    if regularization_method == "l2_decay":
        grad = grad + param * regularization_coeff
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
    *,
    use_global_beta_pow: bool,
    amsgrad: bool = False,
    with_decay: bool = False,
    coeff: float = 0.0,
    lr_ratio: float = 1.0,
) -> Outputs:
    require(lr_ratio == 1, "lr_ratio is not supported")
    rate, b1, b2, eps, b1_pow, b2_pow = (
        scalar(value, param.dtype)
        for value in (learning_rate, beta1, beta2, epsilon, beta1_pow, beta2_pow)
    )
    if with_decay:
        param = param - rate * coeff * param
    moment1 = b1 * moment1 + (1 - b1) * grad
    moment2 = spread = b2 * moment2 + (1 - b2) * grad * grad
    if amsgrad and moment2_max:
        moment2_max = spread = ir.maximum(moment2_max, moment2)
    correction = ir.sqrt(1 - b2_pow)
    step = rate * correction / (1 - b1_pow) * (moment1 / (ir.sqrt(spread) + eps * correction))
    if not use_global_beta_pow:
        beta1_pow, beta2_pow = beta1_pow * b1, beta2_pow * b2
    return {
        "param_out": param - step,
        "moment1_out": moment1,
        "moment2_out": moment2,
        "moment2_max_out": moment2_max,
        "beta1_pow_out": beta1_pow,
        "beta2_pow_out": beta2_pow,
    }
