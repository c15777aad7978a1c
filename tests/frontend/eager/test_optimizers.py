import numpy as np
import paddle
import pytest
from paddle import nn, optimizer, regularizer

from support.dygraph import assert_same_as_paddle, refusals, tensor


def small_model():
    special = paddle.ParamAttr(learning_rate=0.5, regularizer=regularizer.L1Decay(0.05))
    unclipped = paddle.ParamAttr(need_clip=False, regularizer=regularizer.L2Decay(0.2))
    return nn.Sequential(nn.Linear(5, 17, special, unclipped), nn.Linear(17, 9))


def train(model, chosen, steps=5, first=0):
    for seed in range(first, first + steps):
        chosen.clear_grad()
        model(tensor(6, 5, seed=seed)).square().sum().backward()
        chosen.step()
        if isinstance(chosen._learning_rate, optimizer.lr.LRScheduler):
            chosen._learning_rate.step()
    return model.state_dict(), chosen.state_dict(), [p.grad for p in model.parameters()]


KINDS = [optimizer.SGD, optimizer.Momentum, optimizer.Adam, optimizer.AdamW]
OPTIONS = {
    "plain": lambda: {},
    "decay and schedule": lambda: {
        "weight_decay": 0.1,
        "learning_rate": optimizer.lr.ExponentialDecay(0.02, 0.5),
    },
    "clip by value": lambda: {"grad_clip": nn.ClipGradByValue(0.5, -0.2)},
    "clip by norm": lambda: {"grad_clip": nn.ClipGradByNorm(5.0)},
    "clip by global norm": lambda: {"grad_clip": nn.ClipGradByGlobalNorm(1.0), "weight_decay": 0.1},
}
CASES = {
    **{f"{k.__name__}, {name}": (k, options) for k in KINDS for name, options in OPTIONS.items()},
    "nesterov": (optimizer.Momentum, lambda: {"use_nesterov": True, "momentum": 0.5}),
    "L1": (optimizer.Momentum, lambda: {"weight_decay": regularizer.L1Decay(0.3)}),
    "amsgrad": (optimizer.Adam, lambda: {"amsgrad": True, "beta2": 0.5, "epsilon": 0.1}),
    "chosen decay": (
        optimizer.AdamW,
        lambda: {"weight_decay": 0.5, "apply_decay_param_fun": lambda name: ".w" in name},
    ),
}


@pytest.mark.parametrize(("kind", "options"), CASES.values(), ids=CASES)
def test_forward_backward_and_update_are_one_call(kind, options):
    def scenario():
        model = small_model()
        return train(
            model, kind(parameters=model.parameters(), **{"learning_rate": 0.01} | options())
        )

    activity = assert_same_as_paddle(scenario)
    [trace] = activity.traces
    assert {"matmul", "matmul_grad", kind.__name__.lower()} <= set(trace["ops"])
    assert trace["runs"] == activity.engine_runs == 3


@pytest.mark.parametrize("kind", KINDS)
def test_parameter_groups(kind):
    def scenario():
        model = small_model()
        own = {"learning_rate": 0.1, "weight_decay": 0.3, "beta1": 0.5, "momentum": 0.5}
        groups = [
            {"params": model[0].parameters(), "grad_clip": nn.ClipGradByGlobalNorm(1.0)},
            {"params": model[1].parameters(), **own},
        ]
        return train(model, kind(0.01, parameters=groups, weight_decay=0.05))

    assert assert_same_as_paddle(scenario).engine_runs == 3


def test_changes_between_steps():
    def scenario():
        model = small_model()
        model[1].bias.stop_gradient = True
        chosen = optimizer.AdamW(0.01, parameters=model.parameters())
        train(model, chosen)
        chosen.set_lr(0.05)
        train(model, chosen, 1)
        model[1].bias.stop_gradient, model[0].weight.stop_gradient = False, True
        chosen._beta1 = 0.5
        return train(model, chosen)

    assert len(assert_same_as_paddle(scenario).traces) == 2


@pytest.mark.parametrize("bridge_first", [True, False])
def test_state_moves_between_the_bridge_and_paddle(bridge_first, tmp_path):
    def scenario():
        enabled = paddle.get_flags("FLAGS_use_bridge")["FLAGS_use_bridge"]
        paddle.set_flags({"FLAGS_use_bridge": enabled and bridge_first})
        model = small_model()
        with paddle.utils.unique_name.guard():
            _, state, _ = train(model, optimizer.Adam(0.01, parameters=model.parameters()))
        paddle.save(state, str(tmp_path / "state"))
        paddle.set_flags({"FLAGS_use_bridge": enabled and not bridge_first})
        with paddle.utils.unique_name.guard():
            resumed = optimizer.Adam(0.01, parameters=model.parameters())
            resumed.set_state_dict(paddle.load(str(tmp_path / "state")))
            train(model, resumed, first=4)
            resumed.set_state_dict(paddle.load(str(tmp_path / "state")))
            return train(model, resumed, first=8)

    assert_same_as_paddle(scenario)


class Doubling(optimizer.SGD):
    def _append_optimize_op(self, block, pair):
        return super()._append_optimize_op(block, (pair[0], pair[1] * 2))


class SignDescent(optimizer.Optimizer):
    def step(self):
        with paddle.no_grad():
            for weight in self._parameter_list:
                weight.subtract_(0.01 * weight.grad.sign())


OTHERS = [
    *(Doubling, SignDescent, optimizer.Adadelta, optimizer.Adagrad),
    *(optimizer.Adamax, optimizer.Lamb, optimizer.RMSProp),
]


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_optimizer_is_in_the_same_call(kind):
    def scenario():
        model = small_model()
        return train(model, kind(0.01, parameters=model.parameters()))

    activity = assert_same_as_paddle(scenario)
    assert len(activity.traces) == 1
    assert set(activity.counted("flushes", "cause")) <= {
        "a call is the first of its kind",
        "an optimizer's step ends",
    }


@pytest.mark.covers("adam_dense_param_sparse_grad")
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("lazy", [True, False])
def test_sparse_gradients_with_adam(lazy, amsgrad):
    def scenario():
        table = nn.Embedding(64, 12, sparse=True, padding_idx=0)
        options = {"epsilon": 0.01, "beta2": 0.6, "lazy_mode": lazy, "amsgrad": amsgrad}
        chosen = optimizer.Adam(0.1, parameters=table.parameters(), **options)
        for seed in range(8):
            rows = np.random.default_rng(seed).integers(0, 64, (4 + seed // 5, 9))
            ((table(paddle.to_tensor(rows)) + 1).tanh() * 2 - 1).square().exp().sum().backward()
            chosen.step()
            chosen.clear_grad()
        return table.weight, chosen.state_dict()

    activity = assert_same_as_paddle(scenario)
    assert "adam_dense_param_sparse_grad" not in refusals(activity)
