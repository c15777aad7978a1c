"""What code in the sandbox holds in place of a layer, a module or a plain object."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .refusal import Refusal

if TYPE_CHECKING:
    from .sandbox import Sandbox


def _state(stand_in: StandIn) -> tuple[Sandbox, Any, type | None]:
    state: tuple[Sandbox, Any, type | None] = object.__getattribute__(stand_in, "_state")
    return state


def super_of(stand_in: StandIn, after: type) -> StandIn:
    sandbox, real, _ = _state(stand_in)
    return StandIn(sandbox, real, after)


class StandIn:
    """It passes for the real one, but is read-only. With `after`, it is what `super` returns."""

    def __init__(self, sandbox: Sandbox, real: Any, after: type | None = None) -> None:
        object.__setattr__(self, "_state", (sandbox, real, after))

    def __getattribute__(self, name: str) -> Any:
        sandbox, real, after = _state(self)
        return type(real) if name == "__class__" else sandbox.read(real, name, after)

    def __setattr__(self, name: str, value: Any) -> None:
        sandbox, real, _ = _state(self)
        sandbox.write(real, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sandbox, real, _ = _state(self)
        return sandbox.forward_of(real)(*args, **kwargs)

    def __bool__(self) -> bool:
        kind = self.__class__
        if hasattr(kind, "__bool__"):
            return bool(self.__bool__())
        return not hasattr(kind, "__len__") or len(self) > 0

    def __eq__(self, other: object) -> bool:
        if self.__class__.__eq__ is not object.__eq__:
            raise Refusal(f"it compares a {self.__class__.__name__}")
        return self is other

    __hash__ = object.__hash__

    # Each of these finds the real class's method, through `__getattribute__`.

    def __len__(self) -> int:
        return int(self.__len__())

    def __getitem__(self, key: Any) -> Any:
        return self.__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self.__class__, "__iter__"):
            return iter(self.__iter__())
        return (self[i] for i in range(len(self)))
