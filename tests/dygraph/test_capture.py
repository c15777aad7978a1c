"""What is captured, and that a capture never outlives what it assumed."""

import gc
import traceback
import types
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

from support.dygraph import (
    ConvNet,
    assert_same_as_paddle,
    differentiated,
    entry_points,
    labels,
    mlp,
    reasons,
    tensor,
)
from support.memory import resident_mb
from support.programs import bridged

GAIN = 1.0


class Tunable(nn.Layer):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.body, self.norm = mlp(), nn.BatchNorm1D(4)
        self.activation, self.weights = paddle.tanh, [1.0, 2.0]
        self.config = types.SimpleNamespace(shift=0.0)
        self.register_buffer("mask", paddle.ones([4]))

    @property
    def gain(self):
        return GAIN * sum(self.weights) * getattr(self, "boost", 1)

    def forward(self, x, scale=1):
        hidden = self.body(x).sin()  # or the norm would cancel the last bias and its gradient
        out = self.activation(self.norm(hidden) + self.config.shift)
        return out * self.mask * self.gain * scale + self.offset


def set_item(container, key, value):
    container[key] = value


CHANGES = {
    "post hook": lambda m, _: m.body[0].register_forward_post_hook(lambda _, x, out: out * 2),
    "pre hook on the root": lambda m, _: m.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "frozen weight": lambda m, _: setattr(m.body[0].weight, "stop_gradient", True),
    "unfrozen weight": lambda m, _: setattr(m.body[2].weight, "trainable", True),
    "eval": lambda m, _: m.eval(),
    "eval of a sublayer": lambda m, _: m.norm.eval(),
    "attribute": lambda m, _: setattr(m, "activation", nn.functional.sigmoid),
    "new attribute": lambda m, _: setattr(m, "boost", 3),
    "attribute of Paddle's layer": lambda m, _: setattr(m.norm, "_epsilon", 0.5),
    "list element": lambda m, _: set_item(m.weights, 0, 5.0),
    "longer list": lambda m, _: m.weights.append(4.0),
    "configuration": lambda m, _: setattr(m.config, "shift", 0.5),
    "class attribute": lambda m, patch: patch.setattr(Tunable, "offset", 2.0),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 0.25),
    "method": lambda m, patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x * x),
    "forward of an instance": lambda m, _: setattr(m.body[1], "forward", paddle.sin),
    "replaced layer": lambda m, _: set_item(m.body, 1, nn.ReLU()),
    "added layer": lambda m, _: m.body.append(nn.Linear(4, 4)),
    "replaced weight": lambda m, _: setattr(m.body[0], "bias", m.create_parameter([256])),
    "replaced buffer": lambda m, _: setattr(m, "mask", paddle.arange(4.0)),
    "overwritten weight": lambda m, _: m.body[0].weight.set_value(tensor(256, 256) / 16),
    "overwritten buffer": lambda m, _: m.mask.scale_(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(change):
    def scenario():
        model, x = Tunable(), tensor(8, 256)
        model.body[2].weight.trainable = False
        before = differentiated(model, x)
        with pytest.MonkeyPatch.context() as patch:
            CHANGES[change](model, patch)
            return before, differentiated(model, x), model.buffers()

    activity = assert_same_as_paddle(scenario)
    assert "batch_norm_" in activity.segments[0]["ops"]  # at first it was captured whole


def test_a_whole_step_is_two_calls():
    def scenario():
        model = ConvNet()
        steps = [differentiated(model, tensor(4, 3, 8, 8, seed=seed)) for seed in range(3)]
        return steps, model.buffers()

    activity = assert_same_as_paddle(scenario)
    assert (entry_points(activity), activity.engine_runs) == (["dygraph"], 6)
    assert not activity.fallbacks


def test_arguments_are_part_of_the_capture():
    def scenario():
        model, x = Tunable(), tensor(8, 256)
        return [differentiated(model, x, scale=scale) for scale in (1, 2, 2, x[:, :4], x[:, 4:8])]

    assert len(entry_points(assert_same_as_paddle(scenario))) == 3


class Heads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.blocks = nn.LayerList([nn.TransformerEncoderLayer(32, 2, 64, 0.0) for _ in range(2)])
        self.lstm = nn.LSTM(32, 8)

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.embed(tokens)
        for block in self.blocks[:1]:
            x = block(x)
        return self.lstm(x)[0].reshape([batch * length, 2, -1]).mean(1)


def test_varying_sizes_share_one_capture():
    def scenario():
        model, rng = Heads(), np.random.default_rng(0)
        sizes = [(4, 6), (3, 9), (5, 2), (2, 17), (7, 7)]
        return [differentiated(model, paddle.to_tensor(rng.integers(0, 50, s))) for s in sizes]

    activity = assert_same_as_paddle(scenario)
    assert (len(entry_points(activity)), activity.engine_runs) == (2, 10), reasons(activity)


def test_code_that_branches_on_a_size_is_captured_for_each():
    class Branching(Tunable):
        def forward(self, x):
            return super().forward(x) / x.shape[0] if x.shape[0] > 4 else self.body(x)

    def scenario():
        model = Branching()
        return [differentiated(model, tensor(n, 256)) for n in (8, 3, 6, 1, 8)]

    activity = assert_same_as_paddle(scenario)
    assert activity.engine_runs == 10
    assert "a size that varies" in reasons(activity)


def test_a_function_of_paddles_that_needs_the_batch_size():
    class Distilled(Tunable):
        def forward(self, x):
            teacher = nn.functional.softmax(self.body(x * 2)).detach()
            return nn.functional.kl_div(self.body(x), teacher, "batchmean")

    def scenario():
        model = Distilled()
        return [differentiated(model, tensor(n, 256)) for n in (8, 3, 6)]

    activity = assert_same_as_paddle(scenario)
    assert activity.engine_runs == 6
    assert "does not know its sizes" in reasons(activity)


def count_globally(self, x):
    global GAIN
    GAIN += 1


def swallow_errors(self, x):
    try:
        self.log.append(float(x.sum()))
    except Exception:
        self.log.append(0.0)


def stop_gradient(self, x):
    x.stop_gradient = True


def make_counter():
    calls = 0

    def count(self, x):
        nonlocal calls
        calls += 1
        return calls

    return count


EFFECTS = {
    "assigns the attribute calls": lambda self, x: setattr_calls(self),
    "changes a list": lambda self, x: self.log.append(1),
    "assigns a global": count_globally,
    "has a `try`": swallow_errors,
    "assigns the attribute stop_gradient": stop_gradient,
    "it uses print": lambda self, x: print("called"),
    "Tensor.numpy": lambda self, x: self.log.append(float(x.numpy().sum())),
    "Tensor.scale_": lambda self, x: x.scale_(2).shape[0],
    "needs the value": lambda self, x: 2 if x.mean() > 0 else 3,
    "it uses": lambda self, x: np.random.rand(),
    "variable that it did not make": None,
}


def setattr_calls(layer):
    layer.calls += 1
    return layer.calls


@pytest.mark.parametrize("reason", EFFECTS)
def test_side_effects_happen_exactly_once_a_call(reason, capsys, monkeypatch):
    def scenario():
        effect = EFFECTS[reason] or make_counter()

        class Impure(nn.Layer):
            def __init__(self):
                super().__init__()
                self.first, self.second, self.calls, self.log = nn.Linear(8, 256), mlp(), 0, []

            def forward(self, x):
                x = self.first(x)
                factor = effect(self, x) or 1
                return self.second(x) * factor

        monkeypatch.setitem(globals(), "GAIN", 1.0)
        np.random.seed(0)
        model = Impure()
        steps = [differentiated(model, tensor(8, 8, seed=seed)) for seed in range(3)]
        return steps, model.calls, model.log, GAIN, capsys.readouterr().out

    activity = assert_same_as_paddle(scenario)  # so the pure part still ran on the engine
    assert reason in dict(activity.fallbacks)["Impure.forward"]


def test_a_result_that_is_a_view_stays_one():
    class Regroup(nn.Layer):
        def forward(self, x):
            return x.reshape([-1, 2]).transpose([1, 0])

    def scenario():
        x = mlp()[0](tensor(256, 256)).detach()
        Regroup()(x).scale_(2)
        return x

    assert "shares its memory" in reasons(assert_same_as_paddle(scenario))


def test_a_layer_that_keeps_changing_is_left_alone():
    def scenario():
        model, outs = Tunable(), []
        for step in range(12):
            model.boost = step
            with paddle.no_grad():
                outs.append(model(tensor(8, 256)))
        return outs

    activity = assert_same_as_paddle(scenario)
    assert "kept invalidating" in reasons(activity)
    assert len(entry_points(activity)) <= 9


def test_an_unsupported_op_leaves_the_other_layers_captured():
    activity = assert_same_as_paddle(
        lambda: differentiated(Tunable(), tensor(8, 256)), deny=["batch_norm"], strict=False
    )
    assert "batch_norm_: denied by FLAGS_bridge_deny, in Tunable.forward" in reasons(activity)


def test_tiny_layers_and_the_eager_flag_leave_paddle_alone():
    with bridged() as activity:
        differentiated(nn.Linear(4, 4), tensor(2, 4))
        assert "too little work" in reasons(activity)
        paddle.set_flags({"FLAGS_bridge_eager": False})
        differentiated(mlp(), tensor(8, 256))
        assert activity.engine_runs == 0
        paddle.set_flags({"FLAGS_bridge_eager": True})
        differentiated(mlp(), tensor(8, 256))


class Picky(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(512, 256)

    def forward(self, tokens):
        if tokens.ndim != 1:
            raise KeyError("one token a row")
        return self.embed(tokens)  # the user's line


@pytest.mark.parametrize(
    ("tokens", "error", "line"),
    [([[1, 2]], KeyError, "one token a row"), ([1, 999], ValueError, "self.embed(tokens)")],
)
def test_an_error_comes_from_the_users_own_line(tokens, error, line):
    model, good = Picky(), paddle.to_tensor([3, 4])
    with bridged() as activity:
        expected = differentiated(model, good)
        for _ in range(3):
            with pytest.raises(error) as caught:
                model(paddle.to_tensor(tokens))
            assert any(line in frame.line for frame in traceback.extract_tb(caught.tb))
            assert caught.value.__context__ is None
        runs = activity.engine_runs
        np.testing.assert_equal(differentiated(model, good), expected)
    assert activity.engine_runs == runs + 2


def test_capturing_leaves_the_interpreter_as_it_was():
    before = traceback.extract_stack, gc.get_threshold(), gc.isenabled()
    with bridged():
        differentiated(mlp(), tensor(8, 256))
    assert (traceback.extract_stack, gc.get_threshold(), gc.isenabled()) == before


def test_a_capture_dies_with_its_layer():
    with bridged():
        model = Tunable()
        differentiated(model, tensor(8, 256))
        references = [weakref.ref(model), weakref.ref(model.body[0].weight)]
        del model
        gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_memory_levels_off_under_varying_sizes():
    model, rng, levels = mlp(), np.random.default_rng(0), []
    with bridged(cache_mb=8):
        for _ in range(4):
            for batch, length in rng.integers(2, 24, (100, 2)):
                model(paddle.ones([batch, length, 256])).sum().backward()
            levels.append(resident_mb())
    assert levels[-1] - levels[1] < 16, levels  # the last 200 steps save 30 MB of activations


@pytest.mark.parametrize("workers", [0, 2])
def test_model_fit(workers):
    def scenario():
        rows = list(zip(tensor(40, 3, 8, 8).numpy(), labels(40).numpy()[:, None], strict=True))

        class Rows(paddle.io.Dataset):
            __getitem__, __len__ = staticmethod(rows.__getitem__), staticmethod(rows.__len__)

        model = paddle.Model(ConvNet())
        optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
        model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        options = {"batch_size": 16, "verbose": 0, "num_workers": workers}
        model.fit(Rows(), epochs=2, shuffle=False, **options)
        return model.evaluate(Rows(), **options), model.network.state_dict()

    assert set(entry_points(assert_same_as_paddle(scenario))) == {"dygraph", "optimizer.step"}
