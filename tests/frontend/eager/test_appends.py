"""A cache that grows by `concat` shares its bytes with its shorter self, and nobody can tell."""

import numpy as np
import paddle
import pytest
from paddle import nn

from support import dygraph
from support.decoders import Decoder, decode, prompt


def check(scenario, **options):
    activity = dygraph.assert_same_as_paddle(scenario, **options)
    assert "append" in activity.kernels
    return activity


@pytest.mark.parametrize("batch", [1, 3])
def test_every_length_of_a_cache_keeps_its_values_and_one_compilation_serves_all(batch):
    activity = check(lambda: decode(Decoder(), prompt(batch, 6), 70))
    [step] = activity.traces
    assert step["runs"] >= 65 and step["variants"] == 1


def test_two_continuations_of_one_cache_do_not_meet():
    def scenario():
        model = Decoder()
        _, caches = decode(model, prompt(2, 40), 6)
        return [decode(model, prompt(2, 1) + word, 3, caches[-1]) for word in (1, 2, 1)]

    check(scenario)


@pytest.mark.parametrize("which", [-1, -2])
@pytest.mark.parametrize(
    "write", [lambda x: x.scale_(3), lambda x: x.set_value(np.ones(x.shape, "float32"))]
)
def test_writing_one_length_leaves_the_others_alone(which, write):
    def scenario():
        model = Decoder()
        _, caches = decode(model, prompt(1, 40), 7)
        write(caches[which][0][0])
        return decode(model, prompt(1, 1), 2, caches[-1]), caches

    check(scenario)


def test_the_cache_of_paddles_own_attention_grows_along_an_inner_axis():
    @paddle.no_grad()
    def scenario():
        layer, x, outs = nn.MultiHeadAttention(32, 4), dygraph.tensor(2, 9, 32), []
        cache = layer.gen_cache(x)
        for _ in range(20):
            x, cache = layer(x, cache=cache)
            outs.append((x := x[:, -1:]).numpy())
        return outs, list(cache)

    check(scenario)


def test_the_check_agrees():
    dygraph.assert_same_as_paddle(lambda: decode(Decoder(), prompt(2, 9), 8), check=True)


def test_the_kernel_can_be_denied():
    activity = dygraph.assert_same_as_paddle(
        lambda: decode(Decoder(), prompt(1, 9), 8), deny="append"
    )
    assert "append" not in activity.kernels
