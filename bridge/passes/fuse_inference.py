"""Grows each convolution or product with constant weights into a layer that runs as one kernel.

Batch norm and other affine steps are folded into the weights. A residual, an activation and the
scalar steps after that become the kernel's epilogue.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from paddle_bridge import ir
from paddle_bridge.ir import DType, Graph, Shape, Value, WindowGeometry, dims, fused, sources, views
from paddle_bridge.ir.fused.epilogue import ACTIVATIONS
from paddle_bridge.ir.fused.inference import conv_layer, linear_layer
from paddle_bridge.ir.graph import Attrs, Op
from paddle_bridge.ir.weights import Folded, is_constant, largest

from .epilogues import vector_along
from .factors import LARGEST_FOLDED, is_moderate, number_in
from .pattern import Builder, P, Pattern, Rules
from .simplify import simplify

LAYERS = Rules()
# The rules look for these, even where a backend would run their decompositions.
MATCHED_OPS = (fused.conv, fused.softmax)


@dataclass(frozen=True)
class _Layer:
    op: Op
    x: Value
    weight: Value
    bias: Value | None
    residual: Value | None
    attrs: Attrs
    computed: Shape  # the kernel's result
    shape: Shape  # what a reshape makes of that

    @staticmethod
    def behind(value: Value) -> _Layer:
        node = value.node.operands[0].node if value.node.op is views.RESHAPE else value.node
        x, weight, bias, residual = node.inputs
        assert x and weight
        return _Layer(node.op, x, weight, bias, residual, node.attrs, node.out.shape, value.shape)

    @property
    def is_unfinished(self) -> bool:
        attrs = self.attrs
        return (attrs["activation"], attrs["gain"], attrs["shift"]) == ("", 1, None)

    def channel_constants(self, spread: Value) -> Value | None:
        """Returns `spread` as a constant for each channel, if the weights can absorb it."""
        if self.residual or not self.is_unfinished or self.shape[-1:] != self.computed[-1:]:
            return None
        if (number := _moderate(spread)) is not None:
            return ir.full([self.computed[1]], number, spread.dtype)
        vector = vector_along(spread, 1 if self.op is conv_layer else -1)
        is_safe = vector and is_constant(vector) and largest(vector) <= LARGEST_FOLDED
        return vector if is_safe else None

    def value(self, **attrs: object) -> Value:
        node = self.op.node(
            self.x, self.weight, self.bias, self.residual, **{**self.attrs, **attrs}
        )
        return node.out.reshape(self.shape)


def _moderate(value: Value) -> float | None:
    """Returns the number that fills `value`, if it is safe to fold."""
    number = number_in(value)
    return number if number is not None and is_moderate(number) else None


def _stored(weight: Value) -> Value:
    """Materialises a view of a weight, as a kernel can pack only what is in memory before a run."""
    return weight if weight.node.op is sources.CONSTANT else Folded(weight).as_value()


def _after_a_layer(
    step: Callable[[Pattern], Pattern], uses: int = 1
) -> Callable[[Builder], Builder]:
    """Registers a rule for `step` applied to any layer's result, which it reads `uses` times."""
    operands = P.x, P.weight, P.bias, P.residual
    linear = P.linear_layer(*operands)

    def register(build: Builder) -> Builder:
        for layer in (P.conv_layer(*operands), linear, P.reshape(linear.single_use())):
            LAYERS.rule(step(layer.named("layer").used_at_most(uses)))(build)
        return build

    return register


@LAYERS.rule(P.conv(P.x, P.weight, None).named("plain"))
def start_conv_layer(x: Value, weight: Value, plain: Value) -> Value | None:
    return (
        conv_layer(x, _stored(weight), None, None, **plain.node.attrs)
        if is_constant(weight)
        else None
    )


@LAYERS.rule(P.conv_input_grad(P.x, P.weight).named("plain"))
def start_upsampling_layer(x: Value, weight: Value, plain: Value) -> Value | None:
    """Turns a transposed convolution whose windows tile the result into a pointwise layer.

    A view then rearranges that layer's channels into pixels.
    """
    geometry, (inputs, outputs, *window) = plain.node.attrs["geometry"], weight.shape
    ones, zeros = (1,) * len(window), (0,) * len(window)
    tiled = tuple(n * k for n, k in zip(x.shape[2:], window, strict=True))
    tiles = geometry == (tuple(window), ones, zeros, zeros) and plain.shape[2:] == tiled
    if not (tiles and is_constant(weight) and plain.node.attrs["groups"] == 1):
        return None
    filters = weight.transpose([*range(2, weight.rank), 1, 0]).reshape((-1, inputs, *ones))
    pointwise = WindowGeometry(ones, ones, zeros, zeros)
    entries = conv_layer(x, _stored(filters), None, None, geometry=pointwise, groups=1)
    image, channel, *pixel = dims.indices(plain.shape)
    entry = dims.flatten_index((i % k for i, k in zip(pixel, window, strict=True)), window)
    source = (i // k for i, k in zip(pixel, window, strict=True))
    return ir.reindex(entries, plain.shape, (image, entry * outputs + channel, *source))


@LAYERS.rule(P.matmul(P.x, P.weight))
def start_linear_layer(x: Value, weight: Value) -> Value | None:
    fits = x.rank == 2 and is_constant(weight)
    return linear_layer(x, _stored(weight), None, None) if fits else None


@_after_a_layer(lambda layer: P.multiply(layer, P.spread))
def fold_factor(layer: Value, spread: Value) -> Value | None:
    old = _Layer.behind(layer)
    factor = _moderate(spread)
    keeps_zeros = factor is None or factor > 0  # a sum of zeros is +0, whatever its weights
    if keeps_zeros and (factors := old.channel_constants(spread)):
        axis = 0 if old.op is conv_layer else 1
        weight = old.weight * ir.along(factors, axis, old.weight.rank)
        return replace(old, weight=weight, bias=old.bias and old.bias * factors).value()
    if factor is None:
        return None
    gain, shift = old.attrs["gain"] * factor, old.attrs["shift"] and old.attrs["shift"] * factor
    return old.value(gain=gain, shift=shift) if is_moderate(gain, shift) else None


@_after_a_layer(lambda layer: P.add(layer, P.spread))
def fold_term(layer: Value, spread: Value) -> Value | None:
    old = _Layer.behind(layer)
    if terms := old.channel_constants(spread):
        return replace(old, bias=old.bias + terms if old.bias else terms).value()
    term = _moderate(spread)
    return None if term is None else old.value(shift=(old.attrs["shift"] or 0.0) + term)


@_after_a_layer(lambda layer: P.subtract(layer, P.spread))
def fold_subtrahend(layer: Value, spread: Value) -> Value | None:
    old = _Layer.behind(layer)
    terms = old.channel_constants(spread)
    return terms and replace(old, bias=old.bias - terms if old.bias else -terms).value()


@_after_a_layer(lambda layer: P.add(layer, P.other))
def fold_residual(layer: Value, other: Value) -> Value | None:
    old = _Layer.behind(layer)
    # A view would have to be copied first, where a loop adds it as it is.
    is_view = isinstance(other.node.op, views.View) and other.node.op is not views.RESHAPE
    if old.residual or not old.is_unfinished or is_view:
        return None
    return replace(old, residual=other.reshape(old.computed)).value()


def _fold_activation(name: str) -> None:
    """Registers the rule that fuses an activation, tracing its definition to get the pattern."""
    with ir.building():
        x = ir.placeholder("x", DType.float32, [2])
        graph = simplify(Graph((x,), (ACTIVATIONS[name](x),)))

    def pattern(value: Value, layer: Pattern) -> Pattern:
        if value is x:
            return layer
        parts = (
            pattern(v, layer) if (n := number_in(v)) is None else n for v in value.node.operands
        )
        whole = Pattern(value.node.op.name)(*parts)
        return whole if value in graph.outputs else whole.used_at_most(graph.uses[value])

    @_after_a_layer(lambda layer: pattern(graph.outputs[0], layer), uses=graph.uses[x])
    def fold(layer: Value) -> Value | None:
        old = _Layer.behind(layer)
        return old.value(activation=name) if old.is_unfinished else None


for _name in filter(None, ACTIVATIONS):
    _fold_activation(_name)
