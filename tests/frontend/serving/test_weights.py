"""A served model's weights: mapped, and in 8 bits."""

import os

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_bridge.frontend.serving import snapshot
from paddle_bridge.ir import DType
from support.memory import resident_mb
from support.programs import bridged
from support.serving import Net, assert_matches, create, normal, run, save

X = normal(3, 2048)


@pytest.fixture(scope="module")
def large():
    """Returns a net with 32 MB of weights, of which a loop reads 1 MB in place."""
    linear, table = nn.Linear(2048, 4096), nn.Linear(64, 4096)
    return Net(lambda x: linear(x).unsqueeze(1) * table.weight, linear, table)


@pytest.mark.parametrize(("precision", "most_mb"), [("fp32", 44), ("int8", 20)])
def test_a_weight_is_held_once(large, tmp_path, precision, most_mb):
    files = save(large, tmp_path, [-1, 2048])
    with bridged(precision=precision):
        run(create(files), X[:1])
        before = resident_mb()
        run(predictor := create(files), X[:1])
        assert resident_mb() - before < most_mb
        del predictor


@pytest.mark.parametrize("damage", ["overwritten", "truncated"])
def test_a_predictor_outlives_its_file(large, tmp_path, damage):
    files = save(large, tmp_path, [-1, 2048])
    with bridged():
        predictor = create(files)
        if damage == "truncated":
            os.truncate(files[1], 0)
        else:
            with files[1].open("r+b") as file:
                file.write(bytes(files[1].stat().st_size))
        assert_matches(large, predictor, X)
        assert_matches(large, predictor.clone(), X[:1])


@pytest.mark.parametrize("lack", ["folder", "space"])
def test_weights_are_read_if_they_cannot_be_mapped(large, tmp_path, monkeypatch, lack):
    def fill_the_disk(*_):
        raise OSError("No space left on device")

    files = save(large, tmp_path, [-1, 2048])
    if lack == "folder":
        monkeypatch.delenv("TMPDIR", raising=False)
        monkeypatch.setattr(snapshot, "FOLDER", str(tmp_path / "missing"))
    else:
        monkeypatch.setattr(os, "sendfile", fill_the_disk)
    with bridged():
        assert_matches(large, create(files), X)


def test_a_large_truncated_file_is_named(large, tmp_path):
    files = save(large, tmp_path, [-1, 2048])
    os.truncate(files[1], 20 << 20)
    with pytest.raises(ValueError, match=r"pdiparams.*truncated"), bridged():
        create(files)


def test_int8_with_the_model_cache(tmp_path, cache_folder):
    """The models differ only in a matrix, so they share an entry for each precision."""
    x = normal(2, 128)
    for precision, flaw in [("fp32", 0), ("int8", 0), ("int8", 0), ("int8", np.inf), ("fp32", 0)]:
        with paddle.utils.unique_name.guard():
            net = nn.Linear(128, 32, bias_attr=False)
            net.weight.detach()[5, 31] = flaw
            files = save(net, tmp_path, [-1, 128])
        expected = (x @ net.weight.numpy())[:, :31]
        with bridged(precision=precision):
            error = np.abs(run(create(files), x)[0][:, :31] - expected).max()
        assert 1e-4 < error < 0.03 if precision == "int8" and not flaw else error < 1e-5


class Tied(nn.Layer):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)
        self.register_buffer("bias", paddle.zeros(table.shape[:1]))

    def forward(self, x):
        rows = nn.functional.embedding(x.astype("int64"), self.table)
        return paddle.matmul(rows, self.table, transpose_y=True).astype("float32") + self.bias


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_halves_stay_in_16_bits(tmp_path, dtype):
    table = DType(dtype).array(np.rint(normal(4096, 2048) * 4))  # 16 MB, whose sums are exact
    ids = np.float32([7, 4095])
    with bridged():
        files = save(Tied(paddle.to_tensor(table.astype("float32")).astype(dtype)), tmp_path, [-1])
        run(create(files), ids)
        before = resident_mb()
        [actual] = run(predictor := create(files), ids)
        assert resident_mb() - before < 28
        del predictor
    wide = DType.float32.array(table)
    np.testing.assert_array_equal(actual, DType(dtype).array(wide[[7, 4095]] @ wide.T).astype("f"))
