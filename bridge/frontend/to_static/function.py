"""Runs a function of dygraph tensors in one call of the engine, and its gradients in another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import paddle

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.frontend.interop import engine_op
from paddle_bridge.frontend.interop.engine_op import Gradients, Tensor
from paddle_bridge.ir import DType, Graph
from paddle_bridge.partition.partitioner import require_kernels
from paddle_bridge.passes.split_joint import Split, split_joint
from paddle_bridge.runtime.compiler import Compiler
from paddle_bridge.runtime.segment import FAULTY, Segment
from paddle_bridge.runtime.source import InputSpec, Source

from . import backward_errors
from .joint import Differentiated, Joint


class _Splits:
    """Holds the joint graph's forward and backward partitions, one pair for each variant.

    The last output of a forward graph is its position in `splits`, which selects the backward one.
    """

    def __init__(self, joint: Joint, compiler: Compiler) -> None:
        self._joint, self._compiler = joint, compiler
        self.splits: list[Split] = []
        self._backward: dict[int, Segment] = {}

    def forward(self, specs: Sequence[InputSpec]) -> Graph:
        joint, options = self._joint, self._compiler.backend.options
        graph = joint.graph(specs)
        require_kernels(graph, options.device_library)
        if not joint.with_cotangent:
            return graph
        cotangents = len(joint.with_cotangent)
        split = split_joint(graph, joint.results, cotangents, joint.parameters, options)
        position = ir.full((), len(self.splits), DType.int64)
        self.splits.append(split)
        return replace(split.forward, outputs=(*split.forward.outputs, position))

    def backward(self, position: int) -> Segment:
        """Returns a split's backward segment.

        All but the first compile when they are called, where a fault falls back to NumPy.
        """
        if position not in self._backward:
            graph = self.splits[position].backward
            source = Source.of(graph, reads_private=True)
            self._backward[position] = self._compiler.segment(
                source, None if self._backward else graph
            )
        return self._backward[position]


class Function:
    """A function is a compiled joint graph, whose calls go on Paddle's autograd tape."""

    def __init__(self, source: Differentiated, compiler: Compiler) -> None:
        """Compiles the function. Raises Declined unless the engine can run all of it."""
        self._joint = joint = Joint(source, compiler.settings)
        self._splits = splits = _Splits(joint, compiler)
        graph = splits.forward(joint.specs)
        is_inference = not (joint.with_cotangent or graph.updates)
        operands = enumerate([*joint.read, *joint.state])
        weights = [at for at, i in operands if i in source.parameters and is_inference]
        self._forward = compiler.segment(
            Source(splits.forward, joint.specs, weights=weights), graph
        )
        self._is_faulty = False  # a backward pass could not be compiled
        backward = [(joint.backward_ops, splits.backward(0))] if joint.with_cotangent else []
        compiler.report([(joint.forward_ops, self._forward), *backward])

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs forward. Raises ValueError, having changed nothing, if the inputs are at fault."""
        if self._is_faulty:
            raise Declined(FAULTY)
        joint = self._joint
        read = [inputs[i] for i in joint.read]
        outputs = engine_op.run(self._forward, read, [inputs[i] for i in joint.state])
        if not joint.with_cotangent:
            return outputs
        position = outputs.pop().item()
        results, saved = outputs[: joint.results], outputs[joint.results :]
        saved_inputs = [read[i] for i in self._splits.splits[position].saved_inputs]
        ends = [results[i] for i in joint.with_cotangent]
        types = [(result.shape, result.dtype) for result in ends]
        backward = functools.partial(self._backward, position, types, saved_inputs + saved)
        taped = engine_op.on_tape([inputs[i] for i in joint.differentiated], ends, backward)
        for i, result in zip(joint.with_cotangent, taped, strict=True):
            results[i] = result
        return results

    def _backward(
        self, position: int, types: list[tuple[Any, Any]], saved: list[Tensor], given: Gradients
    ) -> Gradients:
        try:
            # As in Paddle's programs, a result that the loss does not use has a cotangent of zeros.
            pairs = zip(given, types, strict=True)
            cotangents = [paddle.zeros(*type_) if dy is None else dy for dy, type_ in pairs]
            segment = self._splits.backward(position)
            gradients = engine_op.run(segment, cotangents + saved)
        except BaseException as error:
            backward_errors.keep(error)
            raise
        self._is_faulty |= segment.faulty
        return gradients
