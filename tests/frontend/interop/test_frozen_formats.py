"""Frozen weights in half types, under int8 and as weight-only codes, in each entry point."""

import contextlib
import itertools

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn.quant import weight_only_linear, weight_quantize
from paddle.static import InputSpec

from paddle_bridge.frontend.interop import freezing
from support.dygraph import ignoring_costs
from support.programs import bridged, static_mode

TERMS, COLUMNS = 128, 32
X = np.eye(TERMS, dtype="float32")[:8]  # whose product is the weight's first rows, as they are read
ENTRY_POINTS = ["dygraph", "to_static", "jit.load", "Executor"]

_unique = itertools.count(300)


@pytest.fixture(autouse=True)
def freezing_at_once(monkeypatch):
    monkeypatch.setattr(freezing, "BYTES_WORTH_COMPILING", 0)
    monkeypatch.setattr(freezing, "PATIENCE_IF_TRAINED", 2)
    monkeypatch.setattr(freezing, "BACKOFF", 1)
    with ignoring_costs():
        yield


def afresh(**options):
    """Turns the bridge on with settings of its own, so that no other test's code is reused."""
    return bridged(cache_mb=next(_unique), **options)


def matrix(seed):
    """Returns numbers that both half types hold exactly, and that 8-bit codes do not."""
    steps = np.random.default_rng(seed).integers(-255, 256, (TERMS, COLUMNS))
    steps[63::64] = 255  # so all groups have the same scale
    return steps.astype("float32") / 256


def parameter(tensor):
    made = paddle.create_parameter(
        tensor.shape, tensor.dtype, default_initializer=nn.initializer.Constant(0)
    )
    made.set_value(tensor)
    made.stop_gradient = not tensor.is_floating_point()
    return made


def prepared(x, dtype):
    """Returns X in several steps, as a trace counts as inference if few of its results live."""
    return x.abs().sqrt().square().astype(dtype)


class Product(nn.Layer):
    def __init__(self, dtype="float32", multiply=paddle.matmul):
        super().__init__()
        self.weight, self.multiply = parameter(paddle.to_tensor(matrix(0)).astype(dtype)), multiply

    def forward(self, x):
        return self.multiply(prepared(x, self.weight.dtype), self.weight).astype("float32")


class WeightOnly(nn.Layer):
    def __init__(self, dtype, bits, arch):
        super().__init__()
        self.bits, self.arch = bits, arch
        self.codes, self.scales = map(parameter, self.quantised(matrix(0), dtype))

    def quantised(self, weight, dtype):
        weight = paddle.to_tensor(weight).astype(dtype)
        return weight_quantize(weight, f"weight_only_{self.bits}", self.arch, 64)

    def forward(self, x):
        x = prepared(x, self.scales.dtype)
        y = weight_only_linear(x, self.codes, None, self.scales, self.bits, self.arch, 64)
        return y.astype("float32")


@contextlib.contextmanager
def entered(entry_point, model, folder):
    """Yields a function that runs the model on X, and one that overwrites a parameter."""
    if entry_point in ("jit.load", "Executor"):
        paddle.jit.save(model, path := str(folder / "net"), [InputSpec(X.shape)])
    if entry_point == "Executor":
        with static_mode(), paddle.static.scope_guard(scope := paddle.static.Scope()):
            executor = paddle.static.Executor()
            program, [name], fetches = paddle.static.load_inference_model(path, executor)
            yield (
                lambda: executor.run(program, {name: X}, fetches)[0],
                lambda old, new: scope.find_var(old.name).get_tensor().set(new, paddle.CPUPlace()),
            )
        return
    if entry_point != "dygraph":
        is_static = entry_point == "to_static"
        model = paddle.jit.to_static(model, full_graph=True) if is_static else paddle.jit.load(path)
    model.eval()

    def overwrite(old, new):
        [same] = (each for each in model.parameters() if each.shape == old.shape)
        same.set_value(new)

    with paddle.no_grad():
        yield lambda: model(paddle.to_tensor(X)).numpy(), overwrite


def once_frozen(run):
    return [run() for _ in range(6)][-1]


def formats(activity):
    kernels = (kernel for segment in activity.segments for kernel in segment["kernels"])
    return {kernel["implementation"] for kernel in kernels if kernel["kernel"] == "layer"}


def error(actual, weight):
    return np.abs(actual - weight[: len(X)]).max()


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("bfloat16", "fp32"), ("float16", "fp32"), ("float32", "int8"), ("bfloat16", "int8")],
)
def test_a_weight_keeps_its_format_and_can_be_overwritten(entry_point, dtype, precision, tmp_path):
    is_int8 = precision == "int8"
    most = 1 / 254 + (dtype == "bfloat16") / 512 if is_int8 else 0
    with afresh(precision=precision) as activity:
        model, new = Product(dtype), paddle.to_tensor(matrix(1)).astype(dtype).numpy()
        with entered(entry_point, model, tmp_path) as (run, overwrite):
            assert most / 8 <= error(once_frozen(run), matrix(0)) <= most
            assert formats(activity) == {"int8" if is_int8 else dtype}
            overwrite(model.weight, new)
            assert error(run(), matrix(1)) <= most
            assert most / 8 <= error(once_frozen(run), matrix(1)) <= most


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("dtype", "bits", "arch"), [("float32", "int8", 70), ("bfloat16", "int4", 80)]
)
def test_codes_are_packed_and_can_be_overwritten(entry_point, dtype, bits, arch, tmp_path):
    with afresh() as activity:
        model = WeightOnly(dtype, bits, arch)
        codes, scales = (each.numpy() for each in model.quantised(matrix(1) * 4, dtype))
        most = 1 / 254 if bits == "int8" else 1 / 14 + 1 / 128
        with entered(entry_point, model, tmp_path) as (run, overwrite):
            first = run()
            assert error(first, matrix(0)) <= most
            np.testing.assert_array_equal(once_frozen(run), first)
            assert formats(activity) == {bits}
            overwrite(model.codes, codes)
            assert error(run(), matrix(1)) <= most
            once_frozen(run)
            overwrite(model.scales, scales)
            assert error(run(), matrix(1) * 4) <= 4 * most


PRODUCTS = {
    "matmul": paddle.matmul,
    "addmm": lambda x, weight: paddle.addmm(x[:, :COLUMNS] * 0, x, weight),
    "a computed weight": lambda x, weight: x @ weight.maximum(weight),
}


@pytest.mark.parametrize("entry_point", ["dygraph", "to_static"])
@pytest.mark.parametrize(
    ("product", "dtype", "method"),
    [
        ("matmul", "bfloat16", "SGD"),
        ("addmm", "float32", "SGD"),
        ("a computed weight", "float32", "NAdam"),  # which has no translator
    ],
)
def test_int8_leaves_a_trained_weight_exact(entry_point, product, dtype, method):
    with afresh(precision="int8"):
        trained, other = Product(dtype, PRODUCTS[product]), Product(dtype)
        optimizer = getattr(paddle.optimizer, method)(0.0, parameters=trained.parameters())
        if entry_point == "to_static":
            trained = paddle.jit.to_static(trained, full_graph=True)

        def step():
            trained(paddle.to_tensor(X)).sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        @paddle.no_grad()
        def evaluate():
            x = paddle.to_tensor(X)
            return [each.numpy() for each in (trained(x), other(x))]

        for _ in range(2):
            step()
            exact, rounded = once_frozen(evaluate)
            assert error(exact, matrix(0)) == 0 < error(rounded, matrix(0))


def test_int8_leaves_a_weight_exact_that_the_executor_has_trained():
    with afresh(precision="int8"), static_mode():
        with paddle.static.program_guard(
            train := paddle.static.Program(), start := paddle.static.Program()
        ):
            initial = nn.initializer.Assign(matrix(0))
            y = nn.Linear(TERMS, COLUMNS, initial, False)(paddle.static.data("x", X.shape))
            test = train.clone()
            paddle.optimizer.SGD(0.0).minimize(y.mean())
        fetch = test.global_block().ops[-1].result(0)
        with paddle.static.scope_guard(paddle.static.Scope()):
            (executor := paddle.static.Executor()).run(start)
            assert error(once_frozen(lambda: executor.run(test, {"x": X}, fetch)[0]), matrix(0)) > 0
            for _ in range(2):
                assert error(executor.run(train, {"x": X}, y)[0], matrix(0)) == 0
                actual = once_frozen(lambda: executor.run(test, {"x": X}, fetch)[0])
                assert error(actual, matrix(0)) == 0
