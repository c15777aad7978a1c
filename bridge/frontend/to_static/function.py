"""A function of dygraph tensors that takes one call of the engine, and its gradients another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import paddle

from ... import ir
from ...backends.halves import Halves, split
from ...ir import DType, Graph
from ...runtime.segment import FAULTY, CallDeclined, InputSpec, Segment, Source
from .. import engine_op
from ..compiler import Compiler, source_of
from ..engine_op import Gradients, Tensor
from ..offload import require_kernels
from . import tape
from .joint import Differentiated, Joint


class _Variants:
    """Sizes that break a plan's assumptions get a forward graph, and a backward one, of their own.

    A forward graph ends by giving an empty tensor whose shape is its number.
    """

    def __init__(self, joint: Joint, compiler: Compiler) -> None:
        self._joint, self._compiler = joint, compiler
        self.halves: list[Halves] = []
        self._backward: dict[int, Segment] = {}

    def forward(self, specs: Sequence[InputSpec]) -> Graph:
        joint, backend, skip = self._joint, self._compiler.backend, self._compiler.settings.deny
        graph = joint.graph(specs)
        require_kernels(graph, joint.cluster, backend.library)
        if not joint.seeded:
            return graph
        halves = split(graph, joint.results, len(joint.seeded), joint.lasting, backend, skip)
        label = ir.full((0, len(self.halves)), 0, DType.uint8)
        self.halves.append(halves)
        return replace(halves.forward, outputs=(*halves.forward.outputs, label))

    def backward(self, variant: int) -> Segment:
        """All but the first are compiled by their first call, where a fault can be survived."""
        if variant not in self._backward:
            graph = self.halves[variant].backward
            source = source_of(graph, reads_private=True)
            self._backward[variant] = self._compiler.segment(
                source, None if self._backward else graph
            )
        return self._backward[variant]


class Function:
    def __init__(self, source: Differentiated, entry_point: str) -> None:
        """Raises Declined or Refusal unless the engine can run all of it."""
        compiler = Compiler(entry_point)
        self.joint = joint = Joint(source, compiler.settings)
        self.variants = _Variants(joint, compiler)
        graph = self.variants.forward(joint.specs)
        self.forward = compiler.segment(Source(self.variants.forward, joint.specs), graph)
        self.faulty = False  # a backward pass could not be compiled
        backward = [(joint.backward_ops, self.variants.backward(0))] if joint.seeded else []
        compiler.report((joint.forward_ops, self.forward), *backward)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Raises ValueError, having changed nothing, if the inputs are at fault."""
        if self.faulty:
            raise CallDeclined(FAULTY)
        joint = self.joint
        read = [inputs[i] for i in joint.read]
        outputs = engine_op.run(self.forward, read, [inputs[i] for i in joint.state])
        if not joint.seeded:
            return outputs
        variant = outputs[-1].shape[1]
        results, saved = outputs[: joint.results], outputs[joint.results : -1]
        borrowed = [read[i] for i in self.variants.halves[variant].borrowed]
        seeded = [results[i] for i in joint.seeded]
        types = [(result.shape, result.dtype) for result in seeded]
        backward = functools.partial(self._backward, variant, types, borrowed + saved)
        taped = engine_op.on_tape([inputs[i] for i in joint.differentiated], seeded, backward)
        for i, result in zip(joint.seeded, taped, strict=True):
            results[i] = result
        return results

    def _backward(
        self, variant: int, types: list[tuple[Any, Any]], saved: list[Tensor], seeds: Gradients
    ) -> Gradients:
        """As in Paddle's programs, a result that the loss does not use has a gradient of zeros."""
        try:
            pairs = zip(seeds, types, strict=True)
            seeds = [paddle.zeros(*type_) if seed is None else seed for seed, type_ in pairs]
            segment = self.variants.backward(variant)
            gradients = engine_op.run(segment, seeds + saved)
        except BaseException as error:
            tape.keep(error)
            raise
        self.faulty |= segment.faulty
        return gradients
