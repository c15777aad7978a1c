"""Decoders whose Python loops Paddle has converted, in the Predictor and under `to_static`."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from support.graphs import assert_close
from support.programs import bridged
from support.serving import assert_matches, create, normal, run, save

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
