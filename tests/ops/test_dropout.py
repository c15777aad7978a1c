import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support import optest
from support.graphs import assert_close, check_graph
from support.optest import Case, normal
from support.programs import Program, bridged, recorded_calls

CASES = [
    Case("dropout of everything", lambda x: F.dropout(x, 1.0), normal(4, 5)),
    Case("dropout in a test", lambda x: F.dropout(x, 0.3, training=False), normal(4, 5)),
    Case(
        "dropout scaled down in a test",
        lambda x: F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
        normal(4, 5),
    ),
]
test_op = optest.table(CASES)


def masks(p=0.5, shape=(64, 64), seed=0):
    """A program that drops from ones twice."""

    def build(x):
        return [paddle._C_ops.dropout(x, None, p, False, "", seed, bool(seed)) for _ in range(2)]

    return Program(build, {"x": np.ones(shape, "float32")}, dynamic=True)


@pytest.mark.parametrize(("mode", "scale"), [("upscale_in_train", 1.25), ("downscale_in_infer", 1)])
def test_gradient_has_the_mask_and_the_scale_of_the_result(mode, scale):
    def build(x):
        x.stop_gradient = False
        y = F.dropout(x, 0.2, mode=mode)
        return y, *paddle.static.gradients(y, x)

    x = np.random.default_rng(0).uniform(1, 2, (30, 37)).astype("float32")
    with recorded_calls() as calls, bridged():
        y, dx = Program(build, {"x": x}).start().run()
    assert_close(np.unique(dx), np.float32([0, scale]))
    assert_close(y, x * dx)
    check_graph(*calls[0])


def test_each_op_and_run_has_its_own_mask_and_the_seed_decides_all():
    def four_masks(seed):
        session = masks().start(seed)
        return [mask.tobytes() for _ in range(2) for mask in session.run()]

    with bridged():
        first, again, other = map(four_masks, (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 8


def test_a_fixed_seed_fixes_the_mask():
    with bridged():
        first, again, other = (masks(seed=s).start(i).run()[0] for i, s in enumerate((5, 5, 6)))
    np.testing.assert_array_equal(first, again)
    assert 0.45 < np.mean(first == other) < 0.55


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_elements_are_dropped_independently(p):
    size = 1 << 18
    with bridged():
        drawn = masks(p, (size,)).start().run()
    a, b = ((1 - p - mask.astype("float64")) / np.sqrt(p * (1 - p)) for mask in drawn)
    assert max(abs(a.sum()), abs(b.sum())) < 4 * np.sqrt(size)
    # At every lag, in standard deviations. The largest of so many normal draws is near 4.8.
    spectrum = np.fft.rfft(a)
    for other in (a, b):
        correlations = np.fft.irfft(spectrum * np.fft.rfft(other).conj()) / np.sqrt(size)
        assert np.abs(correlations[other is a : size // 2]).max() < 6
