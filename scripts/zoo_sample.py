"""Turns one GraphNet sample into a static-graph program and the arrays that it needs."""

import contextlib
import functools
import math
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle

NOISE = np.random.default_rng(0).standard_normal(1_000_003, dtype="float32")


def _described(file: Path) -> list[Any]:
    return [each for each in runpy.run_path(str(file)).values() if isinstance(each, type)]


def _array(meta: Any, rng: np.random.Generator) -> np.ndarray:
    """Returns the recorded data, or else noise with the recorded statistics."""
    if meta.data is not None:
        return np.array(meta.data, meta.dtype).reshape(meta.shape)
    low, high = getattr(meta, "min_val", 0), getattr(meta, "max_val", 1)
    if np.dtype(meta.dtype).kind != "f":
        return rng.integers(int(low), int(high) + 1, meta.shape).astype(meta.dtype)
    mean, std = getattr(meta, "mean", (low + high) / 2), getattr(meta, "std", (high - low) / 4)
    size = math.prod(meta.shape)
    start = rng.integers(max(1, NOISE.size - size))
    values = (NOISE[start : start + size] * std + mean).clip(low, high).astype(meta.dtype)
    return np.resize(values, meta.shape)


def _comparable_ops() -> Any:
    """Patches Paddle's ops to turn dropout off, and to run batch norm in place as layers do.

    The gradient of the samples' batch norm, which is not in place, reads unwritten memory.
    """
    ops = paddle._C_ops
    dropout, rnn = ops.dropout, ops.rnn
    return mock.patch.multiple(
        ops,
        dropout=lambda x, seed, p, _, *rest: dropout(x, seed, p, True, *rest),
        rnn=lambda *arguments: rnn(*arguments[:5], 0.0, *arguments[6:]),
        batch_norm=ops.batch_norm_,
    )


@contextlib.contextmanager
def _exact_ops() -> Iterator[None]:
    """Has a sample compute in float64, and multiply where `prod` would give a gradient of NaN."""
    prod = paddle._C_ops.prod

    def multiplied(x: Any, axes: list[int], keepdim: bool, reduce_all: bool) -> Any:
        if reduce_all or len(axes) != 1 or x.shape[axes[0]] < 0:
            return prod(x, axes, keepdim, reduce_all)
        product = functools.reduce(paddle.multiply, x.unbind(axes[0]))
        return product.unsqueeze(axes) if keepdim else product

    with mock.patch("paddle.float32", paddle.float64), mock.patch("paddle._C_ops.prod", multiplied):
        yield


def _is_differentiable(value: Any) -> bool:
    return value.is_floating_point() and not value.stop_gradient


def _loss_of(result: Any) -> Any:
    """Gives each element a gradient of its own. The sine of a large number would be chaotic."""
    largest = result.detach().abs().max() + 1e-6
    return (4 * result / largest).sin().sum()


class Sample:
    """A graph as a program. An exact one has the same inputs, and judges between two results."""

    def __init__(self, folder: Path, open_batch: bool, backward: bool, exact: bool = False) -> None:
        self.exact = exact
        self.inputs = _described(folder / "input_meta.py")
        self.weights = _described(folder / "weight_meta.py")
        self.program = paddle.static.Program()
        layer = runpy.run_path(str(folder / "model.py"))["GraphModule"]()
        with paddle.static.program_guard(self.program, paddle.static.Program()), _comparable_ops():
            values = {}
            for meta in self.inputs:
                shape = [-1, *meta.shape[1:]] if open_batch and meta.shape else meta.shape
                values[meta.name] = paddle.static.data(meta.name, shape, self._dtype(meta))
            for meta in self.weights:
                values[meta.name] = paddle.static.create_parameter(
                    meta.shape,
                    self._dtype(meta),
                    attr=paddle.ParamAttr(meta.name, paddle.nn.initializer.Constant()),
                )
            floats = [v for v in values.values() if v.is_floating_point()]
            for value in floats:
                value.stop_gradient = not backward
            with _exact_ops() if exact else contextlib.nullcontext():
                results = paddle.utils.flatten(layer.forward(**values))
            self.fetches = [v for v in results if isinstance(v, paddle.pir.Value)]
            if ends := [v for v in self.fetches if backward and _is_differentiable(v)]:
                loss = sum(map(_loss_of, ends))
                self.fetches += [g for g in paddle.static.gradients(loss, floats) if g is not None]

    def _dtype(self, meta: Any) -> str:
        return "float64" if self.exact and meta.dtype == "float32" else meta.dtype

    def elements(self) -> int:
        """Returns the number of elements in all its tensors, as a rough measure of the work."""
        values = (v for op in self.program.global_block().ops for v in op.results())
        dense = (v for v in values if v.initialized() and v.is_dense_tensor_type())
        return sum(abs(math.prod(value.shape)) for value in dense)

    def runner(self, jitter: float = 0, seed: int = 0) -> Any:
        """Returns a function that runs the program. `jitter` is the relative noise on floats."""
        rng, scope = np.random.default_rng(0), paddle.static.Scope()
        metas = self.inputs + self.weights
        feed = {m.name: _array(m, rng).astype(self._dtype(m), copy=False) for m in metas}
        for array in feed.values():
            if jitter and array.dtype.kind == "f":
                array *= 1 + jitter * np.resize(NOISE[seed:], array.shape)
        for meta in self.weights:
            scope.var(meta.name).get_tensor().set(feed.pop(meta.name), paddle.CPUPlace())
        executor = paddle.static.Executor(paddle.CPUPlace())

        def run() -> list[np.ndarray]:
            paddle.seed(0)
            return executor.run(self.program, feed, self.fetches, scope=scope)

        return run
