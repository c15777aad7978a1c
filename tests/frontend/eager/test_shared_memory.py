"""Memory that can be reached without the barrier, and other threads and processes."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle.utils import cpp_extension, dlpack

from support.dygraph import ConvNet, assert_same_when_compiled, differentiated, mlp, tensor
from support.graphs import assert_close
from support.programs import bridged


def at_address(address):
    return np.ctypeslib.as_array((ctypes.c_float * 64).from_address(address))


def made_by_numpy(share):
    array = np.ones(64, "float32")
    return share(array), array


def made_by_paddle(share):
    x = paddle.ones([64]) * 1
    return x, share(x)


def zero_copy(array):
    return paddle.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)


SHARINGS = {
    "zero copy": lambda: made_by_numpy(zero_copy),
    "from DLPack": lambda: made_by_numpy(dlpack.from_dlpack),
    "to DLPack": lambda: made_by_paddle(np.from_dlpack),
    "a capsule": lambda: made_by_paddle(lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x))),
    "data_ptr": lambda: made_by_paddle(lambda x: at_address(x.data_ptr())),
    "asarray": lambda: made_by_paddle(lambda x: np.asarray(x.get_tensor())),
}


@pytest.mark.parametrize("sharing", SHARINGS.values(), ids=SHARINGS)
def test_both_sides_see_each_write_when_it_happens(sharing):
    def scenario():
        x, other = sharing()
        before = (x * 2).exp()
        if getattr(other, "flags", None) is None or other.flags.writeable:
            other[:] = 3
        after = (x * 2).exp()
        x.add_(after * 0 + 1)
        return np.array(other), before, after

    assert_same_when_compiled(scenario)


def test_saving_does_not_leave_the_weights_exposed(tmp_path):
    def scenario():
        model = mlp()
        paddle.save(model.state_dict(), str(tmp_path / "weights"))
        np.from_dlpack(model[0].weight.detach())
        with paddle.no_grad():
            return model[0].weight.scale_(2)

    assert "scale" in assert_same_when_compiled(scenario).offloaded


def test_a_pool_of_threads_shares_a_model():
    model, inputs = ConvNet().eval(), [tensor(8, 3, 24, 24, seed=seed) for seed in range(64)]

    def serve(x):
        with paddle.no_grad():
            return model(x).numpy()

    expected = list(map(serve, inputs))
    with bridged() as activity, ThreadPoolExecutor(6) as pool:
        assert_close(np.array(list(pool.map(serve, inputs))), np.array(expected))
    assert "another thread needs a tensor" not in activity.counted("flushes", "cause")


def test_pending_tensors_move_between_threads():
    def scenario():
        shared = tensor(64, 64)
        with ThreadPoolExecutor(1) as pool:
            mine = shared.tanh()
            theirs = pool.submit(lambda: mine * shared).result()
            shared.scale_(2)
            again = pool.submit(lambda: theirs + shared).result()
        return theirs, again + mine

    assert_same_when_compiled(scenario)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_sees_what_was_pending_while_another_thread_trains():
    stop, x = threading.Event(), tensor(256, 256)

    def train(model):
        while not stop.is_set():
            differentiated(model, tensor(8, 256))

    with bridged(), ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, mlp())
        try:
            for step in range(12):
                pending = (x + step).abs()
                if not (child := os.fork()):
                    is_right = np.allclose((pending * 2).numpy(), 2 * abs(x.numpy() + step))
                    os._exit(not is_right)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        training.result()


CUSTOM_OP = """
#include "paddle/extension.h"
// It keeps the address of a tensor across a call of Paddle's API that writes it.
std::vector<paddle::Tensor> twice(const paddle::Tensor& x) {
  paddle::Tensor sum = paddle::experimental::assign(x), out = paddle::empty_like(x);
  const float* from = sum.data<float>();
  paddle::experimental::add_(sum, x);
  std::copy_n(from, x.numel(), out.data<float>());
  return {out};
}
PD_BUILD_OP(twice).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(twice));
PD_BUILD_GRAD_OP(twice).Inputs({paddle::Grad("Out")}).Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(twice));
"""


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="the compiler would run under the sanitizer")
def test_a_custom_op_in_the_step(tmp_path):
    (source := tmp_path / "twice.cc").write_text(CUSTOM_OP)
    twice = cpp_extension.load(
        "twice", [str(source)], extra_cxx_cflags=["-O0"], build_directory=str(tmp_path)
    ).twice

    def scenario():
        model = mlp()
        model[1].register_forward_post_hook(lambda layer, inputs, out: twice(out))
        return differentiated(model, tensor(8, 256))

    assert "matmul_grad" in assert_same_when_compiled(scenario).offloaded
