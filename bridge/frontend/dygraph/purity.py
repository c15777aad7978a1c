"""Which code can be trusted to depend on its arguments alone, and to change nothing."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np
import paddle

from .refusal import Refusal

# They reach tensors and layers only through operators, which the sandbox controls.
BUILTINS = frozenset(
    [
        *(abs, all, any, bool, dict, divmod, enumerate, float, getattr, hasattr, int, iter, len),
        *(list, max, min, next, pow, range, reversed, round, slice, sorted, str, sum, tuple, zip),
    ]
)

_PADDLE = str(Path(paddle.__file__).parent)
_TENSOR_MODULES = ("paddle.tensor.", "paddle.nn.functional.")
# These have effects, or mean something else in a static graph.
_UNTRUSTED = {
    *("as_tensor", "asarray", "assign", "create_parameter", "create_tensor", "from_numpy"),
    *("create_array", "create_global_var", "increment", "set_printoptions", "to_tensor", "tolist"),
}
_OVERWRITING_PARAMETERS = {"inplace", "out", "output"}
_OTHER_TENSOR_ATTRIBUTES = {
    *("T", "astype", "clone", "contiguous", "dim", "dtype", "float", "long", "mT", "ndim"),
}
_HARMLESS_LAYER_METHODS = {"children", "named_children"}
_EFFECT_OF_INSTRUCTION = {
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "assigns a global variable"),
    **dict.fromkeys(["PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"], "has a `try` or a `with`"),
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
}


def _is_paddles(function: object, modules: str | tuple[str, ...]) -> bool:
    return (
        isinstance(function, FunctionType)
        and function.__code__.co_filename.startswith(_PADDLE)
        and (function.__module__ or "").startswith(modules)
    )


def _is_harmless(name: str) -> bool:
    return not name.startswith("_") and not name.endswith("_") and name not in _UNTRUSTED


def is_library_function(function: Any) -> bool:
    """Paddle's tensor functions build in a static graph what they compute in a dynamic one."""
    if isinstance(function, BuiltinFunctionType | np.ufunc):
        return isinstance(function, np.ufunc) or function.__self__ is math
    if _is_paddles(function, "paddle.base.dygraph.generated"):  # those that are written in C++
        return _is_harmless(function.__name__.removeprefix("_"))
    return _is_paddles(function, _TENSOR_MODULES) and _is_harmless(function.__name__)


def is_library_method(function: Any) -> bool:
    """Of a layer in `paddle.nn`. Most methods of their base class are there to change it."""
    if _is_paddles(function, paddle.nn.Layer.__module__):
        if function.__name__ not in _HARMLESS_LAYER_METHODS:
            raise Refusal(f"it calls {function.__qualname__}")
        return True
    return _is_paddles(function, "paddle.nn.layer.")


def is_tensor_attribute(name: str) -> bool:
    is_method = name in paddle.tensor.tensor_method_func and _is_harmless(name)
    return is_method or name in _OTHER_TENSOR_ATTRIBUTES


def check_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    named = dict(kwargs)
    with contextlib.suppress(TypeError, ValueError):  # it has no signature, or has aliases
        named |= inspect.signature(function).bind_partial(*args).arguments
    for name in _OVERWRITING_PARAMETERS.intersection(named):
        if named[name] is not None and named[name] is not False:
            raise Refusal(f"it overwrites a tensor through the argument `{name}`")


@functools.lru_cache(maxsize=1024)
def check_code(code: CodeType) -> None:
    """Looks for the effects that take no object to have, and that the sandbox would not see."""
    for instruction in dis.get_instructions(code):
        if effect := _EFFECT_OF_INSTRUCTION.get(instruction.opname):
            raise Refusal(f"{code.co_name} {effect}")
        if isinstance(instruction.argval, CodeType):
            check_code(instruction.argval)
