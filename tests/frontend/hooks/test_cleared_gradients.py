"""Clearing a gradient frees its memory, which no script may be able to tell."""

import numpy as np
import paddle
import pytest
from paddle import nn

from support.dygraph import assert_same_when_compiled, tensor
from support.memory import resident_mb
from support.programs import bridged


def wide_model(width=512):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def backward(model, seed=0):
    model(tensor(8, model[0].weight.shape[0], seed=seed)).square().mean().backward()


def gradients(model):
    return [None if p.grad is None else p.grad.numpy() for p in model.parameters()]


@pytest.mark.parametrize(
    "clear",
    [
        lambda weight: weight.clear_gradient(),
        lambda weight: weight.clear_gradient(True),
        lambda weight: weight.clear_gradient(False),
        lambda weight: weight.clear_grad(),
        lambda weight: (weight.clear_gradient(), weight.clear_gradient()),
    ],
    ids=["default", "to zero", "to none", "clear_grad", "twice"],
)
def test_what_is_read_and_accumulated_afterwards(clear):
    def scenario():
        model = wide_model()
        backward(model)
        clear(model[0].weight)
        cleared = gradients(model)
        backward(model, seed=1)
        backward(model, seed=2)
        return cleared, gradients(model)

    assert_same_when_compiled(scenario)


@pytest.mark.parametrize(
    "alias",
    [
        lambda grad: grad,
        lambda grad: grad.detach(),
        lambda grad: grad[3:9],
        lambda grad: grad.flatten(),
        lambda grad: grad.clone(),
    ],
    ids=["itself", "detached", "slice", "flattened", "copy"],
)
def test_a_gradient_that_the_script_holds(alias):
    def scenario():
        model = wide_model()
        backward(model)
        held = alias(model[0].weight.grad)
        model.clear_gradients()
        cleared = held.numpy()
        backward(model, seed=1)
        return cleared, held.numpy(), gradients(model)

    assert_same_when_compiled(scenario)


def test_writing_to_a_cleared_gradient():
    def scenario():
        model = wide_model()
        backward(model)
        model.clear_gradients()
        with paddle.no_grad():
            model[0].weight.grad.add_(tensor(512, 512))
        written = gradients(model)
        model.clear_gradients()
        return written, gradients(model)

    assert_same_when_compiled(scenario)


def test_a_weight_that_goes_unused_keeps_its_momentum():
    def scenario():
        models = nn.LayerList([wide_model(), wide_model()])
        optimizer = paddle.optimizer.Momentum(1.0, parameters=models.parameters())
        for seed, used in enumerate([0, 1, 0, 0, 1]):
            backward(models[used], seed)
            optimizer.step()
            optimizer.clear_grad()
        return models.state_dict(), optimizer.state_dict()

    assert_same_when_compiled(scenario)


def test_old_and_new_gradients_are_not_held_at_once():
    with bridged():
        model = wide_model(4096)  # 128 MB of gradients
        for _ in range(4):
            model.clear_gradients()
            backward(model)
            model[0].bias.grad.numpy()
        with_one_set = resident_mb()
        model.clear_gradients()
        assert not np.any(model[0].weight.grad.numpy())
        backward(model)
        model[0].bias.grad.numpy()
        assert resident_mb() < with_one_set + 48
