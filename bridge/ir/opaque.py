"""Defines ops that the primitives cannot express. A backend needs a kernel to run one."""

from collections.abc import Callable, Mapping
from typing import Any

from .graph import Op, Type


class OpaqueOp(Op):
    """An opaque op has a NumPy `definition` in place of a decomposition.

    The definition maps arrays and attributes to arrays by output name. The `helpers` that it passes
    attributes on to declare their types.
    """

    def __init__(
        self,
        name: str,
        infer: Callable[..., Mapping[str, Type]],
        definition: Callable[..., Mapping[str, Any]],
        *helpers: Callable[..., object],
    ) -> None:
        super().__init__(name, infer)
        self.definition = definition
        self.declarations += definition, *helpers
