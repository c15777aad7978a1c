"""A decoding step runs in chunks, each in the background while Python records the next."""

import multiprocessing

import numpy as np
import paddle
import pytest

from paddle_bridge.runtime.limits import allowed_cores
from support import dygraph
from support.decoders import Decoder, decode, prompt
from support.programs import bridged

pytestmark = pytest.mark.skipif(allowed_cores() < 2, reason="needs a core for the background")


@pytest.fixture(scope="module")
def model():
    paddle.seed(0)
    return Decoder(width=256, hidden=1536, layers=20)


def chunks(activity):
    return activity.counted("flushes", "cause")["a chunk runs in the background"]


def test_chunks_give_paddles_results_and_the_same_bits_each_time(model):
    activity = dygraph.assert_same_as_paddle(lambda: decode(model, prompt(1, 12), 9), threads=2)
    assert chunks(activity) >= 12 and "layer" in activity.kernels
    with bridged(threads=2):
        *_, first, second = (decode(model, prompt(1, 12), 4)[0] for _ in range(4))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 2, "deny": "background"}])
def test_there_are_no_chunks_without_a_thread_for_them(model, options):
    with bridged(**options) as activity:
        decode(model, prompt(1, 12), 5)
    assert not chunks(activity)


def test_after_a_bad_index_in_a_chunk_nothing_is_written(model):
    @paddle.no_grad()
    def step(shift):
        logits, _ = model(ids + shift)
        total.add_(logits)
        return total.numpy()

    ids, total = paddle.zeros([8, 1], "int64"), paddle.zeros([8, 50])
    with dygraph.ignoring_costs(), bridged(threads=2) as activity:
        before = [step(shift) for shift in range(6)][-1]
        with pytest.raises(ValueError, match="embedding"):
            step(50)
        np.testing.assert_array_equal(total.numpy(), before)
        assert np.isfinite(after := step(1)).all() and (after != before).any()
    assert chunks(activity)


def test_a_forked_child_has_a_worker_of_its_own(model):
    def child():
        np.testing.assert_array_equal(decode(model, prompt(1, 12), 4)[0][-1], expected)

    with bridged(threads=2) as activity:
        *_, expected = (decode(model, prompt(1, 12), 4)[0][-1] for _ in range(4))
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
    assert process.exitcode == 0 and chunks(activity)
