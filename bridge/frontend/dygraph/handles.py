"""What the user's code holds in the sandbox, in place of a symbolic tensor or any other object.

A symbolic tensor answers some questions differently from a real one, and a size that varies is -1
to it. A handle lets through only what means the same for both.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import paddle
from paddle.pir import Value

from . import purity
from .nests import mapped
from .refusal import Refusal
from .stand_in import StandIn

if TYPE_CHECKING:
    from .sandbox import Sandbox


class Handles:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._made: dict[int, Handle] = {}  # one for each object, so that `is` works

    def wrap(self, value: Any) -> Any:
        def wrapped(leaf: Any) -> Handle:
            is_layer = isinstance(leaf, paddle.nn.Layer)  # slicing a list of layers makes a new one
            return self.handle(self.sandbox.substitute(leaf) if is_layer else leaf, Handle)

        return self.sandbox.copy(value, wrapped)

    def handle(self, target: Any, kind: type[Handle]) -> Handle:
        return self._made.setdefault(id(target), kind(self, target))

    def isinstance(self, value: Any, kinds: Any) -> bool:
        actual: type = type(value)
        if actual is Size:
            actual = int
        elif actual is Handle:
            target = target_of(value)
            actual = paddle.Tensor if type(target) is Value else target.__class__
        wanted = mapped(kinds, lambda kind: target_of(kind) if type(kind) is Handle else kind)
        for kind in wanted if type(wanted) is tuple else [wanted]:
            if actual is paddle.Tensor and kind is not actual and issubclass(kind, actual):
                raise Refusal("it asks what kind of tensor it has")
        return issubclass(actual, wanted)


def _state(handle: Handle) -> tuple[Handles, Any]:
    state: tuple[Handles, Any] = object.__getattribute__(handle, "_state")
    return state


def target_of(handle: Any) -> Any:
    if type(handle) not in (Handle, Size):
        raise Refusal(f"it passes on a {type(handle).__name__}")
    return _state(handle)[1]


def unwrap(value: Any) -> Any:
    return mapped(value, target_of)


class Handle:
    __array_ufunc__ = None  # a NumPy number then leaves `number * handle` to the handle

    def __init__(self, handles: Handles, target: Any) -> None:
        object.__setattr__(self, "_state", (handles, target))

    def __getattribute__(self, name: str) -> Any:
        handles, target = _state(self)
        if type(target) is Value:
            if name == "shape":
                return _shape(handles, target)
            if name == "detach" and type(self) is Handle:
                return handles.wrap(lambda: _detached(target))
            if type(self) is Size or not purity.is_tensor_attribute(name):
                raise Refusal(f"it uses Tensor.{name}")
        elif isinstance(target, type):
            return handles.wrap(handles.sandbox.read(target, name))
        elif type(target) is not StandIn:
            raise Refusal(f"it uses the attribute {name} of a {type(target).__name__}")
        return handles.wrap(getattr(target, name))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Refusal(f"it assigns the attribute {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handles, function = _state(self)
        if isinstance(function, type):
            raise Refusal(f"it makes a {function.__name__}")
        args, kwargs = unwrap((args, kwargs))
        if type(function) is not StandIn:
            purity.check_call(function, args, kwargs)
        return handles.wrap(function(*args, **kwargs))

    def __getitem__(self, key: Any) -> Any:
        handles, target = _state(self)
        return handles.wrap(target[unwrap(key)])

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise Refusal("it assigns to an item of a tensor or an object")

    def __iter__(self) -> Iterator[Any]:
        handles, target = _state(self)
        if type(target) is Value:
            return (self[i] for i in range(len(self)))
        return map(handles.wrap, target)

    def __len__(self) -> int:
        target = target_of(self)
        return operator.index(self.shape[0]) if type(target) is Value else len(target)

    def __bool__(self) -> bool:
        return bool(target_of(self)) if type(target_of(self)) is not Value else _needs_value(self)

    __hash__ = object.__hash__


class Size(Handle):
    """Of an axis that varies from call to call. It is an int that can only be computed with."""


def _shape(handles: Handles, tensor: Any) -> Any:
    sizes = [
        size if size >= 0 else handles.handle(paddle.shape(tensor)[axis], Size)
        for axis, size in enumerate(tensor.shape)
    ]
    return paddle.Size(sizes) if min(tensor.shape, default=0) >= 0 else sizes


def _detached(tensor: Any) -> Any:
    copy = paddle.assign(tensor)
    copy.stop_gradient = True
    return copy


def _needs_value(handle: Handle, *_: object) -> NoReturn:
    what = "a size that varies" if type(handle) is Size else "a tensor or an object"
    raise Refusal(f"it needs the value of {what}")


def _operator(apply: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Handle, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        handles, kinds = _state(self)[0], set(map(type, operands))
        if Size not in kinds:
            if apply in (operator.eq, operator.ne) or type(target_of(self)) is Value:
                return handles.wrap(apply(*unwrap(operands)))
        elif kinds <= {Size, int} and apply.__name__ in _SIZE_ARITHMETIC:
            return handles.handle(apply(*unwrap(operands)), Size)
        return _needs_value(next((x for x in operands if type(x) is Size), self))

    return method


_SIZE_ARITHMETIC = ("add", "sub", "mul", "floordiv")
_ARITHMETIC = (*_SIZE_ARITHMETIC, "truediv", "mod", "pow", "matmul", "and", "or", "xor")

for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(Handle, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Handle, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("index", "int", "float", "repr", "str", "format"):
    setattr(Handle, f"__{_name}__", _needs_value)
Size.__hash__ = _needs_value  # type: ignore[assignment]
