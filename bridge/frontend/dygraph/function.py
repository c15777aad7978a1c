"""A function of dygraph tensors that takes one call of the engine, and its gradients another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import paddle

from ... import ir
from ...backends.halves import Halves, split, without_seeds
from ...ir import DType, Graph
from ...runtime.segment import FAULTY, CallDeclined, InputSpec, Segment, Source
from .. import engine_op
from ..compiler import Compiler, source_of
from ..engine_op import Gradients, Tensor
from ..offload import require_kernels
from . import tape
from .joint import Differentiated, Joint

# Computes a call's results again with Paddle's ops.
Repeat: TypeAlias = Callable[[], Sequence[Tensor]]

Backward: TypeAlias = Callable[[Gradients], Gradients]


class _Variants:
    """Sizes that break a plan's assumptions get a forward graph, and a backward one, of their own.

    A forward graph ends by giving an empty tensor whose shape is its number.
    """

    def __init__(self, joint: Joint, compiler: Compiler) -> None:
        self._joint, self._compiler = joint, compiler
        self.halves: list[Halves] = []
        self._backward: dict[tuple[int, tuple[int, ...]], tuple[Segment, list[int]]] = {}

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

    def backward(self, variant: int, absent: tuple[int, ...]) -> tuple[Segment, list[int]]:
        """Returns the backward segment, and which of the gradients it gives.

        All but the first are compiled by their first call, where a fault can be survived.
        """
        if (variant, absent) not in self._backward:
            whole, seeds = self.halves[variant].backward, len(self._joint.seeded)
            graph, remaining = without_seeds(whole, seeds, absent)
            source = source_of(graph, reads_private=True)
            segment = self._compiler.segment(source, None if self._backward else graph)
            self._backward[variant, absent] = segment, remaining
        return self._backward[variant, absent]


class Function:
    def __init__(self, source: Differentiated, entry_point: str) -> None:
        """Raises Declined or Refusal unless the engine can run all of it."""
        compiler = Compiler(entry_point)
        self.joint = joint = Joint(source, compiler.settings)
        self.variants = _Variants(joint, compiler)
        graph = self.variants.forward(joint.specs)
        self.forward = compiler.segment(Source(self.variants.forward, joint.specs), graph)
        self.faulty = False  # a backward pass could not be compiled
        self.overwritten = [(joint.read + joint.state)[position] for position in graph.updates]
        backward = [(joint.backward_ops, self.variants.backward(0, ())[0])] if joint.seeded else []
        compiler.report((joint.forward_ops, self.forward), *backward)

    def __call__(self, inputs: Sequence[Tensor], repeat: Repeat | None = None) -> list[Tensor]:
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
        sources = [inputs[i] for i in joint.differentiated]
        call = _Call(self, variant, sources, borrowed, saved, repeat)
        seeded = [results[i] for i in joint.seeded]
        backward = _with_zero_seeds(call.backward, seeded) if joint.is_program else call.backward
        taped = engine_op.on_tape(sources, seeded, backward)
        for i, result in zip(joint.seeded, taped, strict=True):
            results[i] = result
        return results


class _Call:
    """What one call leaves for its backward pass. The tape keeps it alive, and frees it."""

    def __init__(
        self,
        function: Function,
        variant: int,
        sources: list[Tensor],
        borrowed: list[Tensor],
        saved: list[Tensor],
        repeat: Repeat | None,
    ) -> None:
        self._function, self._variant, self._sources = function, variant, sources
        self._borrowed, self._saved, self._repeat = borrowed, saved, repeat
        self._versions = versions(borrowed)

    def backward(self, seeds: Gradients) -> Gradients:
        this = tape.current_pass.get() or tape.Pass()
        try:
            self._check()
            if this.create_graph and self._repeat:
                this.deferred.append(functools.partial(self._seeded, self._repeat, seeds))
                return list(map(_differentiable_zeros, self._sources))
            return self._run(seeds)
        except BaseException as error:
            this.error = error
            raise

    def _check(self) -> None:
        if not self._function.joint.is_program and versions(self._borrowed) != self._versions:
            raise RuntimeError(
                "a weight that backward needs has been modified by an inplace operation since "
                "the forward pass"
            )

    def _run(self, seeds: Gradients) -> Gradients:
        absent = tuple(i for i, seed in enumerate(seeds) if seed is None)
        segment, remaining = self._function.variants.backward(self._variant, absent)
        present = [seed for seed in seeds if seed is not None]
        outputs = engine_op.run(segment, present + self._borrowed + self._saved)
        self._function.faulty |= segment.faulty
        found = dict(zip(remaining, outputs, strict=True))
        return [found.get(i) for i in range(len(self._sources))]

    def _seeded(self, repeat: Repeat, seeds: Gradients) -> tape.Seeded:
        results, pairs = repeat(), zip(self._function.joint.seeded, seeds, strict=True)
        return [(results[i], seed) for i, seed in pairs if seed is not None]


def _with_zero_seeds(backward: Backward, results: Sequence[Tensor]) -> Backward:
    """Gives the results that the loss does not use a gradient of zeros."""
    types = [(result.shape, result.dtype) for result in results]

    def complete(seeds: Gradients) -> Gradients:
        pairs = zip(seeds, types, strict=True)
        return backward([paddle.zeros(*type_) if seed is None else seed for seed, type_ in pairs])

    return complete


def _differentiable_zeros(like: Tensor) -> Tensor:
    """Some of Paddle's second-order ops fail on a gradient that is a constant."""
    zeros = paddle.zeros(like.shape, like.dtype)
    zeros.stop_gradient = False
    return zeros


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Each counts the in-place ops on its tensor."""
    return [tensor.inplace_version for tensor in tensors]
