"""Runs a layer's `forward` on symbolic tensors, where it can change nothing and hides no input.

The code never touches a real object. Each attribute, global and closure variable that it reads is
guarded, and it gets a substitute: a symbolic tensor, a copy of a container, a stand-in for an
object, or a function that is confined in turn. Anything else, and any write, is a Refusal. So a
trace that finishes proves that `forward` is a pure function for as long as the guards hold.
"""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import paddle

from . import purity
from .guards import MISSING, Contents, Guards
from .handles import Handle, Handles, target_of, unwrap
from .nests import mapped, mutable_containers
from .refusal import Refusal
from .stand_in import StandIn, super_of

_REGISTRIES = ("_parameters", "_sub_layers", "_buffers")  # in the order that a layer searches them
_HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")
_Layer = paddle.nn.Layer


class Sandbox:
    def __init__(self, guards: Guards, symbolic: Callable[[Any], Any]) -> None:
        """`symbolic` gives the value that stands for a tensor."""
        self._guards, self._symbolic = guards, symbolic
        self._substitutes: dict[int, tuple[Any, Any]] = {}  # with the original, to keep its id
        self._copies: list[Callable[[], bool]] = []  # whether each is as it was made
        self._handles = Handles(self)

    def call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments are symbolic already."""
        args, kwargs = self.copy((args, kwargs), lambda leaf: leaf)
        result = self.read(layer, "forward")(*args, **kwargs)
        if not all(unchanged() for unchanged in self._copies):
            raise Refusal("it changes a list, a dict or a variable that it did not make")
        return result

    def copy(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        """Like `mapped`. A change to the copy would not reach the original, so it is refused."""
        return mapped(value, convert, lambda copy: self._copies.append(Contents(copy).unchanged))

    def substitute(self, value: Any) -> Any:
        for container in mutable_containers(value):
            self._guards.contents(container)
        return self.copy(value, self._substitute_once)

    def _substitute_once(self, value: Any) -> Any:
        if id(value) not in self._substitutes:
            self._substitutes[id(value)] = value, self._new_substitute(value)
        return self._substitutes[id(value)][1]

    def _new_substitute(self, value: Any) -> Any:
        if type(value) is StandIn or isinstance(value, type) or purity.is_library_function(value):
            return value
        if isinstance(value, paddle.Tensor):
            return self._symbolic(value)
        if isinstance(value, MethodType):
            return functools.partial(*self.substitute((value.__func__, value.__self__)))
        if type(value) is functools.partial:
            purity.check_call(value.func, value.args, value.keywords)
            function, args, keywords = self.substitute((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if isinstance(value, FunctionType):
            return value if purity.is_library_method(value) else self._confined(value)
        if isinstance(value, ModuleType) or _is_plain(value):
            return StandIn(self, value)
        raise Refusal(f"it uses {getattr(value, '__name__', f'a {type(value).__name__}')}")

    # Objects

    def read(self, owner: Any, name: str, after: type | None = None) -> Any:
        """The substitute for an attribute. With `after`, as `super` finds it."""
        if isinstance(owner, type | ModuleType):
            found = self._guards.attribute(owner, name)
        else:
            kind = self._guards.class_of(owner) if isinstance(owner, _Layer) else type(owner)
            bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
            members = (self._guards.member(base, name) for base in bases)
            member = next((member for member in members if member is not MISSING), MISSING)
            if isinstance(member, property):
                return self.substitute(member.fget)(self.substitute(owner))
            found = MISSING if after else self._guards.item(vars(owner), name)
            if found is MISSING:
                found = (
                    self._registered(owner, name) if member is MISSING else _bound(member, owner)
                )
        if found is MISSING:
            raise AttributeError(f"{owner!r} has no attribute {name!r}")
        if name.lstrip("_") == "inplace" and found is True:
            raise Refusal("it has a layer that works in place")
        return self.substitute(found)

    def _registered(self, owner: Any, name: str) -> Any:
        for registry in _REGISTRIES if isinstance(owner, _Layer) else ():
            members = self._guards.item(vars(owner), registry)
            if (found := self._guards.item(members, name)) is not MISSING:
                return found
        return MISSING

    def write(self, owner: Any, name: str, value: Any) -> None:
        """Only Paddle's layers get here. Some settle their format on their first call."""
        if name.lstrip("_") != "data_format":
            raise Refusal(f"it assigns the attribute {name}")
        self._guards.assign(vars(owner), name, value)

    def forward_of(self, layer: Any) -> Any:
        kind = type(layer)
        if self._guards.attribute(kind, "__call__") is not _Layer.__call__:
            return self.read(layer, "__call__")
        if any(self.read(layer, hooks) for hooks in _HOOKS):
            raise Refusal(f"a {kind.__name__} in it has hooks")
        if kind._build_once is not _Layer._build_once and not self.read(layer, "_built"):
            raise Refusal(f"a {kind.__name__} in it is not built yet")
        return self.read(layer, "forward")

    # Functions

    def _confined(self, function: FunctionType) -> Callable[..., Any]:
        """Paddle's layers work on bare symbolic values. Other code gets only handles to them."""
        wrap = self._handles.wrap

        def confined(*args: Any, **kwargs: Any) -> Any:
            purity.check_code(function.__code__)
            defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
            clone = FunctionType(
                function.__code__,
                _Globals(functools.partial(self._global, function)),
                function.__name__,
                wrap(self.substitute(defaults)),
                tuple(map(self._cell, function.__closure__ or ())),
            )
            clone.__kwdefaults__ = wrap(self.substitute(keyword_defaults))
            return unwrap(clone(*wrap(args), **wrap(kwargs)))

        return confined

    def _cell(self, original: CellType) -> CellType:
        contents = self._guards.attribute(original, "cell_contents")
        cell = CellType(contents := self._handles.wrap(self.substitute(contents)))
        self._copies.append(lambda: cell.cell_contents is contents)
        return cell

    def _global(self, function: FunctionType, name: str) -> Any:
        value = self._guards.item(function.__globals__, name)
        if value is MISSING:
            value = self._guards.item(vars(builtins), name)
            if value in purity.BUILTINS:
                return value
            if value in (isinstance, super):
                return self._handles.isinstance if value is isinstance else self._super
            raise Refusal(f"it uses {name}")
        return self._handles.wrap(self.substitute(value))

    def _super(self, *arguments: Handle) -> Any:
        if not arguments:
            frame = sys._getframe(1)
            arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        after, this = map(target_of, arguments)
        return self._handles.wrap(super_of(this, after))


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={}, __name__=__name__)
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def _is_plain(value: object) -> bool:
    """Whether its attributes are found in the usual way. Methods written in C are refused later."""
    kind: Any = type(value)
    return kind is SimpleNamespace or (
        kind.__getattribute__ is object.__getattribute__
        and getattr(kind, "__getattr__", _Layer.__getattr__) is _Layer.__getattr__
        and hasattr(value, "__dict__")
    )


def _bound(member: Any, owner: Any) -> Any:
    if isinstance(member, FunctionType | staticmethod | classmethod):
        return member.__get__(owner, type(owner))
    if hasattr(type(member), "__get__"):
        raise Refusal(f"it uses a {type(member).__name__}")
    return member
