"""Ops that the primitives cannot express. A backend has a kernel for one, or cannot run it."""

from collections.abc import Callable, Mapping
from typing import Any

from .graph import Op, Type


class OpaqueOp(Op):
    """`definition` is the op in NumPy, from arrays and attributes to arrays by output name."""

    def __init__(
        self,
        name: str,
        infer: Callable[..., Mapping[str, Type]],
        definition: Callable[..., Mapping[str, Any]],
    ) -> None:
        super().__init__(name, infer)
        self.definition = definition
