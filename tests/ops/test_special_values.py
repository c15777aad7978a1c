"""Denormals, the sign of zero, and masks, where a small liberty makes a large difference."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support.programs import Program, bridged


def results(function, *arrays, gradient=False):
    """Returns stock Paddle's, and the bridge's."""

    def build(*inputs):
        inputs[0].stop_gradient = not gradient
        out = function(*inputs)
        return [out, *paddle.static.gradients([out.sum()], inputs[:1])] if gradient else out

    program = Program(build, {f"x{i}": np.float32(array) for i, array in enumerate(arrays)})
    expected = program.start().run()
    with bridged():
        return expected, program.start().run()


def assert_same(function, *arrays, gradient=False):
    """Each element by its own measure, however small it is."""
    for theirs, ours in zip(*results(function, *arrays, gradient=gradient), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3)


TINY = np.tile([0, 0.5, 1e-39, 1e-37], 1 << 15)  # enough for every thread
DENORMALS = {
    "an epsilon": (lambda p: p * paddle.log(p + 1e-38), TINY),
    "a floor": (lambda p: paddle.log(p.detach().clip(1e-45)) * p, TINY),
    "a norm": (F.normalize, [[1e-20, 2e-20]]),
    "a kink": (lambda x: F.relu(x) + x.abs(), TINY),
    "a product": (lambda x: paddle.log(x @ paddle.full([4, 4], 1e10)), [[1e-40] * 4] * 40),
}


@pytest.mark.parametrize("name", DENORMALS)
def test_denormals_count(name):
    assert_same(*DENORMALS[name], gradient=True)


def test_a_denormal_times_a_huge_gradient_counts():
    x = np.full((40, 40), 1e-39)
    assert_same(lambda w, x: paddle.log(x @ w), np.ones((40, 40)), x, gradient=True)


@pytest.mark.parametrize("optimizer", ["Momentum", "Adam"])
def test_dying_gradients_and_moments_are_flushed_and_the_caller_is_left_alone(optimizer):
    """Otherwise training would slow down, which a test cannot time."""

    def build(x, y):
        layers = paddle.nn.Linear(256, 256), paddle.nn.Linear(256, 256)
        loss = F.cross_entropy(layers[1](F.gelu(layers[0](x))), y) * 1e-38
        _, pairs = getattr(paddle.optimizer, optimizer)(0.1).minimize(loss)
        return [gradient for weight, gradient in pairs if weight.ndim == 2]

    feed = {"x": np.random.default_rng(0).random((256, 256), "float32"), "y": np.arange(256)}
    program, smallest = Program(build, feed), np.finfo("float32").tiny

    def denormals():
        session = program.start()
        arrays = [*session.run(), *(a for a in session.state().values() if a.ndim == 2)]
        return sum(np.count_nonzero((a != 0) & (np.abs(a) < smallest)) for a in arrays)

    assert denormals() > 1000
    with bridged():
        assert denormals() == 0
    assert np.float32(1e-40) * np.float32(3) != 0


SIGNED = {
    "subtracted from zero": lambda x: 0 - x,
    "plus zero": lambda x: x + 0,
    "scaled": lambda x: x * 2,
    "minus a negative zero": lambda x: x - paddle.full([1], -0.0),
    "times each zero": lambda x: x * paddle.to_tensor([0.0, 1]) + x * paddle.to_tensor([-0.0, 1]),
    "summed": lambda x: x.reshape([2, 1]).tile([1, 3]).sum(1),
    "summed alone": lambda x: x.reshape([2, 1]).sum(1),
    "pow": lambda x: x.pow(2.5),
    "sign": paddle.sign,
    "copied": lambda x: paddle.copysign(paddle.ones_like(x), x + 0) * x.atan(),
    "an angle": lambda x: paddle.atan2(x, x + 0),
}


@pytest.mark.parametrize("name", SIGNED)
@pytest.mark.parametrize("zeros", [[0.0, -0.0], [-0.0, 0.0]])
def test_the_sign_of_a_zero_is_kept(name, zeros):
    assert_same(lambda x: 1 / SIGNED[name](x), zeros)
    [theirs], [ours] = results(SIGNED[name], zeros)
    assert np.signbit(ours).tolist() == np.signbit(theirs).tolist()


def test_a_tie_between_zeros_goes_to_the_operand_that_paddle_picks():
    def reciprocals(x, y):
        pairs = [(x, y), (y, x), (x[0], y), (y, x[0]), (x[0, 0], y)]
        extremes = (paddle.maximum, paddle.minimum, paddle.fmax, paddle.fmin)
        return [1 / extreme(*pair) for extreme in extremes for pair in pairs]

    assert_same(reciprocals, [[0.0, -0.0]] * 2, [[0.0, 0.0], [-0.0, -0.0]])


@pytest.mark.parametrize("exponent", [0.5, -0.5, 2.5])
def test_a_fractional_power_of_infinity(exponent):
    assert_same(lambda x: x.pow(exponent), [np.inf, -np.inf, -1, 4])


@pytest.mark.parametrize("mask", [-1e4, -1e4 / 4, -1e9, np.finfo("float32").min, -np.inf])
@pytest.mark.parametrize("loss", ["smoothed", "by hand", "log_softmax", "masked label"])
def test_masked_logits_keep_paddles_floor(loss, mask):
    def function(x):
        labels = paddle.full([3], 5 if loss == "masked label" else 0, "int64")
        if loss in ("smoothed", "masked label"):
            return F.cross_entropy(x, labels, label_smoothing=0.1 * (loss == "smoothed"))
        logs = F.log_softmax(x) if loss == "log_softmax" else paddle.log(F.softmax(x))
        return -(F.label_smooth(F.one_hot(labels, 6)) * logs).sum(1)

    logits = np.random.default_rng(0).standard_normal((3, 6))
    logits[:, 4:] += mask
    assert_same(function, logits, gradient=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(), (3,), (4, 8), (5, 9)])
def test_exp_keeps_paddles_floor_in_whole_vectors(dtype, shape):
    def entropy(x):
        p = x.astype(dtype).exp()
        return p * p.log()

    x = np.resize([-1e4, -np.inf, -100, -1, np.nan, -88, -710], shape)
    assert_same(lambda x: x.astype(dtype).exp().log(), x)
    assert_same(entropy, x)
    [_, theirs], [_, ours] = results(entropy, x, gradient=True)
    assert np.isfinite(ours[np.isfinite(theirs)]).all()
