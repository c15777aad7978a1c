"""Serves models with the ops that Paddle's GPU builds save."""

import itertools
import json
import re
from functools import partial
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_bridge
from support.graphs import assert_close
from support.programs import Program, bridged
from support.serving import Net, assert_matches, create, normal, run, save

OPS = {"linear_v2", "rms_norm", "var", "std", "nansum"}


def test_a_model_is_served_whole(tmp_path):
    first, second, gain = nn.Linear(8, 32), nn.Linear(32, 4), nn.LayerNorm(32)
    for parameter in (first.bias, second.bias, gain.weight):
        parameter.set_value(normal(*parameter.shape))

    def network(rms_norm):
        def forward(x):
            y = rms_norm(first(x).tanh())
            return second(y), y.var(-1), y.std([0, 2], unbiased=False), x.log().nansum(1)

        return Net(forward, first, second, gain)

    # Paddle's Python is the same in each build, and asks these two which ops to emit.
    with (
        mock.patch.object(paddle, "is_compiled_with_cuda", lambda: True),
        mock.patch.object(paddle.core, "is_compiled_with_cuda", lambda: True),
        paddle_bridge.enable(),  # Paddle builds only an op that has a kernel
    ):
        files = save(network(lambda x: F.rms_norm(x, [32], gain.weight)[0]), tmp_path, [-1, -1, 8])
    assert set(re.findall(r'"#":"1\.(\w+)"', files[0].read_text())) >= OPS

    net = network(lambda x: x * (x.square().mean(-1, True) + 1e-5).rsqrt() * gain.weight)
    with bridged() as activity:
        predictor = create(files)
        for shape in [(2, 5, 8), (1, 1, 8), (3, 40, 8)]:
            assert_matches(net, predictor, normal(*shape))
    assert len(activity.segments) == 1 and set(activity.ran) >= OPS
    assert activity.kernels.count("layer") == 2  # as for any other product by a constant weight


def attribute(value):
    """Returns an attribute as Paddle saves it. A NumPy scalar stands for a 64-bit one."""
    if isinstance(value, list):
        return {"#": "0.a_array", "D": list(map(attribute, value))}
    kinds = {bool: "bool", int: "i32", float: "f32", str: "str", np.int64: "i64", np.float64: "f64"}
    return {"#": f"0.a_{kinds[type(value)]}", "D": np.asarray(value).item()}


def assert_serves(folder, layer, op, operands, spare_results=0, **attrs):
    """Saves `layer`, puts `op` in its place, and asserts that the model gives the same results.

    A CPU build cannot make these ops, but checks their operands and attributes as it loads them.
    """
    feed = {f"x{i}": array for i, array in enumerate(operands) if array is not None}

    def build(*inputs):
        one = paddle.create_parameter([], "float32", default_initializer=nn.initializer.Constant(1))
        results = paddle.utils.flatten(layer(*inputs))
        return [paddle.assign(each).astype("float32") * one for each in results]

    session = Program(build, feed).start()
    expected, program = session.run(), session.program
    inputs = [each.result(0) for each in program.main.global_block().ops if "data" in each.name()]
    with session.active():
        paddle.static.save_inference_model(
            str(folder / "model"), inputs, program.fetches, session.executor, program=program.main
        )

    model = json.loads((path := folder / "model.json").read_text())
    ops = model["program"]["regions"][0]["blocks"][0]["ops"]
    fed = iter([each["O"][0]["%"] for each in ops if each["#"] == "1.data"])
    copies = [each for each in ops if each["#"] == "1.assign"][-len(expected) :]
    results = [each["O"][0] for each in copies]
    results += [results[0] | {"%": 1000 + i} for i in range(spare_results)]
    ops[ops.index(copies[0])] = {
        "#": f"1.{op}",
        "A": [{"N": name, "AT": attribute(value)} for name, value in attrs.items()],
        "I": [{"%": 0 if operand is None else next(fed)} for operand in operands],
        "O": results,
        "OA": [{"N": "stop_gradient", "AT": attribute([True] * len(results))}],
    }
    ops[:] = itertools.filterfalse(copies.__contains__, ops)
    path.write_text(json.dumps(model))

    with bridged() as activity:
        actual = run(create([path, folder / "model.pdiparams"]), *feed.values())
    assert op in activity.ran
    for pair in zip(actual, expected, strict=True):
        assert_close(*(each.astype(operands[0].dtype) for each in pair))


def covering(*ops):
    rows = [pytest.param(op, marks=pytest.mark.covers(op)) for op in ops]
    return pytest.mark.parametrize("op", rows)


@covering("depthwise_conv2d_bias", "depthwise_conv3d_bias")
def test_depthwise_convolutions(op, tmp_path):
    conv, rank, data_format = (F.conv2d, 2, "NHWC") if "2d" in op else (F.conv3d, 3, "NCDHW")
    both = {"groups": 4, "data_format": data_format}
    operands = [normal(2, *[4] * (rank + 1)), normal(4, 1, *[3] * rank), normal(4)]
    assert_serves(
        tmp_path, partial(conv, stride=2, padding=1, **both), op, operands, strides=[2] * rank,
        paddings=[1] * rank, dilations=[1] * rank, padding_algorithm="EXPLICIT", **both,
    )  # fmt: skip


@pytest.mark.covers("sync_batch_norm")
def test_a_synchronised_batch_norm_scores_like_a_plain_one(tmp_path):
    operands = [normal(2, 3, 4, 5), normal(3), normal(3) ** 2, normal(3) + 1, normal(3) - 1]
    assert_serves(
        tmp_path, partial(F.batch_norm, epsilon=0.1), "sync_batch_norm_", operands, 5, is_test=True,
        momentum=0.9, epsilon=0.1, data_format="NCHW", use_global_stats=False,
        trainable_statistics=False,
    )  # fmt: skip


@covering("fused_rms_norm_ext", "fast_rms_norm")
def test_rms_norms_of_rows(op, tmp_path):
    def layer(x, scale):
        return x * (x.square().mean(-1, True) + 0.1).rsqrt() * scale

    assert_serves(tmp_path, layer, op, [normal(2, 3, 20), normal(20)], 1, epsilon=0.1)


@covering("max_with_index", "min_with_index")
def test_extremes_with_their_positions(op, tmp_path):
    axis, keepdim = (0, False) if "max" in op else (-1, True)

    def layer(x):
        return [getattr(x, name)(axis, keepdim) for name in (op[:3], f"arg{op[:3]}")]

    attrs = {"dim": np.int64(axis), "keepdim": keepdim, "flatten": False}
    assert_serves(tmp_path, layer, op, [normal(4, 5, 6).round()], **attrs)


PADDING = np.float32([0, 0, 0, -np.inf, -1e4]).reshape(1, 1, 1, 5)


def attention(*operands, **options):
    wide = (each.astype("float32") for each in operands)
    return F.scaled_dot_product_attention(*wide, **options).astype(operands[0].dtype)


@pytest.mark.covers("flash_attn")
@pytest.mark.parametrize("mask", [None, PADDING.astype("float16")], ids=["causal", "masked"])
def test_flash_attention_with_shared_heads(mask, tmp_path):
    heads = [each.astype("float16") for each in (normal(2, 5, 4, 8), *normal(2, 2, 5, 2, 8))]
    assert_serves(
        tmp_path, partial(attention, is_causal=mask is None), "flash_attn", [*heads, None, mask], 3,
        dropout=0.1, causal=mask is None, return_softmax=False, is_test=True, rng_name="",
    )  # fmt: skip


@pytest.mark.covers("memory_efficient_attention")
@pytest.mark.parametrize(
    ("mask", "scale"), [(None, None), (PADDING, 0.7)], ids=["causal", "masked"]
)
def test_memory_efficient_attention(mask, scale, tmp_path):
    def layer(*operands):
        """The last two operands are lengths, which have to be read to be saved."""
        out = attention(*operands[:-2], is_causal=mask is None, scale=scale)
        return out + 0 * sum(operands[-2:])

    operands = [*normal(3, 2, 5, 4, 8), mask, *[None] * 4, *np.float32([[-1], [-1]])]
    assert_serves(
        tmp_path, layer, "memory_efficient_attention", operands, 2,
        causal=mask is None, dropout_p=np.float64(0.1), scale=scale or -1.0, is_test=True,
    )  # fmt: skip
