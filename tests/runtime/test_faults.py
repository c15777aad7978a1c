"""The user's mistakes, and the bridge's own."""

import dataclasses
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_bridge
from paddle_bridge.backends.backend import Backend
from paddle_bridge.backends.cpu.onednn import ONEDNN
from paddle_bridge.frontend.programs.pir.block import PirBlock
from paddle_bridge.ir import fused
from paddle_bridge.ops.registry import TRANSLATORS
from support.graphs import assert_close
from support.models import batch, classifier, small_convnet
from support.programs import Activity, Program, bridged, with_broken_compiler

GOOD = batch(8, 3, 8, 8)


@pytest.fixture(scope="module")
def training():
    return classifier(small_convnet, GOOD)


def losses(session, steps=3):
    return np.array([session.run()[0] for _ in range(steps)])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (
            {"y": np.array([0, 1, 2, 3, 4, 5, 6, 10])},
            "cross_entropy_with_softmax.*less than 10.*10",
        ),
        ({"y": np.array([0, 1, 2, -5, 4, 5, 6, 7])}, "cross_entropy_with_softmax.*but got -5"),
        ({"y": GOOD["y"][:7]}, r"cross_entropy_with_softmax: the label has shape \[7, 1\]"),
        ({"x": GOOD["x"][:, :2]}, r"conv2d: the input has shape \[8, 2, 8, 8\]"),
    ],
)
def test_bad_input_is_an_exception_that_changes_nothing(training, feed, message):
    expected = losses(training.start())
    with bridged():
        session = training.start()
        first, before = session.run()[0], session.state()
        with pytest.raises(ValueError, match=message):
            session.run(**feed)
        np.testing.assert_equal(session.state(), before)
        assert_close(np.array([first, *losses(session, 2)]), expected)


def test_a_wrong_open_size_names_the_op():
    program = Program(lambda: paddle.static.data("x", [-1, -1]) @ paddle.ones([4, 2]), {})
    with bridged():
        session = program.start()
        with pytest.raises(ValueError, match=r"matmul: cannot multiply \[3, 5\] by \[4, 2\]"):
            session.run(x=np.ones((3, 5), "float32"))
        session.run(x=np.ones((3, 4), "float32"))


def test_forgetting_the_startup_program_is_an_exception(training):
    with bridged():
        session = training.start()
        session.run()
        session.scope = paddle.static.Scope()
        with pytest.raises((ValueError, RuntimeError)):
            session.run()


BROKEN = {"side_effect": ZeroDivisionError("planted")}


@pytest.mark.parametrize(
    "planted",
    [
        mock.patch.object(TRANSLATORS["relu"], "function", **BROKEN),
        mock.patch.object(Backend, "compile", **BROKEN),
        mock.patch.object(PirBlock, "_remove_replaced", **BROKEN),
    ],
    ids=["translator", "compiler", "rewrite"],
)
def test_a_fault_in_the_bridge_is_one_warning_and_paddles_result(training, planted):
    expected = losses(training.start())
    with planted, paddle_bridge.enable():
        with pytest.warns(paddle_bridge.BridgeWarning, match="planted") as caught:
            activity, actual = Activity(), losses(training.start())
        with paddle_bridge.enable(strict=True), pytest.raises(paddle_bridge.BridgeError):
            training.start().run()
    assert_close(actual, expected)
    assert [w.category for w in caught].count(paddle_bridge.BridgeWarning) == 1
    assert activity.fallbacks


def test_a_kernel_that_cannot_be_made_is_decomposed(training):
    working = ONEDNN._support[fused.conv]

    def impossible(node):
        request = working(node)
        return dataclasses.replace(request, dims={**request.dims, "strides": (9, 9)})

    expected = losses(training.start())
    with (
        mock.patch.dict(ONEDNN._support, {fused.conv: impossible}),
        bridged(strict=False, deny="strips") as activity,
        pytest.warns(paddle_bridge.BridgeWarning, match="onednn.conv is unavailable"),
    ):
        actual = losses(session := training.start())
        assert "onednn.conv" not in activity.kernels and activity.engine_runs == 3
    assert_close(actual, expected)
    del session


def test_after_a_fault_at_a_later_size_paddles_ops_take_the_calls_that_have_no_plan(training):
    single = batch(1, 3, 9, 8)  # which breaks the assumption of eight rows
    feeds = [{}, single, {}, single]
    stock = training.start()
    expected = [result for feed in feeds for result in stock.run(**feed)]
    with bridged(strict=False) as activity:
        session = training.start()
        actual = session.run()
        with with_broken_compiler():
            actual += [result for feed in feeds[1:] for result in session.run(**feed)]
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-4)
    assert activity.engine_runs == 2
