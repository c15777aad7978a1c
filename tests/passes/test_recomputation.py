"""Activations that are not kept for their gradients."""

import numpy as np
import paddle
import pytest
from paddle import nn

from support import dygraph
from support.graphs import assert_close
from support.memory import resident_mb
from support.models import batch, classifier
from support.programs import bridged


def deep_net():
    def block():
        return nn.Conv2D(16, 16, 1, bias_attr=False), nn.BatchNorm2D(16), nn.Silu()

    layers = (layer for _ in range(8) for layer in block())
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 10))


def pooled_net():
    def block():
        return nn.Conv2D(16, 16, 1), nn.ReLU(), nn.MaxPool2D(3, 1, 1)

    layers = (layer for _ in range(8) for layer in block())
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 10))


@pytest.mark.parametrize(("net", "saver"), [(deep_net, "recomputation"), (pooled_net, "pooling")])
def test_a_step_takes_less_memory_and_gives_the_same_weights(net, saver):
    program = classifier(net, batch(8, 16, 32, 32))

    def step(**options):
        session = program.start()
        with bridged(**options) as activity:
            session.run()
        return session.state(), activity.segments[0]["arena_bytes"]

    (weights, memory), (expected, memory_without) = step(), step(deny=saver)
    assert memory < 0.75 * memory_without
    for name, weight in weights.items():
        assert_close(weight, expected[name], what=name)


def test_an_activation_is_recomputed_from_the_weights_that_it_had():
    def scenario():
        model = deep_net()
        call = paddle.jit.to_static(model, full_graph=True)
        for _ in range(4):
            out = call(dygraph.tensor(8, 16, 32, 32))
            for norm in model[1:-3:3]:
                norm.bias.set_value(norm.bias.numpy() + np.float32(0.25))
            (out * out).mean().backward()
            gradients = dygraph.gradients(model)
        return gradients

    dygraph.assert_same_as_paddle(scenario)


def test_to_static_does_not_save_what_it_pools():
    model = nn.Sequential(nn.Conv2D(3, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2D(4), nn.Tanh())
    model = paddle.jit.to_static(model, full_graph=True)
    x = dygraph.tensor(8, 3, 128, 128)  # the convolution's result has 32 MB
    with bridged():
        model(x).sum().backward()
        before = resident_mb()
        losses = [model(x).sum() for _ in range(4)]
        assert resident_mb() - before < 48
        sum(losses).backward()
