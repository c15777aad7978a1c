"""What must hold from one run to the next."""

import threading
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_bridge
from paddle_bridge.backends.backend import Backend
from support.graphs import assert_close
from support.memory import resident_mb
from support.models import batch, classifier, small_convnet
from support.programs import Activity, Program, bridged, static_mode


@pytest.fixture(scope="module")
def training():
    return classifier(small_convnet, batch(8, 3, 8, 8))


@pytest.fixture(scope="module")
def residual():
    def build(x):
        middle = nn.Conv2D(3, 3, 3, padding=1)(x)
        return nn.functional.relu(middle + x), middle.transpose([0, 2, 1, 3])

    def open_sizes():
        return build(paddle.static.data("x", [-1, 3, -1, -1]))

    return Program(open_sizes, {})


def image(*sizes):
    return batch(sizes[0], 3, *sizes[1:])["x"]


def test_a_smaller_last_batch_compiles_nothing(training):
    batches = [batch(n, 3, 8, 8) for n in (8, 5, 1, 8)]
    stock = training.start()
    with bridged():
        session = training.start()
        losses = [session.run(**batches[0])[0]]
        with mock.patch.object(Backend, "compile", side_effect=AssertionError):
            losses += [session.run(**each)[0] for each in batches[1:]]
    assert_close(np.array(losses), np.array([stock.run(**each)[0] for each in batches]))


def test_results_do_not_depend_on_history(residual):
    images = [image(1, 4, 23), image(12, 3, 3), image(1, 4, 23), image(2, 1, 1)] * 3
    originals, stock = [x.copy() for x in images], residual.start()
    with bridged():
        session = residual.start()
        results = [session.run(x=x) for x in images]
    for x, original, result in zip(images, originals, results, strict=True):
        np.testing.assert_array_equal(x, original)
        for pair in zip(result, stock.run(x=x), strict=True):
            assert_close(*pair)


def test_strided_feeds(residual):
    x = np.broadcast_to(image(1, 9, 12), (2, 3, 9, 12)).transpose(0, 1, 3, 2)[:, :, ::2]
    expected = residual.start().run(x=x.copy())
    with bridged():
        assert_close(residual.start().run(x=x)[0], expected[0])


def test_the_same_bits_on_every_run(training):
    def weights():
        session = training.start()
        for _ in range(3):
            session.run(**batch(300, 3, 8, 8))
        return session.state()

    with bridged():
        np.testing.assert_equal(weights(), weights())


def test_models_with_the_same_names_are_independent(training):
    def interleaved():
        sessions = [training.start(seed) for seed in (1, 2)]
        return np.array([session.run()[0] for session in sessions * 3])

    expected = interleaved()
    with bridged():
        assert_close(interleaved(), expected)


def test_overwritten_weights_are_used(residual):
    def run():
        session = residual.start()
        session.run(x=image(2, 5, 5))
        for name, value in session.state().items():
            session.scope.find_var(name).get_tensor().set(1 - value, paddle.CPUPlace())
        return session.run(x=image(2, 5, 5))[0]

    expected = run()
    with bridged():
        assert_close(run(), expected)


def test_a_program_that_changes_is_compiled_again():
    program = Program(lambda x: x * 2, {"x": np.ones(3, "float32")})
    with bridged():
        session = program.start()
        assert session.run()[0].tolist() == [2, 2, 2]
        with static_mode(), paddle.static.program_guard(program.main):
            paddle._C_ops.scale_(program.fetches[0], 3.0, 1.0, False)
        assert session.run()[0].tolist() == [9, 9, 9]
        program.main.global_block().ops[-1].set_bool_attr("bias_after_scale", True)
        assert session.run()[0].tolist() == [7, 7, 7]


def test_a_change_of_operand_inside_a_branch_is_noticed():
    def build(x, y):
        return paddle.static.nn.cond(x.sum() > 0, lambda: x * x + x, lambda: x - y)

    program = Program(build, {"x": np.full(10**5, 2, "float32"), "y": np.full(10**5, 5, "float32")})
    ops = program.main.global_block().ops
    [branch] = (op.as_if_op().true_block() for op in ops if op.name() == "pd_op.if")
    with bridged(strict=False):
        session = program.start()
        assert set(session.run()[0]) == {6}
        branch.ops[0].operand(1).set_source(ops[1].result(0))
        assert set(session.run()[0]) == {12}


def test_a_clone_for_testing_uses_the_running_statistics():
    def build(x):
        out = nn.BatchNorm2D(3)(x)
        build.test = paddle.static.default_main_program().clone()
        build.test.set_is_test_attr()
        return out

    program = Program(build, {"x": image(4, 5, 5) + 2})

    def run():
        session = program.start()
        session.run()
        with session.active():
            out = build.test.global_block().ops[-1].result(0)
            return session.executor.run(build.test, program.feed, [out])[0]

    expected = run()
    with bridged():
        assert_close(run(), expected)


def test_switching_the_bridge_between_steps(training):
    stock, session, activity = training.start(), training.start(), Activity()
    for turn_on in (paddle_bridge.enable, lambda: paddle.set_flags({"FLAGS_use_bridge": "on"})):
        expected = np.array([stock.run()[0], stock.run()[0]])
        turn_on()
        assert paddle.get_flags(["FLAGS_use_bridge", "FLAGS_check_nan_inf"])["FLAGS_use_bridge"]
        first = session.run()[0]
        paddle_bridge.disable()
        assert_close(np.array([first, session.run()[0]]), expected)
    assert (activity.engine_runs, len(activity.programs)) == (2, 1)


def test_a_program_outlives_the_thread_that_compiled_it(training):
    stock = training.start()
    expected = [stock.run()[0] for _ in range(2)][1]
    with bridged():
        session = training.start()

        def first_step():
            with paddle.base.framework._dygraph_guard(None):  # a new thread starts in dygraph mode
                session.run()

        thread = threading.Thread(target=first_step)
        thread.start()
        thread.join()
        assert_close(session.run()[0], expected)


def test_memory_levels_off_under_new_sizes(residual):
    with bridged():
        session = residual.start()
        for width in range(2000, 0, -1):
            session.run(x=np.ones((1, 3, 2, width), "float32"))
            if width == 500:
                early = resident_mb()
    assert resident_mb() - early < 20


def test_memory_returns_when_programs_are_dropped():
    program = Program(
        lambda x: paddle.matmul(x, x, transpose_y=True).sum(), {"x": np.ones((2048, 2), "f")}
    )
    with bridged():
        for count in range(60):
            program.start().run()
            if count == 5:
                early = resident_mb()
    assert resident_mb() - early < 30  # each needs 16 MB


def test_fetching_the_middle_of_a_fusable_chain_changes_nothing():
    def build(x):
        middle = nn.Linear(8, 20)(x.reshape([0, -1, 8]))
        spread = nn.Conv2DTranspose(3, 5, 2, stride=2)(x)
        norm = nn.BatchNorm2D(5, use_global_stats=True)
        return nn.functional.swish(middle), nn.functional.relu(norm(spread)), middle, spread

    program = Program(build, {"x": image(2, 8, 8)})
    expected = program.start().run()
    for count in (4, 2):
        program.fetches = program.fetches[:count]
        with bridged():
            for pair in zip(program.start().run(), expected[:count], strict=True):
                assert_close(*pair)
