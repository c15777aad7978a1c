"""Fuses `softmax(query @ keys) @ values`, with whatever scales, masks and roundings lie between.

The weights must have no other reader, so attention that a backward pass needs stays as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Graph, Node, Shape, Value, dims, fused, views
from paddle_bridge.ir.elementwise import CAST, SELECT, add, divide, multiply, subtract
from paddle_bridge.ir.fused.attention import attention
from paddle_bridge.ir.graph import Op
from paddle_bridge.ir.origins import originating_from

from .factors import is_moderate, number_in
from .repeats import as_broadcast, without_repeats
from .rewrite import Replacement, rewrite

_MAX_STEPS = 24


def fuse_attention(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Fuses attention. Repeated heads are passed only once, if a kernel takes them so."""
    if not any(n.op is fused.softmax and graph.uses[n.out] == 1 for n in graph.nodes):
        return graph
    guards = set(graph.guards)

    def visit(node: Node, uses: Counter[Value]) -> Replacement | None:
        if node.op is not fused.matmul or node.out.dtype is not DType.float32 or node.out.rank < 3:
            return None
        chain = _Chain(uses, guards)
        after = chain.back_to(fused.softmax, node.operands[0])
        if not after:
            return None
        softmax, weights = after.start.node, after.start
        before = chain.back_to(fused.matmul, softmax.operands[0])
        if not before or weights.axis(softmax.attrs["axis"]) != weights.rank - 1:
            return None
        nodes = (node, softmax, before.start.node, *(s.node for s in before.steps + after.steps))
        origins = {origin for matched in nodes for origin in matched.origins}
        with originating_from(tuple(sorted(origins, key=lambda o: o.position))):
            out = _fused(before, after, node, has_kernel)
        return {"out": out} if out else None

    return rewrite(graph, visit)


class _Step(NamedTuple):
    node: Node
    slot: int  # of the operand through which the scores or the weights come


class _Path(NamedTuple):
    start: Value
    steps: tuple[_Step, ...]


class _Chain(NamedTuple):
    """Follows values that have one reader back through steps that keep each element's place."""

    uses: Counter[Value]
    guards: Collection[Dim]

    def back_to(self, op: Op, value: Value, most: int = _MAX_STEPS) -> _Path | None:
        node = value.node
        if self.uses[value] != 1 or not most or value.dtype is DType.float64:
            return None
        if node.op is op:
            return _Path(value, ())
        for slot in self._slots(node):
            if path := self.back_to(op, node.operands[slot], most - 1):
                return _Path(path.start, (*path.steps, _Step(node, slot)))
        return None

    def _slots(self, node: Node) -> tuple[int, ...]:
        if node.op in (add, multiply):
            return 0, 1
        if node.op is SELECT:
            return 1, 2
        if node.op is CAST:
            return (0,) if node.operands[0].dtype.is_float else ()
        return (0,) if node.op in (subtract, divide) or self._keeps_matrices(node) else ()

    def _keeps_matrices(self, node: Node) -> bool:
        """Says whether a node only regroups batch axes, or renames sizes that guards equate."""
        if node.op not in (views.RESHAPE, views.REINDEX):
            return False
        old, new = node.operands[0].shape, node.out.shape
        if node.op is views.RESHAPE:
            return len(old) > 2 and self._are_equal(old[-2:], new[-2:])
        is_in_place = node.attrs["index"] == dims.indices(new) and not node.attrs["where"]
        return is_in_place and self._are_equal(old, new)

    def _are_equal(self, old: Shape, new: Shape) -> bool:
        return len(old) == len(new) and all(
            all(dims.is_nonnegative(gap) or gap in self.guards for gap in (a - b, b - a))
            for a, b in zip(old, new, strict=True)
        )


@dataclass
class _Scores:
    """Collects the steps around the softmax as operands and attributes of `attention`."""

    shape: Shape
    mask: Value | None = None
    visible: Value | None = None
    scale: float = 1.0
    gain: float = 1.0
    roundings: dict[str, DType] = field(default_factory=dict)

    def take(self, step: _Step) -> bool:
        """Adds a step that comes before the softmax, and says whether the op can express it."""
        node, slot = step
        if _changes_nothing(step):
            return True
        if factor := _factor(step):
            if self.mask or "scaled" in self.roundings:
                self.gain *= factor
            else:
                self.scale *= factor
            return is_moderate(self.scale, self.gain)
        if self.gain != 1 or node.op in (multiply, divide):
            return False
        if node.op is CAST:
            return self.round(
                "masked" if self.mask else "product" if self.scale == 1 else "scaled", node
            )
        if node.op is SELECT:
            condition, fill = (
                x.reshape(self.shape) for x in (node.operands[0], node.operands[3 - slot])
            )
            kept = condition if slot == 1 else ir.equal(condition, False)
            self.visible = self.visible & kept if self.visible else kept
            self.mask = ir.where(kept, self.mask or 0, ir.widened(fill))
            return self.roundings.get("masked", fill.dtype) is fill.dtype
        term = node.operands[1 - slot].reshape(self.shape)
        term = -term if node.op is subtract else term
        self.mask = self.mask + term if self.mask else term
        return "masked" not in self.roundings

    def take_after_softmax(self, step: _Step) -> bool:
        return _changes_nothing(step) or (step.node.op is CAST and self.round("weights", step.node))

    def round(self, stage: str, cast: Node) -> bool:
        return self.roundings.setdefault(stage, cast.out.dtype) is cast.out.dtype


def _factor(step: _Step) -> float | None:
    """Returns the constant by which a step multiplies, if that is safe to move."""
    node, slot = step
    number = number_in(node.operands[1 - slot]) if node.op in (multiply, divide) else None
    if not number or not is_moderate(number):
        return None
    return number if node.op is multiply else 1 / number


def _changes_nothing(step: _Step) -> bool:
    node, slot = step
    if node.op in (add, subtract):
        return number_in(node.operands[1 - slot]) == 0
    if node.op is CAST:
        return not node.out.dtype.is_half
    return isinstance(node.op, views.View) or _factor(step) == 1


def _unscaled(query: Value) -> tuple[Value, float]:
    """Splits off a constant factor, which costs nothing inside the kernel."""
    node = query.node
    if node.op in (add, multiply, divide):
        step = _Step(node, 0)
        if factor := 1.0 if _changes_nothing(step) else _factor(step):
            inner, earlier = _unscaled(node.operands[0])
            return inner, earlier * factor
    return query, 1.0


def _as_stored(x: Value) -> Value:
    """Returns `x` in the half type from which it was widened, if it was."""
    node = x.node
    if node.op is CAST and node.operands[0].dtype.is_half and x.dtype is DType.float32:
        return node.operands[0]
    if not isinstance(node.op, views.View) or node.attrs.get("where"):
        return x
    inner = _as_stored(node.operands[0])
    return x if inner is node.operands[0] else node.op.node(inner, **node.attrs).out


def _fused(
    before: _Path, after: _Path, result: Node, has_kernel: Callable[[Node], bool]
) -> Value | None:
    """Builds the op from the steps before and after the softmax, if it can express them all."""
    product = before.start
    shapes = (product.shape, *(step.node.out.shape for step in before.steps))
    *outer, rows, length = max(shapes, key=len)
    if product.rank < 3 or dims.product(result.out.shape[:-2]) == 0:
        return None
    batch = (outer[0], dims.product(outer[1:])) if len(outer) > 1 else (1, outer[0])
    is_broadcast = any(
        m == 1 != n for m, n in zip(result.operands[0].shape, result.out.shape[:-2], strict=False)
    )
    scores = _Scores((*batch, rows, length))
    if is_broadcast or not all(map(scores.take, before.steps)):
        return None
    if not all(map(scores.take_after_softmax, after.steps)):
        return None

    def by_head(x: Value, like: Value) -> Value:
        return x.broadcast_to((*like.shape[:-2], *x.shape[-2:])).reshape((*batch, *x.shape[-2:]))

    query, keys = product.node.operands
    if "product" not in scores.roundings and is_moderate((split := _unscaled(query))[1]):
        query, scores.scale = split[0], scores.scale * split[1]
    query, keys = ir.widened(by_head(query, product)), by_head(keys, product)
    values = by_head(result.operands[1], result.out)

    def attend(keys: Value, values: Value, rounds: int = 1) -> Value:
        masks = (
            x and as_broadcast(_regrouped(x, rounds), range(3))
            for x in (scores.mask, scores.visible)
        )
        return attention(
            _regrouped(query, rounds), _as_stored(keys), _as_stored(values), *masks,
            scale=scores.scale, gain=scores.gain, roundings=tuple(scores.roundings.items()),
        )  # fmt: skip

    for shared_keys, shared_values, rounds in _shared_heads(keys, values):
        if has_kernel((out := attend(shared_keys, shared_values, rounds)).node):
            return _regrouped(out, batch[1] // rounds).reshape(result.out.shape)
    return attend(keys, values).reshape(result.out.shape)


def _shared_heads(keys: Value, values: Value) -> Iterator[tuple[Value, Value, int]]:
    """Yields the keys and values without repeated heads, the fewest first.

    The number says how the query's heads have to be `_regrouped` for them.
    """
    heads = keys.shape[1]
    for times in range(heads, 1, -1) if isinstance(heads, int) else ():
        for rounds in dict.fromkeys((1, times)) if heads % times == 0 else ():
            shared_keys = without_repeats(_regrouped(keys, rounds), 1, times)
            shared_values = shared_keys and without_repeats(_regrouped(values, rounds), 1, times)
            if shared_keys and shared_values:
                yield shared_keys, shared_values, rounds


def _regrouped(x: Value, rounds: Dim) -> Value:
    """Reorders heads that were tiled `rounds` times, as 0 1 0 1, so that they come as 0 0 1 1."""
    batch, heads, *matrix = x.shape
    if rounds in (1, heads):
        return x
    return ir.move_axis(x.reshape((batch, rounds, heads // rounds, *matrix)), 1, 2).reshape(x.shape)
