"""Decoders whose Python loops Paddle has converted, in the Predictor and under `to_static`."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from paddle_bridge.frontend.interop import freezing
from support.graphs import assert_close
from support.programs import bridged, static_mode
from support.serving import assert_matches, batch_norm, create, normal, run, save

pytestmark = pytest.mark.filterwarnings("ignore:Return results from different branches")
STEPS, TOKENS = 9, 5


class TableDecoder(nn.Layer):
    """An attention GRU, which writes at its counter and stops once every row has ended."""

    def __init__(self):
        super().__init__()
        self.key, self.query = nn.Linear(8, 16), nn.Linear(16, 16)
        self.cell, self.head = nn.GRUCell(8 + TOKENS, 16), nn.Linear(16, TOKENS)

    def forward(self, x):
        rows = x.shape[0]
        hidden, token = paddle.zeros([rows, 16]), paddle.zeros([rows], "int32")
        scores, tokens = (
            paddle.zeros([rows, STEPS, TOKENS]),
            paddle.full([rows, STEPS], -1, "int32"),
        )
        last = paddle.to_tensor(0)  # after a break, Paddle's programs have counted `i` once more
        for i in range(paddle.to_tensor(STEPS)):
            match = (self.key(x) + self.query(hidden).unsqueeze(1)).tanh().sum(2, keepdim=True)
            context = (F.softmax(match, 1) * x).sum(1)
            hidden, _ = self.cell(paddle.concat([context, F.one_hot(token, TOKENS)], 1), hidden)
            score = self.head(hidden)
            token = score.argmax(1, dtype="int32")
            scores[:, i, :] = score
            tokens[:, i], last = token, i
            if (tokens >= 0).astype("float32").sum(1).min() > x[0, 0, 0]:
                break
        return F.softmax(scores[:, : last + 1]), tokens


class FormulaDecoder(nn.Layer):
    """Attention over a cache that grows from nothing, with its results gathered in a list."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, 8), nn.Linear(8, TOKENS)

    def forward(self, x):
        scores, cache, i = [], x[:, :0], paddle.to_tensor(0)
        token = paddle.zeros([x.shape[0], 1], "int64")
        while i < paddle.shape(x)[1]:
            new = self.embedding(token) + x[:, i : i + 1]
            cache = paddle.concat([cache, new], 1)
            score = self.head(F.softmax(paddle.matmul(new, cache, transpose_y=True)) @ cache)
            token = score.argmax(2)
            scores.append(score)
            if i.astype("float32") + 1 > x[0, 0, 0]:
                break
            i += 1
        return paddle.concat(scores, 1), cache, scores[-1], i


def ending_after(steps, *shape):
    x = normal(*shape)
    x[0, 0, 0] = steps - 0.5
    return x


INPUTS = [ending_after(3, 2, 6, 8), ending_after(12, 3, 7, 8), ending_after(1, 1, 4, 8)]


@pytest.fixture(scope="module", params=[TableDecoder, FormulaDecoder])
def decoder(request, tmp_path_factory):
    paddle.seed(0)
    net = request.param()
    return net, save(net, tmp_path_factory.mktemp("decoder"), [-1, -1, 8])


def test_a_request_is_one_call_of_the_engine(decoder, cache_folder):
    net, files = decoder
    with bridged(eager=False) as activity:
        predictor = create(files)
        with mock.patch("paddle_bridge.frontend.serving.served_model._compile", None):
            from_disk = create(files)
        for each in (predictor, from_disk):
            for x in INPUTS:
                assert_matches(net, each, x)
    assert activity.engine_runs == 2 * len(INPUTS)
    first, second = activity.segments
    assert first["ops"] == second["ops"] and {"while", "if", "argmax"} <= set(first["ops"])


def test_clones_decode_at_once(decoder):
    with bridged(), ThreadPoolExecutor(3) as pool:
        predictor = create(decoder[1])
        expected = [run(predictor, x) for x in INPUTS] * 4
        clones = [predictor.clone() for _ in expected]
        for actual, wanted in zip(pool.map(run, clones, INPUTS * 4), expected, strict=True):
            for pair in zip(actual, wanted, strict=True):
                assert_close(*pair)


def test_checking_reaches_into_a_loop(decoder):
    net, files = decoder
    with bridged(check=True, eager=False):
        assert_matches(net, create(files), INPUTS[0])


def test_to_static(decoder):
    net, x = type(decoder[0])(), paddle.to_tensor(INPUTS[0])
    net.eval()
    with paddle.no_grad():
        expected = [result.numpy() for result in net(x)]
        with bridged(eager=False) as activity:
            actual = paddle.jit.to_static(net, full_graph=True)(x)
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got.numpy(), wanted)
    assert "while" in activity.ran and activity.engine_runs == 1


def test_a_loop_overwrites_the_callers_tensor():
    def double_rows(x, count):
        for i in range(count):
            x[i] = x[i] * 2
        return x.sum()

    x = paddle.ones([4, 3])
    with paddle.no_grad(), bridged(eager=False) as activity:
        total = paddle.jit.to_static(double_rows, full_graph=True)(x, paddle.to_tensor(3))
    assert "while" in activity.ran and total == 21
    np.testing.assert_array_equal(x[:, 0], [2, 2, 2, 1])


class ImageDecoder(TableDecoder):
    """Its batch norm declares that it overwrites its statistics, and its counter is state."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 8, 3), batch_norm(8))

    def forward(self, x):
        return super().forward(self.stem(x).flatten(2).transpose([0, 2, 1]).abs() + 3)


@mock.patch.object(freezing, "BYTES_WORTH_COMPILING", 0)
def test_a_loaded_decoder_has_its_weights_packed_until_they_change(tmp_path):
    save(ImageDecoder(), tmp_path, [-1, 3, 6, 6])
    x = paddle.to_tensor(normal(2, 3, 6, 6))

    @paddle.no_grad()
    def results():
        (model := paddle.jit.load(str(tmp_path / "inference"))).eval()
        before = [model(x)[0].numpy() for _ in range(7)]
        for parameter in model.parameters():
            parameter.scale_(1.25)
        return [*before, model(x)[0].numpy()]

    expected = results()
    with bridged() as activity:
        for pair in zip(results(), expected, strict=True):
            assert_close(*pair)
    [routine] = (segment for segment in activity.segments if "while" in segment["ops"])
    assert routine["runs"] == 8 and "layer" in activity.kernels


@mock.patch.object(freezing, "BYTES_WORTH_COMPILING", 0)
def test_a_loaded_program_has_its_weights_packed_until_they_change(tmp_path):
    path = str(save(TableDecoder(), tmp_path, [-1, -1, 8])[0].with_suffix(""))

    def results():
        with static_mode(), paddle.static.scope_guard(scope := paddle.static.Scope()):
            executor = paddle.static.Executor()
            program, [name], fetches = paddle.static.load_inference_model(path, executor)
            before = [executor.run(program, {name: x}, fetches)[0] for x in INPUTS * 2]
            for parameter in program.global_block().all_parameters():
                tensor = scope.find_var(parameter.name).get_tensor()
                tensor.set(np.array(tensor) * 1.25, paddle.CPUPlace())
            return [*before, executor.run(program, {name: INPUTS[0]}, fetches)[0]]

    expected = results()
    with bridged() as activity:
        for pair in zip(results(), expected, strict=True):
            assert_close(*pair)
    assert activity.engine_runs == 7 and "layer" in activity.kernels
