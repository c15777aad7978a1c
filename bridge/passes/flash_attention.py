"""Gives attention and its gradient to the fused kernels of tensor cores, in a half type.

That is the type in which the model stores the operands, or else bfloat16 if the precision allows.
The kernels keep the scores in float32, and so leave out a half-typed model's roundings of them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import DType, Graph, Node, Origin, Value, dims, fused, views
from paddle_bridge.ir.elementwise import CAST, SELECT, add, divide, multiply, subtract
from paddle_bridge.ir.fused.absorbed import absorbed_grad
from paddle_bridge.ir.fused.attention import (
    attention,
    attention_grad,
    for_each_head,
    training_attention,
)
from paddle_bridge.ir.fused.tensor_cores import FlashOutputs, flash_attention, flash_attention_grad
from paddle_bridge.ir.graph import Op
from paddle_bridge.ir.memo import Recursion, Steps, each
from paddle_bridge.ir.origins import originating_from

from .factors import number_in
from .flash_masks import Masking, adding, fills_as_if_adding, hiding, only_hides
from .precision import as_half
from .repeats import without_repeats
from .rewrite import Replacement
from .scores import Chain, Path, changes_nothing
from .substitute import readers_in, substitute
from .training_attention import fuse_training_attention

_ATTENTION = attention, training_attention, attention_grad
_PRODUCT_BEFORE: dict[Op, Op] = {fused.softmax: fused.matmul, fused.softmax_grad: fused.matmul_grad}


def use_flash_attention(
    graph: Graph,
    has_kernel: Callable[[Node], bool],
    narrows: bool,
    sum_types: Mapping[Origin, DType] | None = None,
) -> Graph:
    """Converts the attention that has a kernel. With `narrows`, float32 counts as bfloat16.

    `sum_types` has each softmax whose masked scores were rounded, until that was left out.
    """
    if not any(node.op in _ATTENTION for node in graph.nodes):
        return graph
    conversion = _Conversion(graph, has_kernel, narrows, sum_types or {})
    with ir.building() as built:
        for node in graph.nodes:
            if node.op in _ATTENTION:
                with originating_from(node.origins):
                    conversion.add(node)
    return substitute(graph, conversion.replacements, built.guards)


def fuse_half_attention(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Fuses a half-typed model's trained attention, whose roundings hide it from other passes.

    A softmax keeps them unless it ends in a kernel, so each trial leaves out those that did not.
    """
    roundings = dict(_roundings(graph))
    while roundings:
        casts = {cast for each in roundings.values() for cast in each.casts}
        sum_types = {origin: each.of_sum for origin, each in roundings.items() if each.of_sum}
        trial = fuse_training_attention(_without(casts, graph), has_kernel)
        trial = use_flash_attention(trial, has_kernel, narrows=False, sum_types=sum_types)
        left = {
            o for n in trial.nodes if n.op in (*_ATTENTION, *_PRODUCT_BEFORE) for o in n.origins
        }
        if left.isdisjoint(roundings):
            return trial
        roundings = {origin: each for origin, each in roundings.items() if origin not in left}
    return graph


class _Form(NamedTuple):
    """Holds attention's operands as the kernels take them."""

    query: Value
    keys: Value
    values: Value
    masking: Masking | None
    scale: float

    @property
    def operands(self) -> tuple[Value, Value, Value, Value | None]:
        """Returns the kernels' operands, with zeros for each query that has no say."""
        if not self.masking:
            return self.query, self.keys, self.values, None
        bias, is_blind, is_absorbed = self.masking
        is_ignored = is_blind or is_absorbed
        assert is_ignored
        bias = bias.broadcast_to((*bias.shape[:2], self.query.shape[2], self.keys.shape[2]))
        return ir.where(is_ignored, 0, self.query), self.keys, self.values, bias


class _Conversion:
    def __init__(
        self,
        graph: Graph,
        has_kernel: Callable[[Node], bool],
        narrows: bool,
        sum_types: Mapping[Origin, DType],
    ) -> None:
        self._uses, self._has_kernel, self._narrows = graph.uses, has_kernel, narrows
        self._sum_types = sum_types
        self._forwards: dict[object, tuple[_Form, FlashOutputs] | None] = {}
        self.replacements: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        results = self._gradients(node) if node.op is attention_grad else self._result(node)
        for name, value in results.items():
            old = node.outputs[name]
            self.replacements[old] = value.astype(old.dtype).reshape(old.shape)

    def _result(self, node: Node) -> Replacement:
        stores_weights = "weights" in node.outputs and self._uses[node.outputs["weights"]]
        if not stores_weights and (forward := self._forward(node)):
            return {"out": forward[1].out}
        if node.op is attention and any(x.dtype.is_half for x in node.operands[1:3]):
            # The products that it becomes each need operands of one type.
            return node.with_inputs([*map(ir.widened, node.operands[:3]), *node.inputs[3:]]).outputs
        return {}

    def _gradients(self, node: Node) -> Replacement:
        """Takes the statistics from the kernel's own forward pass, whose bias was shifted alike."""
        dout, weights = node.inputs[7:9]
        forward = None if weights or self._uses[node.outputs["dscores"]] else self._forward(node)
        if not (dout and forward):
            return {}
        form, saved = forward
        dout = (as_half(dout) or dout).astype(form.query.dtype).reshape(saved.out.shape)
        query, keys, values, bias = saved.out.node.inputs
        assert query and keys and values
        keys, values = (for_each_head(x, query) for x in (keys, values))
        grads = flash_attention_grad(query, keys, values, bias, *saved, dout, scale=form.scale)
        if not self._has_kernel(grads.dkeys.node):
            return {}
        if form.masking and (is_blind := form.masking.is_blind):
            grads = grads._replace(dquery=ir.where(is_blind, 0, grads.dquery))
        if form.masking and bias and (is_absorbed := form.masking.is_absorbed):
            operands = form.query, is_absorbed, values, bias, *saved, dout
            dkeys = ir.widened(grads.dkeys) + absorbed_grad(*operands, scale=form.scale)
            grads = grads._replace(dkeys=dkeys.astype(query.dtype))
        return grads._asdict()

    def _forward(self, node: Node) -> tuple[_Form, FlashOutputs] | None:
        """Returns the kernel's forward pass, which a gradient shares with the attention itself."""
        key = node.inputs[:7], tuple(node.attrs.items())
        if key not in self._forwards:
            form = _form_of(node, self._narrows, self._sum_type(node))
            outputs = form and flash_attention(*form.operands, scale=form.scale)
            has_kernel = outputs and self._has_kernel(outputs.out.node)
            self._forwards[key] = (form, outputs) if form and outputs and has_kernel else None
        return self._forwards[key]

    def _sum_type(self, node: Node) -> DType:
        """Returns the type in which the model stores the masked scores."""
        if node.op is attention:
            return DType(dict(node.attrs["roundings"]).get("masked", DType.float32))
        return next(filter(None, map(self._sum_types.get, node.origins)), DType.float32)


def _form_of(node: Node, narrows: bool, summed_in: DType) -> _Form | None:
    """Returns the operands of any of attention's ops, if the kernels can express it."""
    assert isinstance(node.op, type(attention))
    given, gain = dict(zip(node.op.input_names, node.inputs, strict=True)), node.attrs["gain"]
    query, keys, values = node.operands[:3]
    keys = views.swap_last_axes(keys) if node.op is attention else keys
    stored = [as_half(x) or x for x in (query, keys, values)]
    is_half = {x.dtype for x in stored} in ({DType.bfloat16}, {DType.float16})
    if not (is_half or narrows) or query.dtype is DType.float64:
        return None
    mask, visible = given["mask"], given["visible"]
    if given.get("kept") or gain <= 0 or node.attrs.get("upscale", 1) != 1:
        return None
    if visible and (not mask or given.get("bias")):
        return None
    if visible and mask and not only_hides(mask, gain):
        # A fill has no gradient, so only inference can take it for a term.
        if node.op is not attention or not fills_as_if_adding(mask, visible):
            return None
        visible = None

    def with_one_batch_axis(x: Value) -> Value:
        if any(size != 1 for size in x.shape[:-3]):
            x = x.broadcast_to((*query.shape[:-3], *x.shape[-3:]))
        return x.reshape((dims.product(x.shape[:-3]), *x.shape[-3:]))

    dtype = stored[0].dtype if is_half else DType.bfloat16
    own, keys, values = (with_one_batch_axis(x.astype(dtype)) for x in stored)
    keys, values = _fewest_heads(keys, values)
    terms = [ir.widened(_compact(x)) for x in (given.get("bias"), mask) if x]
    scale, masking = node.attrs["scale"], None
    if visible:
        masking = hiding(with_one_batch_axis(_compact(visible)).astype(DType.bool), dtype)
    elif terms:
        total = with_one_batch_axis(sum(terms[1:], terms[0]))
        masking = adding(total, own, keys, scale=scale, gain=gain, summed_in=summed_in)
    return _Form(own, keys, values, masking, scale * gain)


def _compact(x: Value) -> Value:
    return x.node.operands[0] if x.node.op is views.BROADCAST else x


def _fewest_heads(keys: Value, values: Value) -> tuple[Value, Value]:
    heads = keys.shape[1]
    for times in range(heads, 1, -1) if isinstance(heads, int) else ():
        shared_keys = without_repeats(keys, 1, times) if heads % times == 0 else None
        if shared_keys and (shared_values := without_repeats(values, 1, times)):
            return shared_keys, shared_values
    return keys, values


class _Roundings(NamedTuple):
    casts: list[Node]
    of_sum: DType | None  # the half type of the scores, once the last mask is added


def _roundings(graph: Graph) -> Iterator[tuple[Origin, _Roundings]]:
    """Yields each softmax or its gradient, with the casts to a half type between its products."""
    if not any(value.dtype.is_half for value in graph.uses):
        return
    chain, readers = Chain(graph.uses, set(graph.guards)), readers_in(graph)
    for node in graph.nodes:
        if node.op not in _PRODUCT_BEFORE or node.out.rank < 3 or not node.origins:
            continue
        if path := chain.back_to(_PRODUCT_BEFORE[node.op], node.operands[-1]):
            steps, pending = [step.node for step in path.steps], [node]
            while pending:
                following = [n for n in readers[pending.pop().out] if _moves_weights(n)]
                pending += (n for n in following if n not in steps)
                steps += following
            if casts := [step for step in steps if step.op is CAST and step.out.dtype.is_half]:
                yield node.origins[0], _Roundings(casts, _type_of_sum(path))


def _type_of_sum(path: Path) -> DType | None:
    dtype = None
    for step in path.steps:
        if step.node.op in (add, subtract) and not changes_nothing(step):
            dtype = None
        elif step.node.out.dtype.is_half:
            dtype = dtype or step.node.out.dtype
    return dtype


def _moves_weights(node: Node) -> bool:
    """Says whether a node may lie between a softmax, or its gradient, and the next product."""
    if node.op in (add, multiply, divide):
        return number_in(node.operands[1]) is not None
    return node.op in (CAST, SELECT, views.RESHAPE)


def _without(casts: Collection[Node], graph: Graph) -> Graph:
    """Has whatever widens the result of one of these casts read its operand instead."""

    @Recursion
    def unrounded(half: Value) -> Steps[Value, Value | None]:
        node = half.node
        if node in casts:
            return ir.widened(node.operands[0])
        if not (node.op is SELECT or isinstance(node.op, views.View)):
            return None
        halves = [x for x in node.operands if x.dtype.is_half]
        wide: dict[Value, Value | None] = dict(zip(halves, (yield from each(halves)), strict=True))
        inputs = [wide.get(x) or ir.widened(x) for x in node.operands]
        return node.op.node(*inputs, **node.attrs).out if any(wide.values()) else None

    replacements: dict[Value, Value] = {}
    with ir.building() as built:
        for node in graph.nodes:
            if (
                node.op is CAST
                and node.operands[0].dtype.is_half
                and node.out.dtype is DType.float32
            ):
                with originating_from(node.origins):
                    if wide := unrounded(node.operands[0]):
                        replacements[node.out] = wide
    return substitute(graph, replacements, built.guards)
