"""Hooks `paddle.inference`, so that new Predictors run compiled models."""

from __future__ import annotations

import abc
import contextlib
import functools
import re
import weakref
from typing import TYPE_CHECKING, Any

from paddle import inference

from paddle_bridge import flags
from paddle_bridge.diagnostics.entries import PROGRAMS, Fallback, ProgramEntry
from paddle_bridge.errors import BridgeError, Declined
from paddle_bridge.frontend.interop import glog, internals

if TYPE_CHECKING:
    from paddle_bridge.frontend.serving.served_model import ServedModel

NEEDS = (*internals.PIR, internals.protos, internals.saved_program)
LOSS = "Predictors stay with Paddle"

_stock_create, _StockPool = inference.create_predictor, inference.PredictorPool

# A model's compiled code lives for as long as one of its Predictors does.
_models: weakref.WeakKeyDictionary[Any, ServedModel] = weakref.WeakKeyDictionary()
# For the report: each Predictor's model, and why it was handed back, if it was.
_origins: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()
# A config reports 1 thread by default too, so explicit counts are tracked here.
_given_threads: weakref.WeakSet[Any] = weakref.WeakSet()
# A config does not report whether it asks for bfloat16, or limits that to some ops.
_asked_for_bfloat16: weakref.WeakSet[Any] = weakref.WeakSet()
_limited_bfloat16: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    _note_calls("set_cpu_math_library_num_threads", _given_threads)
    _note_calls("enable_mkldnn_bfloat16", _asked_for_bfloat16)
    _note_calls("enable_onednn_bfloat16", _asked_for_bfloat16)
    _note_calls("set_bfloat16_op", _limited_bfloat16)
    predictor = inference.Predictor
    stock_clone, stock_shrink = predictor.clone, predictor.try_shrink_memory

    @functools.wraps(stock_clone)
    def clone(self: Any, *args: Any) -> Any:
        twin = _predictor_of(_models[self]) if self in _models else stock_clone(self, *args)
        _origins[twin] = origin_of(self)
        return twin

    @functools.wraps(stock_shrink)
    def try_shrink_memory(self: Any) -> Any:
        for segment in _models[self].segments if self in _models else ():
            segment.shrink()
        return stock_shrink(self)

    predictor.clone, predictor.try_shrink_memory = clone, try_shrink_memory
    PredictorPool.register(_StockPool)
    inference.create_predictor, inference.PredictorPool = create_predictor, PredictorPool


def _note_calls(method: str, configs: weakref.WeakSet[Any]) -> None:
    stock = getattr(inference.Config, method)

    @functools.wraps(stock)
    def noted(self: Any, *args: Any) -> None:
        stock(self, *args)
        configs.add(self)

    setattr(inference.Config, method, noted)


@functools.wraps(_stock_create)
def create_predictor(config: Any) -> Any:
    entered = len(PROGRAMS)
    if predictor := _served_predictor(config):
        return predictor
    predictor = _stock_create(config)
    if reasons := [each.reason for program in PROGRAMS[entered:] for each in program.fallbacks]:
        whole = (reason for reason in reasons if "handed back" in reason)
        _origins[predictor] = _name_of(config), next(whole, "")
    return predictor


def origin_of(predictor: Any) -> tuple[str, str]:
    return _origins.get(predictor, ("", ""))


def _name_of(config: Any) -> str:
    return "" if config.model_from_memory() else str(config.prog_file() or config.model_dir())


class PredictorPool(abc.ABC):
    """Replaces Paddle's pool, which makes its Predictors in C++, out of the hooks' reach."""

    _predictors: list[Any]

    def __new__(cls, config: Any, size: int) -> Any:
        if size < 1 or not (first := _served_predictor(config)):
            return _StockPool(config, size)
        pool = super().__new__(cls)
        pool._predictors = [first, *(first.clone() for _ in range(size - 1))]
        return pool

    def retrieve(self, index: int) -> Any:
        if not 0 <= index < len(self._predictors):
            raise ValueError(f"the pool has {len(self._predictors)} predictors, so none is {index}")
        return self._predictors[index]


def _served_predictor(config: Any) -> Any:
    """Returns a Predictor for the compiled model, or None if Paddle is to make its own."""
    settings = flags.current()
    if not settings.enabled or not isinstance(config, inference.Config):
        return None
    from paddle_bridge.frontend.interop.compiling import compiling
    from paddle_bridge.frontend.serving.saved_model import BadModel
    from paddle_bridge.frontend.serving.served_model import ENTRY_POINT, serve
    from paddle_bridge.runtime.compiler import Compiler

    reason, damage = "the bridge failed on this model", None
    with compiling("a model", settings):
        try:
            if wish := _wish_for_paddle(config):
                raise Declined(f"its config asks for {wish}")
            compiler = Compiler(ENTRY_POINT, _settings_for(config, settings), _thread_count(config))
            model = serve(config, compiler)
            if predictor := model and _predictor_of(model, config.glog_info_disabled()):
                _origins[predictor] = _name_of(config), ""
            return predictor
        except BadModel as error:
            damage = error  # the user's fault, and not ours
        except (Declined, NotImplementedError) as error:  # the latter: Paddle cannot convert it
            reason = f"the model is handed back: {error}"
            if settings.strict:
                raise BridgeError(reason) from error
    if damage:
        raise damage
    PROGRAMS.append(ProgramEntry(ENTRY_POINT, fallbacks=[Fallback("create_predictor", reason)]))
    return None


def _predictor_of(model: ServedModel, silences_paddle: bool = False) -> Any:
    # Our own config turns Paddle's log off, which would last as long as the process.
    with contextlib.nullcontext() if silences_paddle else glog.logging_from(glog.INFO):
        predictor = model.new_predictor(_stock_create)
    _models[predictor] = model
    return predictor


def _wish_for_paddle(config: Any) -> str | None:
    """Returns a feature that the config asks for and only Paddle has, if there is one."""
    wishes = {
        "another device": config.use_gpu() or config.use_xpu(),
        "another engine": config.onnxruntime_enabled() or config.openvino_engine_enabled(),
        "a record of shapes": config.shape_range_info_collected(),
        "an optimised model to be saved": not config.model_from_memory()
        and re.search(r"save_optimized_model +\| true", config.summary()),
    }
    return next((wish for wish, made in wishes.items() if made), None)


def _settings_for(config: Any, settings: flags.Settings) -> flags.Settings:
    narrow = config in _asked_for_bfloat16 and config not in _limited_bfloat16
    return settings.with_options({"precision": "bf16"} if narrow else {})


def _thread_count(config: Any) -> int | None:
    count = config.cpu_math_library_num_threads()
    return max(count, 1) if count > 1 or config in _given_threads else None
