"""Everything that Paddle's tape can do, done on recorded kernels."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from support.dygraph import (
    ConvNet,
    assert_same_when_compiled,
    differentiated,
    gradients,
    mlp,
    refusals,
    tensor,
)


def several_calls_before_one_backward():
    model = mlp()
    outs = [model(tensor(8, 256, seed=seed)) for seed in range(3)]
    (outs[0] * outs[2]).sum().backward()
    outs[1].sum().backward()
    return gradients(model)


def a_second_backward():
    model = mlp()
    loss = model(tensor(8, 256)).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return gradients(model)


def weights_overwritten_before_backward():
    model = ConvNet()
    out = model(tensor(4, 3, 8, 8)).scale_(3)
    for parameter in model.parameters():
        parameter.set_value(parameter * 2 + 0.1)
    (out * out).sum().backward()
    return gradients(model)


def weights_swapped_for_forward():
    model = mlp()
    real = model[2].weight.detach().clone()
    model[2].weight.data = real.sign()
    out = model(tensor(8, 256))
    model[2].weight.data = real
    out.sum().backward()
    return gradients(model)


def a_copy_of_a_buffer_that_is_then_refreshed():
    model, queue = mlp(), tensor(4, 6)
    out = model(tensor(8, 256)) @ queue.clone().detach()
    queue.set_value(tensor(4, 6, seed=1))
    out.sum().backward()
    return gradients(model)


def paddle_grad_then_backward():
    model, x = mlp(), tensor(8, 256, stop_gradient=False)
    loss = model(x).square().sum()
    first = paddle.grad(loss, [x, model[0].weight], retain_graph=True)
    untouched = gradients(model)
    loss.backward()
    return first, untouched, gradients(model), x.grad


def hooks():
    model, x, seen = mlp(), tensor(8, 256, stop_gradient=False), []
    model[0].weight.register_hook(lambda g: g.abs())
    model[1].register_forward_post_hook(lambda layer, inputs, out: out * 3)
    hidden = x * 2
    hidden.register_hook(lambda g: seen.append(g.numpy()))
    out = model(hidden)
    out.register_hook(lambda g: g * g)
    out.retain_grads()
    (out * out).sum().backward()
    return seen, gradients(model), x.grad, out.grad


def an_unused_head():
    body, heads = mlp(), nn.LayerList([nn.Linear(4, 4), nn.Linear(4, 4)])
    features = body(tensor(8, 256))
    used, infinite_slope = heads[0](features), (heads[1](features) * 0).sqrt()
    used.sum().backward()
    return infinite_slope, gradients(body), gradients(heads)


def a_read_between_forward_and_backward():
    model = ConvNet()
    return differentiated(model, tensor(4, 3, 8, 8)), read_then_backward(model), model.buffers()


def read_then_backward(model):
    loss = model(tensor(4, 3, 8, 8, seed=1)).square().sum()
    value = float(loss)
    loss.backward()
    return value, gradients(model)


def backward_in_eval_mode():
    x = tensor(4, 3, 8, 8, stop_gradient=False)
    return differentiated(ConvNet().eval(), x), x.grad


class Reversed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensor()[0]


def a_py_layer():
    model = mlp()
    model[2](Reversed.apply(model[0](tensor(8, 256)))).sum().backward()
    return gradients(model)


def saved_tensors_hooks():
    with paddle.autograd.saved_tensors_hooks(lambda x: x.numpy(), paddle.to_tensor):
        return differentiated(mlp(), tensor(8, 256))


def a_gradient_penalty():
    critic, x = mlp(), tensor(8, 256, stop_gradient=False)
    [slope] = paddle.grad(critic(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope, gradients(critic)


def second_order_gradients_of_weights():
    model = mlp()
    inner = paddle.grad(model(tensor(8, 256)).square().sum(), model.parameters(), create_graph=True)
    sum(gradient.square().sum() for gradient in inner).backward()
    return inner, gradients(model)


def to_static_in_the_middle():
    first, second = nn.Linear(256, 256), paddle.jit.to_static(mlp(), full_graph=True)
    second(first(tensor(8, 256)).tanh()).square().sum().backward()
    return gradients(first), gradients(second)


def large_integers():
    x = paddle.arange(1_700_000_000, 1_700_000_064)
    return x * 2654435761 % 1000, x - 1699999999


SCENARIOS = [
    several_calls_before_one_backward,
    a_second_backward,
    weights_overwritten_before_backward,
    weights_swapped_for_forward,
    a_copy_of_a_buffer_that_is_then_refreshed,
    paddle_grad_then_backward,
    hooks,
    an_unused_head,
    a_read_between_forward_and_backward,
    backward_in_eval_mode,
    a_py_layer,
    saved_tensors_hooks,
    a_gradient_penalty,
    second_order_gradients_of_weights,
    to_static_in_the_middle,
    large_integers,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_same_as_paddle(scenario):
    activity = assert_same_when_compiled(scenario)
    assert activity.traces
    assert set(refusals(activity)) <= {"arange_tensor", "uniform", "gaussian"}


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("op", ["dropout", "rnn"])
def test_recompute_draws_the_same_masks_twice(op, reentrant):
    def scenario():
        layer = nn.Dropout(0.5) if op == "dropout" else nn.LSTM(256, 256, 2, dropout=0.5)
        head, x = mlp(), tensor(2, 3, 256, stop_gradient=False)

        def block(x):
            return head(paddle.utils.flatten(layer(x))[0])

        recompute(block, x, use_reentrant=reentrant or op == "rnn").square().sum().backward()
        return x.grad, gradients(head), paddle.rand([3])

    assert op in assert_same_when_compiled(scenario).offloaded


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_random_ops_draw_paddles_numbers_in_paddles_order(mode):
    def scenario():
        x = tensor(8, 4, 256, stop_gradient=False)
        dropped = nn.functional.dropout(x.tanh(), 0.3, mode=mode) + paddle.randn([256])
        kept_paths = (paddle.rand([8, 1, 1]) + 0.8).floor()
        out = nn.functional.dropout(dropped * kept_paths, 0.4, axis=1) * paddle.bernoulli(
            x.abs() % 1
        )
        out.square().sum().backward()
        return out, x.grad, paddle.rand([4])

    assert "dropout_grad" in assert_same_when_compiled(scenario).offloaded


def test_a_weight_changed_in_place_before_backward_is_still_an_error():
    def scenario():
        model = mlp()
        out = model(tensor(8, 256))
        with paddle.no_grad():
            model[2].weight.scale_(2)
        with pytest.raises(RuntimeError, match="inplace operation"):
            out.backward()
        return out

    assert_same_when_compiled(scenario)


@pytest.mark.filterwarnings("ignore")
def test_grad_scaler_and_ctc():
    def scenario():
        model, scaler, losses = mlp(), paddle.amp.GradScaler(init_loss_scaling=64), []
        optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
        targets = paddle.to_tensor(np.int32([[1, 2], [3, 1]]))
        lengths = paddle.to_tensor([6, 5]), paddle.to_tensor([2, 1])
        for seed in range(3):
            loss = nn.CTCLoss()(model(tensor(6, 2, 256, seed=seed)), targets, *lengths)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            losses.append(loss)
        return losses, model.state_dict()

    assert "warpctc_grad" in assert_same_when_compiled(scenario).offloaded
