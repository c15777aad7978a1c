"""Runs an optimizer's step over a group of parameters as one call of the engine.

Its state stays in the tensors that Paddle made for it, so `state_dict` knows nothing of this.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
from paddle import nn, optimizer
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from ... import flags
from ...ir import DType
from ...runtime.segment import Segment
from .. import engine_op
from ..compiler import Compiler, compiling, source_of
from ..engine_op import Tensor
from ..offload import DENIED, is_denied
from .refusal import Refusal, report_once, require_plain_tensors
from .updates import Clip, Penalty, Step, Update, step_graph

ENTRY_POINT = "optimizer.step"
MAX_STEPS = 16  # compiled for an optimizer: a hyperparameter on a schedule would make it endless

_OPS = {
    optimizer.SGD: "sgd",
    optimizer.Momentum: "momentum",
    optimizer.Adam: "adam",
    optimizer.AdamW: "adamw",
}
# What `_apply_optimize` goes through. An optimizer that has its own version of one is left alone.
_STAGES = frozenset(
    [
        *("append_regularization_ops", "_append_optimize_op", "_create_optimization_pass"),
        *("_create_param_lr", "_create_regularization_of_grad", "_finish_update"),
    ]
)
_DTYPES = {paddle.float32: DType.float32, paddle.float64: DType.float64}
_PENALTY_ORDERS = {L1Decay: 1, L2Decay: 2}


class _Rule(NamedTuple):
    """What the updates of a group have in common."""

    op: str
    attrs: tuple[tuple[str, Any], ...]
    accumulators: Mapping[str, str]  # from the op's operand to the optimizer's name for it


_compiled: weakref.WeakKeyDictionary[Any, dict[tuple[Step, flags.Settings], Segment | None]]
_compiled = weakref.WeakKeyDictionary()


def try_step(owner: Any, group: Any) -> bool:
    """`group` is a list of parameters with their gradients, or a dict that has one."""
    try:
        return _step(owner, group)
    except Refusal as refusal:
        report_once(ENTRY_POINT, type(owner).__name__, str(refusal))
        return False


def _step(owner: Any, group: Any) -> bool:
    _require_ordinary(owner)
    if isinstance(group, dict):
        pairs, clip = owner._update_param_group(group) or [], group["grad_clip"]
    else:
        pairs, clip = group, owner._grad_clip
    rule, rate = _rule(owner), owner._global_learning_rate()
    if rate is None or not pairs or owner._get_auxiliary_var("found_inf"):
        return False

    tables = [owner._accumulators.get(name, {}) for name in rule.accumulators.values()]
    updates: list[Update] = []
    tensors: list[Tensor] = []
    for param, gradient in pairs:
        state = [table.get(param.name) for table in tables]
        if any(tensor is None for tensor in state):  # Paddle makes it, in its first step
            return False
        updates.append(_update(owner, rule, param, gradient))
        tensors += (gradient, param, *state)
    if len({tensor.data_ptr() for pair in pairs for tensor in pair}) < 2 * len(pairs):
        raise Refusal("two parameters or gradients share their memory")

    segment = _segment(owner, Step(tuple(updates), _clip(clip), _dtype(rate)))
    if segment is None:
        return False
    if isinstance(owner._learning_rate, LRScheduler):
        rate.fill_(float(owner._learning_rate()))
    try:
        engine_op.run(segment, [rate], tensors)
    except ValueError as error:
        raise Refusal(str(error)) from error
    return True


def _require_ordinary(owner: Any) -> None:
    if type(owner) not in _OPS or not _STAGES.isdisjoint(vars(owner)):
        raise Refusal("only Paddle's own SGD, Momentum, Adam and AdamW are fused")
    if owner._use_multi_tensor or owner._name is not None:
        raise Refusal("it has a name, or use_multi_tensor")
    if flags.current().deny and is_denied(_OPS[type(owner)], flags.current()):
        raise Refusal(DENIED)
    require_plain_tensors()


def _rule(owner: Any) -> _Rule:
    op, attrs, accumulators = _OPS[type(owner)], {}, {}
    if op == "momentum":
        attrs = {
            "mu": _number(owner._momentum),
            "use_nesterov": owner._use_nesterov,
            "rescale_grad": 1.0,
            "regularization_method": "",
            "regularization_coeff": 0.0,
        }
        accumulators = {"velocity": owner._velocity_acc_str}
        if owner._rescale_grad != 1:
            raise Refusal("rescale_grad is not supported")
    elif op != "sgd":
        attrs = {
            name: _number(getattr(owner, f"_{name}")) for name in ("beta1", "beta2", "epsilon")
        }
        attrs |= {"use_global_beta_pow": False, "amsgrad": owner._amsgrad}
        names = ("moment1", "moment2", "beta1_pow", "beta2_pow")
        accumulators = {name: getattr(owner, f"_{name}_acc_str") for name in names}
        if owner._amsgrad:
            accumulators["moment2_max"] = owner._moment2_acc_max_str
    return _Rule(op, tuple(attrs.items()), accumulators)


def _update(owner: Any, rule: _Rule, param: Tensor, gradient: Tensor | None) -> Update:
    if gradient is None or param.stop_gradient or not gradient._is_initialized():
        raise Refusal("a parameter has no gradient, or is frozen")
    shape, attrs, settings = param.shape, rule.attrs, vars(param)
    if not gradient.is_dense() or gradient.shape != shape or gradient.dtype != param.dtype:
        raise Refusal("a gradient is sparse, or is unlike its parameter")
    rate_factor = _number((settings.get("optimize_attr") or {}).get("learning_rate", 1.0))
    penalty = _penalty(settings.get("regularizer") or owner.regularization)
    if rule.op == "momentum" and owner._regularization_method == "l2_decay":
        penalty = penalty or Penalty(2, _number(owner._regularization_coeff))
    elif rule.op == "adamw":
        decays = owner._apply_decay_param_fun is None or owner._apply_decay_param_fun(param.name)
        attrs += (("with_decay", bool(decays)), ("coeff", _number(owner._weight_decay)))
        if owner._lr_ratio is not None:
            raise Refusal("lr_ratio is not supported")
    state, clipped = tuple(rule.accumulators), settings.get("need_clip") is not False
    return Update(rule.op, attrs, state, tuple(shape), _dtype(param), rate_factor, penalty, clipped)


def _number(value: object) -> float:
    if not isinstance(value, int | float):
        raise Refusal(f"a hyperparameter is a {type(value).__name__}")
    return value


def _dtype(tensor: Tensor) -> DType:
    if (dtype := _DTYPES.get(tensor.dtype)) is None:
        raise Refusal(f"the type {tensor.dtype} is not supported")
    return dtype


def _penalty(regularizer: Any) -> Penalty | None:
    if regularizer is None:
        return None
    if type(regularizer) not in _PENALTY_ORDERS:
        raise Refusal(f"the regularizer {type(regularizer).__name__} is not supported")
    return Penalty(_PENALTY_ORDERS[type(regularizer)], _number(regularizer._coeff))


def _clip(clip: Any) -> Clip | None:
    if clip is None:
        return None
    if type(clip) is nn.ClipGradByValue:
        return Clip("value", _number(clip.max), _number(clip.min))
    if type(clip) is nn.ClipGradByNorm:
        return Clip("norm", _number(clip.clip_norm))
    if type(clip) is nn.ClipGradByGlobalNorm and not clip.auto_skip_clip:
        return Clip("global_norm", _number(clip.clip_norm))
    raise Refusal(f"this {type(clip).__name__} is not supported")


def _segment(owner: Any, step: Step) -> Segment | None:
    segments, key = _compiled.setdefault(owner, {}), (step, flags.current())
    try:
        return segments[key]
    except KeyError:
        if len(segments) >= MAX_STEPS:
            raise Refusal("its hyperparameters or its parameters keep changing") from None
    segments[key] = None
    with compiling("an optimizer's step"):
        compiler, graph = Compiler(ENTRY_POINT), step_graph(step)
        segments[key] = segment = compiler.segment(source_of(graph), graph)
        compiler.report(([update.op for update in step.updates], segment))
    return segments[key]
