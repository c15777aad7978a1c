"""Models from Paddle's own quantisers, against its kernels run op by op."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import inference, nn, quantization
from paddle.pir_utils import OldIrGuard
from paddle.quantization.observers import AbsmaxObserver
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle.static.quantization import PostTrainingQuantization

import paddle_bridge
from support.programs import bridged
from support.serving import (
    Net,
    batch_norm,
    configured,
    create,
    in_new_process,
    normal,
    paddle_alone,
    run,
    save,
)

CALIBRATION, X = normal(4, 3, 8, 8), normal(2, 3, 8, 8)
SPEC = [paddle.static.InputSpec([-1, 3, -1, -1], "float32", "x")]
# Paddle's quantisers use what Paddle and NumPy have deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Model(nn.Layer):
    """It has three layers for the integer kernel, and a depthwise one."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.stem, self.norm = nn.Conv2D(3, 16, 3, padding=1), batch_norm(16)
        self.conv = nn.Conv2D(16, 16, 3, padding=1)
        self.depthwise = nn.Conv2D(16, 16, 3, groups=16)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = nn.functional.relu(self.norm(self.stem(x)))
        x = self.depthwise(nn.functional.hardswish(self.conv(x) + x) * 1.5)
        return self.head(x.flatten(2).transpose([0, 2, 1]))


class Samples(paddle.io.Dataset):
    def __len__(self):
        return len(CALIBRATION)

    def __getitem__(self, index):
        return {"x": CALIBRATION[index]}


def files_in(folder):
    [program] = [*folder.glob("model.json"), *folder.glob("model.pdmodel")]
    return program, folder / "model.pdiparams"


def post_training(folder, edit=lambda program, scope: None, **options):
    with OldIrGuard():
        paddle.disable_static()
        paddle.jit.save(Model().eval(), str(folder / "float" / "model"), SPEC)
        paddle.enable_static()
        with paddle.static.scope_guard(scope := paddle.static.Scope()):
            quantizer = PostTrainingQuantization(
                paddle.static.Executor(),
                str(folder / "float"),
                model_filename="model.pdmodel",
                params_filename="model.pdiparams",
                data_loader=paddle.io.DataLoader(Samples(), batch_size=4),
                algo="abs_max",
                **options,
            )
            edit(quantizer.quantize(), scope)
            quantizer.save_quantized_model(str(folder))
        paddle.disable_static()
    return files_in(folder)


def op_by_op(files, x):
    config = configured(*files, onednn=False)
    config.switch_ir_optim(False)
    with paddle_alone():
        return run(inference.create_predictor(config), x)[0]


def assert_within_a_step(actual, expected):
    """Sums that round differently may tip a value over a tie, but only rarely."""
    errors = np.abs(actual - expected) / (np.abs(expected).max() / 127)
    assert errors.max() <= 1 and np.median(errors) < 0.01


def check(files, integer_layers=3, **options):
    with bridged(**options) as activity:
        predictor = create(files)
        for x in (X, normal(1, 3, 5, 11)):
            assert_within_a_step(run(predictor, x)[0], op_by_op(files, x))
    assert activity.kernels.count("integer") == integer_layers
    return activity


@pytest.fixture(scope="module")
def onnx_like(tmp_path_factory):
    return post_training(tmp_path_factory.mktemp("quantised"), onnx_format=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_quantize_type": "abs_max", "activation_quantize_type": "moving_average_abs_max"},
        {"onnx_format": True, "is_full_quantize": True},
        {"activation_bits": 4, "weight_bits": 4},
    ],
    ids=["fake", "fake by tensor", "every op", "4 bits"],
)
def test_post_training_quantisation(options, tmp_path):
    check(post_training(tmp_path, **options))


@pytest.mark.parametrize("options", [{"onnx_format": True}, {"freeze_model": False}], ids=str)
def test_a_model_from_before_the_newer_attributes(options, tmp_path):
    def age(program, scope):
        for op in program.global_block().ops:
            for name in ("round_type", "qmin", "qmax"):
                op.desc.remove_attr(name)

    check(post_training(tmp_path, age, weight_quantize_type="abs_max", **options))


def test_scales_biases_and_activations_are_fused(onnx_like):
    [segment] = check(onnx_like).segments
    loops = (kernel for kernel in segment["kernels"] if kernel["kernel"] == "loop")
    looped = {op.split("#")[0] for loop in loops for op in loop["ops"]}
    assert looped <= {"quantize_linear", "flatten", "transpose", "matmul"}  # the rest is a copy


def test_paddles_own_ops_can_take_a_call(onnx_like, checking_nan_inf):
    with bridged(check=True):
        predictor = create(onnx_like)
        [served] = run(predictor, X)
        with checking_nan_inf():
            assert_within_a_step(run(predictor, X)[0], served)


@pytest.mark.parametrize("denied", ["integer", "quantization"])
def test_float_kernels_give_the_same(onnx_like, denied):
    check(onnx_like, integer_layers=0, deny=[denied])


def test_a_config_for_int8_changes_nothing(onnx_like):
    config = configured(*onnx_like)
    config.enable_mkldnn_int8(set())
    with bridged():
        [asked], [plain] = run(inference.create_predictor(config), X), run(create(onnx_like), X)
    np.testing.assert_array_equal(asked, plain)


def test_the_executor_runs_it_too(onnx_like):
    with OldIrGuard(), paddle.static.scope_guard(paddle.static.Scope()), bridged():
        executor, prefix = paddle.static.Executor(), str(onnx_like[0].with_suffix(""))
        program, [name], fetches = paddle.static.load_inference_model(prefix, executor)
        [result] = executor.run(program, {name: X}, fetches)
    assert_within_a_step(result, op_by_op(onnx_like, X))


def test_imperative_quantisation_aware_training(tmp_path):
    trainer = quantization.ImperativeQuantAware(
        weight_quantize_type="channel_wise_abs_max", onnx_format=True
    )
    trainer.quantize(model := Model())
    model(paddle.to_tensor(CALIBRATION))
    trainer.save_quantized_model(model.eval(), str(tmp_path / "model"), SPEC)
    check(files_in(tmp_path))


@pytest.mark.parametrize("is_aware", [False, True])
def test_dygraph_quantisers_in_json(is_aware, tmp_path):
    """Stock Paddle's Predictor cannot run these, so the oracle is the layer."""
    kind = FakeQuanterWithAbsMaxObserver() if is_aware else AbsmaxObserver()
    config = quantization.QuantConfig(activation=kind, weight=kind)
    quantizer = (quantization.QAT if is_aware else quantization.PTQ)(config)
    model = quantizer.quantize(Model() if is_aware else Model().eval())
    model(paddle.to_tensor(CALIBRATION))
    model = model if is_aware else quantizer.convert(model)
    expected = model.eval()(paddle.to_tensor(X)).numpy()
    with bridged() as activity:
        assert_within_a_step(run(create(save(model, tmp_path, X.shape)), X)[0], expected)
    assert activity.kernels.count("integer") == 3


@pytest.mark.parametrize("axis", [0, 1])
def test_scales_along_either_axis_of_a_transposed_weight(axis, tmp_path):
    def forward(x):
        x = paddle._C_ops.fake_quantize_dequantize_moving_average_abs_max(
            x, net.scale, None, None, 0.9, 8, True, 1
        )[0]
        weight = paddle._C_ops.fake_channel_wise_quantize_dequantize_abs_max(net.weight, 8, 1, axis)
        return paddle.matmul(x, weight[0], transpose_y=True)

    net, x = Net(forward), normal(5, 24)
    net.weight = net.create_parameter([24, 24])
    net.scale = net.create_parameter([1], default_initializer=nn.initializer.Constant(2))
    expected = net(paddle.to_tensor(x)).numpy()
    with bridged() as activity:
        assert_within_a_step(run(create(save(net, tmp_path, [-1, 24])), x)[0], expected)
    assert ("integer" in activity.kernels) == (axis == 0)  # only outputs' scales leave the sum


def test_a_cached_plan_serves_weights_that_are_not_whole(tmp_path, cache_folder):
    filters = []

    def note_filters(program, scope):
        names = (op.input("Filter")[0] for op in program.global_block().ops if op.type == "conv2d")
        filters.extend(np.array(scope.find_var(name).get_tensor()) for name in names)

    program, weights = post_training(tmp_path, note_filters)
    others, stored = tmp_path / "others.pdiparams", weights.read_bytes()
    others.write_bytes(stored.replace(filters[0].tobytes(), (filters[0] + 0.4).tobytes()))
    assert others.read_bytes() != stored
    check((program, weights))
    entries = set(cache_folder.rglob("*"))
    check((program, others))
    assert set(cache_folder.rglob("*")) == entries


@pytest.mark.parametrize("onnx_format", [False, True])
def test_scales_that_do_not_fit_their_weights_are_an_error(onnx_format, tmp_path):
    def truncate(program, scope):
        ops = (op for op in program.global_block().ops if "dequantize" in op.type)
        names = (name for op in ops for name in op.input("Scale" if onnx_format else "Scales"))
        tensors = (scope.find_var(name).get_tensor() for name in names)
        tensor = next(tensor for tensor in tensors if np.array(tensor).size == 16)
        tensor.set(np.ones(15, "float32"), paddle.CPUPlace())

    files = post_training(tmp_path, truncate, onnx_format=onnx_format)
    message = "dequantize.*scales do not fit.* need 16, but got 15"
    with paddle_bridge.enable(), pytest.raises(ValueError, match=message):
        run(create(files), X)


def test_the_manuals_example_runs_as_written(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "quantisation.md").read_text()
    script = page.split("```python\n")[1].split("```")[0]
    script += "print(paddle_bridge.report()['programs'][-1])"
    monkeypatch.chdir(tmp_path)
    printed = in_new_process(script, FLAGS_enable_pir_api="0", FLAGS_bridge_strict="0")
    assert "[8, 32, 28, 28]" in printed and printed.count("'kernel': 'integer'") == 2
