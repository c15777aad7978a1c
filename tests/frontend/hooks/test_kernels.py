"""The kernels that the bridge adds to Paddle's table, which run whatever is not compiled."""

import numpy as np
import paddle
import pytest
from paddle.pir_utils import OldIrGuard

import paddle_bridge
from paddle_bridge.frontend.eager.host import suspended
from paddle_bridge.ir import DType
from support import dygraph
from support.graphs import HALF_STEPS, assert_close
from support.halves import HALVES, hard_to_round
from support.programs import Program, bridged
from support.serving import in_new_process


@pytest.fixture
def unrecorded():
    with paddle_bridge.enable(), suspended():
        yield


def test_they_exist_only_while_the_bridge_is_on():
    x = paddle.ones([4, 4], "bfloat16")
    table = paddle.base.core._get_registered_phi_kernels("function")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not registered"):
            x @ x
        with paddle_bridge.enable():
            assert (x @ x).astype("float32").numpy().min() == 4
    after = paddle.base.core._get_registered_phi_kernels("function")
    assert all(sorted(keys) == sorted(table.get(name, [])) for name, keys in after.items())


def test_a_pending_trace_still_has_them():
    x = paddle.ones([4, 4], "bfloat16")
    for _ in range(4):
        with paddle_bridge.enable(), dygraph.ignoring_costs():
            y = x @ x * 2
        assert y.astype("float32").numpy().min() == 8


def test_they_need_no_recorder_and_do_not_hide_a_late_one():
    """Even after `disable()`, the gradient of a recorded LSTM has to pass through the recorder."""
    script = """
        from support import dygraph

        x = paddle.ones([4, 4], "bfloat16")
        x.stop_gradient = False
        paddle.einsum("ij,jk->ik", x, x).backward()
        assert x.grad.astype("float32").numpy().min() == 8

        paddle_bridge.disable()
        lstm, x = nn.LSTM(16, 16), dygraph.tensor(4, 8, 16)
        lstm(x)[0].backward()
        expected = dygraph.gradients(lstm)[0]
        with paddle_bridge.enable(eager=True), dygraph.ignoring_costs():
            for _ in range(4):
                (y := lstm(x)[0]).numpy()
        y.backward()
        np.testing.assert_allclose(dygraph.gradients(lstm)[0], expected, 1e-4, 1e-4)
    """
    in_new_process(script, FLAGS_bridge_eager="0")


@pytest.mark.parametrize("half", HALF_STEPS)
def test_a_recurrent_layer_can_be_made_in_a_half_type(half):
    """Its constructor moves all parameters into one buffer."""

    def results(dtype):
        paddle.set_default_dtype(dtype)
        try:
            lstm = paddle.nn.LSTM(16, 8)
        finally:
            paddle.set_default_dtype("float32")
        for seed, each in enumerate(lstm.parameters()):
            each.set_value((dygraph.tensor(*each.shape, seed=seed) / 4).astype(half).astype(dtype))
        x = dygraph.tensor(2, 3, 16).astype(half).astype(dtype)
        for _ in range(4):
            (y := lstm(x)[0]).backward()
            yield [each.astype("float32").numpy() for each in (y, lstm.weight_ih_l0.grad)]
            lstm.clear_gradients(False)

    expected = next(results("float32"))
    with bridged(), dygraph.ignoring_costs():
        for actual in results(half):
            for ours, theirs in zip(actual, expected, strict=True):
                assert_close(ours, theirs, 2 * HALF_STEPS[half])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_they_round_as_compiled_code_does(dtype, unrecorded):
    """An optimizer rounds its master weights, and a step of length 0 leaves those as they are."""
    master = paddle.to_tensor(wide := hard_to_round(dtype))
    weight, zeros = (paddle.zeros(wide.shape, dtype.name) for _ in range(2))
    paddle._C_ops.sgd_(weight, paddle.zeros([1]), zeros, master, True)
    expected = DType.float32.array(dtype.array(wide))
    for result in (weight, weight.flip(0).flip(0)):
        np.testing.assert_array_equal(
            DType.float32.array(result.numpy().view(dtype.numpy)), expected
        )


@pytest.mark.parametrize("half", HALF_STEPS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [(), (3,), (2, 5)], ids=str)
def test_a_large_weight_is_widened_in_blocks(half, transposed, rows, unrecorded):
    x, weight = dygraph.tensor(*rows, 301).astype(half), dygraph.tensor(301, 515).astype(half)
    product = paddle.matmul(
        x, weight.T.contiguous() if transposed else weight, transpose_y=transposed
    )
    expected = x.astype("float32") @ weight.astype("float32")
    assert_close(product.astype("float32").numpy(), expected.numpy(), HALF_STEPS[half] / 2)


def test_a_product_of_two_types_is_an_error(unrecorded):
    with pytest.raises(ValueError, match="cannot multiply float16 by bfloat16"):
        paddle.matmul(paddle.ones([2, 2], "float16"), paddle.ones([2, 2], "bfloat16"))


def test_a_long_sum_does_not_stop_growing(unrecorded):
    """Paddle's own kernel stops at 256, beside which 1 is too small for bfloat16."""
    table = paddle.zeros([2, 4], "bfloat16")
    table.stop_gradient = False
    paddle.nn.functional.embedding(paddle.zeros([1024], "int64"), table).backward()
    assert table.grad.astype("float32").numpy()[:, 0].tolist() == [1024, 0]


def test_results_keep_their_type_in_the_old_ir():
    def build(x):
        return paddle.nn.functional.silu(paddle.nn.functional.linear(x, x))

    x = np.linspace(-1, 1, 16).reshape(4, 4).astype("float16")
    with OldIrGuard():
        [expected] = Program(build, {"x": x.astype("float32")}).start().run()
        with paddle_bridge.enable(deny="matmul,silu"):
            assert_close(*Program(build, {"x": x}).start().run(), expected.astype("float16"))
