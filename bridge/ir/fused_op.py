"""Defines fused ops. Each is declared by its decomposition, which also infers its types."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar

from . import builder, sources
from .graph import Attrs, Graph, Node, Op, Type, Value, exactly
from .origins import originating_from

P = ParamSpec("P")
R = TypeVar("R")
_Pairs: TypeAlias = tuple[tuple[str, Any], ...]


class _Body(NamedTuple):
    graph: Graph
    output_names: tuple[str, ...]
    result_class: Any


class FusedOp(Op, Generic[P, R]):
    """A fused op is one node that stands for a subgraph, its decomposition.

    The decomposition is a function of values (positional, and possibly None) and attributes
    (keyword-only). It returns a value, or a named tuple of values in which any may be None.
    """

    def __init__(self, decomposition: Callable[P, R]) -> None:
        super().__init__(decomposition.__name__, self._infer)
        self.__doc__ = decomposition.__doc__
        self.declarations = [decomposition]
        self._decomposition = decomposition
        self._signature = inspect.signature(decomposition)
        self._body = functools.lru_cache(maxsize=512)(self._trace)
        self.input_names = [
            name for name, p in self._signature.parameters.items() if p.kind is not p.KEYWORD_ONLY
        ]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        node = self.node(*bound.args, **bound.kwargs)
        result_class = self._body_of(node).result_class
        if result_class is Value:
            return node.out  # type: ignore[return-value]
        result: R = result_class(*map(node.outputs.get, result_class._fields))
        return result

    def body(self, node: Node) -> tuple[Graph, Sequence[str]]:
        """Returns the node's decomposition over its present inputs, and its outputs' names."""
        return self._body_of(node)[:2]

    def _body_of(self, node: Node) -> _Body:
        return self._body(tuple(v and v.type for v in node.inputs), *_frozen(node.attrs))

    def _infer(self, *types: Type | None, **attrs: Any) -> dict[str, Type]:
        graph, names, _ = self._body(types, *_frozen(attrs))
        for guard in graph.guards:
            builder.current_builder().guards[guard] = None
        return {name: value.type for name, value in zip(names, graph.outputs, strict=True)}

    def _trace(self, types: tuple[Type | None, ...], attrs: _Pairs, _: Hashable) -> _Body:
        with builder.building() as built, originating_from(()):
            inputs = [
                type_ and sources.placeholder(name, *type_)
                for name, type_ in zip(self.input_names, types, strict=True)
            ]
            result: Any = self._decomposition(*inputs, **dict(attrs))  # type: ignore[arg-type]
        assert not built.checks, "checks belong in translators, where they outlive fusion"
        named = {"out": result} if isinstance(result, Value) else result._asdict()
        outputs = {name: value for name, value in named.items() if value is not None}
        present = tuple(value for value in inputs if value is not None)
        graph = Graph(present, tuple(outputs.values()), guards=tuple(built.guards))
        return _Body(graph, tuple(outputs), type(result))


def _frozen(attrs: Attrs) -> tuple[_Pairs, Hashable]:
    """Returns the attributes as part of a key, and what tells apart equal ones, as 0.0 and -0.0."""
    return tuple(attrs.items()), exactly(tuple(attrs.values()))


def fused_op(decomposition: Callable[P, R]) -> FusedOp[P, R]:
    """Declares a fused op whose decomposition is the decorated function."""
    return FusedOp(decomposition)
