"""Whole programs in the old IR: training, reused names, and what must stay with Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn, static
from paddle.nn import functional as F
from paddle.static.nn.control_flow import ConditionalBlock

from support.graphs import assert_close
from support.models import batch, small_convnet
from support.old_ir import check, history, mean, op, with_gradients
from support.programs import Program, bridged, static_mode, with_broken_compiler

X = {"x": np.random.default_rng(0).standard_normal((6, 4, 200), "float32")}
IMAGES = [batch(size, 3, 8, 8, seed=size) for size in (4, 7, 4)]


def classifier(model, optimizer=lambda: paddle.optimizer.Momentum(0.01), feed=IMAGES[0]):
    def build(x, y):
        logits, labels = model(x), y.unsqueeze(1)
        loss = F.cross_entropy(logits, labels)
        accuracy = static.accuracy(logits, labels)
        optimizer().minimize(loss)
        return loss, accuracy

    return Program(build, feed, dynamic=True)


def fluid_convnet(x):
    x = static.nn.batch_norm(static.nn.conv2d(x, 4, 3, act="relu"))
    x = F.max_pool2d(x, 2).transpose([0, 2, 3, 1]).reshape([-1, 36])
    return static.nn.fc(static.nn.layer_norm(static.nn.fc(x, 16, activation="tanh")), 10)


def mlp(x):
    return static.nn.fc(static.nn.fc(x, 16, activation="relu"), 10)


def assert_one_segment(activity):
    assert (len(activity.programs), len(activity.segments), activity.fallbacks) == (1, 1, [])


@pytest.mark.parametrize("model", [fluid_convnet, lambda x: small_convnet()(x)])
def test_a_training_step_is_one_segment(model):
    assert_one_segment(check(classifier(model), IMAGES))


OPTIMIZERS = {
    "sgd": lambda: paddle.optimizer.SGD(paddle.optimizer.lr.StepDecay(0.1, 1), weight_decay=0.1),
    "momentum": lambda: paddle.optimizer.Momentum(0.01, use_nesterov=True, weight_decay=0.1),
    "adam": lambda: paddle.optimizer.Adam(0.01, epsilon=1e-3),
    "adamw": lambda: paddle.optimizer.AdamW(0.01, epsilon=1e-3),
    "adagrad": lambda: paddle.optimizer.Adagrad(0.01, epsilon=1e-3),
    "adadelta": lambda: paddle.optimizer.Adadelta(0.5),
    "adamax": lambda: paddle.optimizer.Adamax(0.01, epsilon=1e-3),
    "lamb": lambda: paddle.optimizer.Lamb(0.01, epsilon=1e-3),
    "rmsprop": lambda: paddle.optimizer.RMSProp(0.01, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    activity = check(classifier(mlp, OPTIMIZERS[name]), IMAGES)
    assert_one_segment(activity)
    assert name in activity.offloaded


def test_an_lstm_over_embeddings():
    def model(words):
        states = nn.LSTM(8, 6, 2)(nn.Embedding(20, 8)(words))[0]
        return static.nn.fc(states, 10)

    feed = IMAGES[0] | {"x": np.random.default_rng(0).integers(0, 20, (4, 5))}
    assert_one_segment(check(classifier(model, feed=feed), [{}, {}]))


def test_a_compiled_program_and_a_test_clone():
    program = classifier(fluid_convnet)
    with static_mode():
        training, program.main = program.main, program.main.clone(for_test=True)
    assert_one_segment(check(program, IMAGES))
    program.main = training
    expected, session = program.start().run(), program.start()
    program.main = static.CompiledProgram(training)
    with bridged() as activity:
        assert_close(session.run()[0], expected[0])
    assert_one_segment(activity)


@pytest.mark.parametrize(
    "denied", ["reshape", "reshape_grad", "transpose_grad", "batch_norm_grad", "momentum", "add"]
)
def test_any_op_may_stay_with_paddle(denied):
    activity = check(classifier(fluid_convnet), IMAGES, strict=False, deny=denied)
    assert denied in dict(activity.fallbacks)


@pytest.mark.parametrize("denied", ["", "scale", "sin", "reshape", "add"])
def test_a_reused_name_keeps_the_order_of_its_writes(denied):
    def build(x):
        a = op("sin", {"X": op("cos", {"X": x})})
        first = op("exp", {"X": a})
        op("scale", {"X": x}, {"Out": a}, scale=3.0)
        op("elementwise_add", {"X": a, "Y": first}, {"Out": a})
        op("scale", {"X": first}, {"Out": x}, bias=1.0)
        return a, first, x

    before = X["x"].copy()
    check(Program(build, X, dynamic=True), [{}, {}], strict=False, deny=denied)
    np.testing.assert_array_equal(X["x"], before)


def test_python_indexing_and_axes_that_are_tensors():
    def build(x):
        y = static.setitem(op("exp", {"X": x}), (slice(1, 3), 2), 5.0)
        return paddle.mean(y[1:, 2], axis=paddle.full([1], 1, "int64")), y

    assert "set_value" in check(Program(build, X), strict=False).offloaded


def test_a_counter_persists():
    def build():
        counter = static.create_global_var([1], 2**40, "int64", persistable=True)
        return op("increment", {"X": counter}, {"Out": counter}, step=3.0)

    session = Program(build, {}).start()
    with bridged():
        assert [session.run()[0].item() - 2**40 for _ in range(3)] == [3, 6, 9]


def test_a_program_may_have_no_inputs():
    """The constant is also one that float32 cannot hold."""
    check(Program(lambda: op("assign", {"X": paddle.full([3], 2**40 + 1, "int64")}), {}))


def test_a_loop_stays_with_paddle_between_segments():
    def build(x):
        def body(i, total):
            return [i + 1, op("sin", {"X": total}) + x]

        start = [paddle.zeros([1], "int64"), op("exp", {"X": x})]
        return op("cos", {"X": static.nn.while_loop(lambda i, _: i < 3, body, start)[1]})

    activity = check(Program(build, X), [{}, {}], strict=False)
    assert dict(activity.fallbacks)["while"] == "control flow stays with Paddle"
    assert {"exp", "cos", "sin"} <= set(activity.offloaded)


def wave(x):
    return op("tanh", {"X": op("sin", {"X": x}) + x})


def repeat(times, step, start):
    carried = [paddle.zeros([1], "int64"), start]
    return static.nn.while_loop(lambda i, _: i < times, lambda i, y: [i + 1, step(y)], carried)[1]


def branch(x, positive, otherwise):
    """Paddle's `cond` no longer builds a second branch in the old IR."""
    result = op("assign", {"X": x})
    for holds, then in ((mean(x) > 0, positive), (mean(x) <= 0, otherwise)):
        with ConditionalBlock([holds], is_scalar_condition=True).block():
            op("assign", {"X": then(x)}, {"Out": result})
    return result


def yielded_twice(x):
    """Overwrites one of two variables that were assigned one tensor, which copies it in this IR."""

    def step(i, a, b):
        op("scale", {"X": a}, {"Out": a}, scale=0.5, bias=1.0)
        return [i + 1, *[wave(wave(a) + b)] * 2]

    start = [paddle.zeros([1], "int64"), x + 1, x + 2]
    return static.nn.while_loop(lambda i, *_: i < 3, step, start)[2]


CONTROL_FLOW = {
    "a tensor yielded twice": yielded_twice,
    "loop": lambda x: repeat(3, wave, x + 1),
    "no turns": lambda x: repeat(0, wave, x + 1),
    "branches": lambda x: branch(x, wave, lambda x: wave(-x) * 2),
    "branches in a loop": lambda x: repeat(4, lambda y: branch(y, lambda z: -wave(z), wave), x * 2),
    "loop in a loop": lambda x: repeat(2, lambda y: repeat(3, wave, y - x), x + 1),
    "a growing tensor": lambda x: repeat(3, lambda y: wave(paddle.concat([y, x])), x + 1),
    "weights": lambda x: repeat(3, lambda y: wave(static.nn.fc(y, 200, 2)), x + 1),
}


@pytest.mark.parametrize("build", CONTROL_FLOW.values(), ids=CONTROL_FLOW)
def test_bodies_of_control_flow_are_offloaded(build):
    feeds = [{"x": X["x"] + 1}, {"x": X["x"][:3] - 1}, {"x": X["x"] - 2}]
    activity = check(Program(build, X, dynamic=True), feeds, strict=False)
    assert "tanh" in activity.offloaded
    assert "tanh" not in dict(activity.fallbacks)


def test_a_body_that_is_differentiated_stays_with_paddle():
    program = with_gradients(lambda x: branch(wave(x), wave, lambda x: wave(-x)), X)
    activity = check(program, [{"x": X["x"] + 1}, {"x": X["x"] - 1}], strict=False)
    assert ("tanh", "inside conditional_block") in activity.fallbacks
    assert "tanh_grad" in activity.offloaded


def test_a_step_that_is_taken_only_in_a_branch():
    def build(x):
        loss = mean(wave(static.nn.fc(wave(x), 200, 2).reshape([-1, 100])))
        static.nn.cond(mean(x) > 0, lambda: paddle.optimizer.Momentum(0.1).minimize(loss) and None)
        return loss

    feeds = [{"x": X["x"] + shift} for shift in (1, -1, 1, 1)]
    activity = check(Program(build, X), feeds, strict=False)
    assert ("momentum", "inside conditional_block_grad") in activity.fallbacks


def test_a_gradient_whose_forward_op_is_outside_its_block():
    def build(x):
        flat = op("reshape2", {"X": x}, "Out XShape", shape=[-1, 800])

        def back(_):
            block, dy = static.default_main_program().current_block(), wave(flat)
            dx = block.create_var(dtype="float32", shape=x.shape)
            gradient = block.desc.append_op()  # Python has no prototype of a gradient op
            gradient.set_type("reshape2_grad")
            gradient.set_input("XShape", flat.op.output("XShape"))
            gradient.set_input("Out@GRAD", [dy.name])
            gradient.set_output("X@GRAD", [dx.name])
            block._sync_with_cpp()
            return wave(dx)

        return branch(x, back, back)

    activity = check(Program(build, X), strict=False)
    assert ("reshape_grad", "its forward op is in another block") in activity.fallbacks


def test_lod_tensors_stay_with_paddle():
    def build():
        words = static.data("words", [-1, 3000], "float32", lod_level=1)
        pooled = op("sequence_pool", {"X": op("sin", {"X": words})}, "Out MaxIndex", pooltype="SUM")
        return op("exp", {"X": op("cos", {"X": op("tanh", {"X": pooled})})})

    words = paddle.base.create_lod_tensor(
        np.ones((5, 3000), "float32"), [[2, 3]], paddle.CPUPlace()
    )
    activity = check(Program(build, {}), [{"words": words}], strict=False)
    assert dict(activity.fallbacks)["sin"] == "an operand is a LoD tensor"


def test_sparse_gradients_stay_with_paddle():
    feed = IMAGES[0] | {"x": np.arange(20).reshape(4, 5) % 7}
    program = classifier(lambda x: mlp(nn.Embedding(9, 8, sparse=True)(x)), feed=feed)
    activity = check(program, [{}, {}], strict=False)
    assert "not a dense tensor" in dict(activity.fallbacks)["embedding_grad"]


@pytest.mark.parametrize("attribute", [{"Scale_out": 2.0}, {"of_the_future": 1}])
def test_an_attribute_that_is_not_understood_is_a_reason(attribute):
    def build(x):
        total = op("elementwise_add", {"X": x, "Y": x})
        [(name, value)] = attribute.items()
        total.op.desc._set_attr(name, value)
        return op("sin", {"X": total})

    activity = check(Program(build, X), strict=False)
    assert next(iter(attribute)).lower() in dict(activity.fallbacks)["add"]


def test_paddles_onednn_kernels_do_not_feed_the_engine():
    def build(x):
        weight = static.create_parameter([16, 16, 3, 3], "float32")
        image = op("conv2d", {"Input": x, "Filter": weight}, "Output", use_mkldnn=True)
        return op("sin", {"X": image})

    feed = {"x": batch(2, 16, 20, 20)["x"]}
    check(Program(build, feed), strict=False, deny="conv2d")


@pytest.mark.parametrize("flag", ["use_mkldnn", "use_onednn"])
def test_batch_norm_may_ask_for_onednn(flag):
    def model(x):
        normalized = static.nn.batch_norm(static.nn.conv2d(x, 4, 3, bias_attr=False))
        normalized.op.desc._set_attr(flag, True)
        return mlp(normalized)

    program = classifier(model)
    with bridged() as activity:
        actual = history(program, IMAGES)
    assert {"onednn.batch_norm", "onednn.batch_norm_grad"} <= set(activity.kernels)
    for each in program.main.global_block().ops:
        if each.has_attr(flag):
            each.desc._set_attr(flag, False)
    for pair in zip(actual, history(program, IMAGES), strict=True):
        assert_close(*pair)


def test_a_saved_model_runs(tmp_path):
    program = Program(fluid_convnet, {"x": IMAGES[0]["x"]}, dynamic=True)
    session, path = program.start(), str(tmp_path / "model")
    with session.active():
        x = program.main.global_block().var("x")
        static.save_inference_model(
            path, x, program.fetches, session.executor, program=program.main
        )
        program.main, _, program.fetches = static.load_inference_model(path, session.executor)
    [expected] = session.run()
    with bridged() as activity:
        assert_close(session.run()[0], expected)
    assert_one_segment(activity)


def test_dropout_has_paddles_mask_both_ways():
    def network(x):
        return op("dropout", {"X": x}, "Out Mask", dropout_prob=0.25)

    expected, _ = with_gradients(network, X).start().run()
    with bridged():
        out, gradient = with_gradients(network, X).start().run()
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_allclose(gradient, np.where(out == 0, 0, np.cos(X["x"])), atol=1e-6)


def test_a_label_out_of_range_is_an_error():
    def build(x, y):
        return mean(op("cross_entropy", {"X": F.softmax(x), "Label": y.unsqueeze(1)}, "Y"))

    session = Program(build, batch(2, 10)).start()
    with bridged(), pytest.raises(ValueError, match="but got 10"):
        session.run()
        session.run(y=np.array([1, 10]))


def test_after_a_fault_at_a_later_size_paddles_ops_take_over():
    def build(x, y):
        hidden = paddle.static.nn.fc((x + y).reshape([-1, 2]), 3)
        loss = mean(op("sin", {"X": hidden}))
        paddle.optimizer.Momentum(0.1).minimize(loss)
        return loss

    ones = np.ones((3, 4), "float32")
    program, feeds = Program(build, {"x": ones, "y": ones}, True), [{}, {"y": ones[:1]}] * 2
    expected = history(program, feeds)[:4]
    with bridged(strict=False) as activity:
        session = program.start()
        actual = session.run()
        with with_broken_compiler():
            actual += [session.run(**feed)[0] for feed in feeds[1:]]
    assert_close(np.array(actual), np.array(expected))
    assert activity.engine_runs == 2


def test_check_nan_inf_sees_every_op(checking_nan_inf):
    program = Program(lambda x: op("relu", {"X": op("log", {"X": x})}), {"x": np.float32([-1, 2])})
    with bridged():
        (session := program.start()).run()
        with checking_nan_inf(), pytest.raises(Exception, match="NAN or INF"):
            session.run()
