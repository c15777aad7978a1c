"""Everything that Paddle's tape can do, done through captured layers."""

import weakref

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_bridge
from support.dygraph import (
    ConvNet,
    assert_same_as_paddle,
    differentiated,
    entry_points,
    gradients,
    mlp,
    reasons,
    tensor,
)
from support.programs import bridged


def test_several_calls_before_one_backward():
    def scenario():
        model = mlp()
        outs = [model(tensor(8, 256, seed=seed)) for seed in range(3)]
        (outs[0] * outs[2]).sum().backward()
        outs[1].sum().backward()
        return gradients(model)

    assert assert_same_as_paddle(scenario).engine_runs == 6


def test_a_second_backward():
    def scenario():
        model = mlp()
        loss = model(tensor(8, 256)).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    assert assert_same_as_paddle(scenario).engine_runs == 3


def test_a_second_backward_through_a_freed_graph_is_an_error():
    with bridged():
        out = mlp()(tensor(8, 256))
        out.backward()
        with pytest.raises(SystemError, match="retain_graph=True"):
            out.backward()


def test_backward_frees_what_was_saved():
    with bridged():
        x = tensor(8, 256)
        out, argument = mlp()(x), weakref.ref(x)
        del x
        assert argument() is not None
        out.backward()
        assert argument() is None


def test_a_weight_changed_in_place_before_backward_is_an_error():
    with bridged():
        model = mlp()
        out = model(tensor(8, 256))
        with paddle.no_grad():
            model[2].weight.scale_(2)
        with pytest.raises(RuntimeError, match="inplace operation"):
            out.backward()


def test_a_result_changed_in_place_and_weights_overwritten_before_backward():
    def scenario():
        model = ConvNet()
        out = model(tensor(4, 3, 8, 8)).scale_(3)
        for parameter in model.parameters():
            parameter.set_value(parameter * 2 + 0.1)
        (out * out).sum().backward()
        return gradients(model)

    assert_same_as_paddle(scenario)


def test_paddle_grad_then_backward():
    def scenario():
        model, x = mlp(), tensor(8, 256, stop_gradient=False)
        loss = model(x).square().sum()
        first = paddle.grad(loss, [x, model[0].weight])
        untouched = gradients(model)
        loss.backward()
        return first, untouched, gradients(model), x.grad

    assert_same_as_paddle(scenario)


def test_tensor_hooks():
    def scenario():
        model, x, seen = mlp(), tensor(8, 256, stop_gradient=False), []
        model[0].weight.register_hook(lambda g: g.abs())
        hidden = x * 2
        hidden.register_hook(lambda g: seen.append(g.numpy()))
        out = model(hidden)
        out.register_hook(lambda g: g * g)
        out.retain_grads()
        (out * out).sum().backward()
        return seen, gradients(model), x.grad, out.grad

    assert_same_as_paddle(scenario)


class TwoHeads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.main, self.auxiliary = mlp(), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        features = self.body(x)
        infinite_slope = (self.auxiliary(features) * 0).sqrt()
        return {"main": self.main(features), "rest": (infinite_slope, features.argmax(1), None)}


def test_an_unused_result_gives_its_weights_no_gradient():
    def scenario():
        model = TwoHeads()
        out = model(tensor(8, 256))
        out["main"].sum().backward()
        return out, out["rest"][1].stop_gradient, gradients(model)

    assert assert_same_as_paddle(scenario).engine_runs == 2


def test_gradient_of_one_result_by_another():
    class WithFeatures(TwoHeads):
        def forward(self, x):
            features = self.body(x)
            return features, self.main(features)

    def scenario():
        features, logits = WithFeatures()(tensor(8, 256))
        return paddle.grad(logits.sum() + features.sum(), features)

    assert "computed from another" in reasons(assert_same_as_paddle(scenario))


def test_backward_in_eval_mode():
    def scenario():
        model, x = ConvNet().eval(), tensor(4, 3, 8, 8, stop_gradient=False)
        return [differentiated(model, x) for _ in range(2)], x.grad

    assert assert_same_as_paddle(scenario).engine_runs == 2


def test_py_layer():
    class Reversed(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return -gradient

    class Adversary(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(256, 256), mlp()

        def forward(self, x):
            return self.second(Reversed.apply(self.first(x)))

    activity = assert_same_as_paddle(lambda: differentiated(Adversary(), tensor(8, 256)))
    assert activity.engine_runs == 4


def with_dropout():
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Dropout(0.5), nn.Linear(256, 4))


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_draws_the_same_masks_twice(reentrant):
    def scenario():
        model, x = with_dropout(), tensor(8, 256, stop_gradient=False)
        losses = [model(x).square().sum()]
        losses += [recompute(model, x, use_reentrant=reentrant).square().sum() for _ in range(3)]
        return [loss.backward() or gradients(model) for loss in losses]

    assert "dropout" in assert_same_as_paddle(scenario).offloaded


def test_recompute_of_an_lstm_with_dropout():
    class Recurrent(nn.Layer):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(8, 256, 2, dropout=0.5), mlp()

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    def scenario():
        model, x = Recurrent(), tensor(2, 3, 8, stop_gradient=False)
        return [recompute(model, x).square().sum().backward() or gradients(model) for _ in range(3)]

    assert "rnn" in assert_same_as_paddle(scenario).offloaded


def penalty(critic, x):
    [slope] = paddle.grad(critic(x).square().sum(), x, create_graph=True)
    return slope.square().sum()


def test_gradient_penalty_through_a_chain_of_captures():
    def scenario():
        first = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1D(256), nn.Tanh())
        second, steps = mlp(), []
        for seed in range(2):
            x = tensor(8, 256, seed=seed, stop_gradient=False)
            loss = second(first(x)).sum() + penalty(lambda x: second(first(x) + x), x)
            loss.backward()
            steps.append((loss, first[0].weight.grad.numpy(), gradients(second), x.grad))
        return steps, first.buffers()

    activity = assert_same_as_paddle(scenario)
    assert entry_points(activity) == ["dygraph"] * 2
    assert "differentiates gradients" in reasons(activity)


def test_second_order_gradients_of_weights():
    def scenario():
        model = mlp()
        inner = paddle.grad(
            model(tensor(8, 256)).square().sum(), model.parameters(), create_graph=True
        )
        sum(gradient.square().sum() for gradient in inner).backward()
        return inner, gradients(model)

    assert_same_as_paddle(scenario)


def test_a_differentiable_gradient_uses_the_masks_that_the_engine_drew():
    class Masked(nn.Layer):
        """Paddle cannot differentiate the gradient of dropout itself."""

        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x):
            return self.body(x * nn.functional.dropout(paddle.ones_like(x)))

    with bridged() as activity:
        x = tensor(8, 256, stop_gradient=False)
        loss = Masked()(x).square().sum()
        [from_engine] = paddle.grad(loss, x, retain_graph=True)
        [repeated] = paddle.grad(loss, x, create_graph=True)
    assert "dropout" in activity.offloaded
    assert not repeated.stop_gradient
    assert paddle.allclose(repeated, from_engine, atol=1e-5)


def test_a_call_that_cannot_be_repeated_says_so():
    with bridged():
        model, x = with_dropout(), tensor(8, 256, stop_gradient=False)
        out = model(x)
        model.eval()
        with pytest.raises(paddle_bridge.BridgeError, match="FLAGS_bridge_eager=0"):
            paddle.grad(out, x, create_graph=True)


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_masks_do_not_depend_on_whether_a_call_is_captured(mode):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.25, mode=mode)), tensor(3, 8, 256)
    with bridged() as activity:
        state = paddle.get_rng_state()
        with paddle.no_grad():
            eager = model(x).numpy()
        assert not activity.offloaded
        paddle.set_rng_state(state)
        captured, different = model(x).numpy(), model(x).numpy()
        assert "dropout_grad" in activity.offloaded
    np.testing.assert_allclose(captured, eager, rtol=1e-4, atol=1e-5)
    assert 0.22 < np.mean(captured == 0) < 0.28
    assert not np.array_equal(captured == 0, different == 0)


@pytest.mark.filterwarnings("ignore")
def test_grad_scaler_and_ctc():
    def scenario():
        model, scaler, losses = mlp(), paddle.amp.GradScaler(init_loss_scaling=64), []
        optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
        targets = paddle.to_tensor([[1, 2], [3, 1]], "int32")
        lengths = paddle.to_tensor([6, 5]), paddle.to_tensor([2, 1])
        for seed in range(3):
            loss = nn.CTCLoss()(model(tensor(6, 2, 256, seed=seed)), targets, *lengths)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            losses.append(loss)
        return losses, model.state_dict()

    assert_same_as_paddle(scenario, strict=False)
