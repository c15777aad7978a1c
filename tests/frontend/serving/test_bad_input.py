import shutil

import pytest
from paddle import nn

import paddle_bridge
from support.programs import bridged
from support.serving import assert_matches, create, normal, ocr_model, run, save


@pytest.fixture(params=["json", "pdmodel"])
def copies(request, files, tmp_path):
    originals = files if request.param == "json" else ocr_model("cls")
    return [shutil.copyfile(file, tmp_path / file.name) for file in originals]


def refused(files, message):
    with paddle_bridge.enable(), pytest.raises(RuntimeError, match=message):
        create(files)


@pytest.mark.parametrize("which", [0, 1])
def test_a_missing_file(copies, which):
    copies[which].unlink()
    refused(copies, f"[Cc]annot (open|read).*{copies[which].name}")


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("kept", [0, 0.51, 0.999])
def test_a_truncated_file(copies, which, kept):
    content = copies[which].read_bytes()
    copies[which].write_bytes(content[: int(len(content) * kept)])
    refused(copies, f"{copies[which].name}.*truncated")


def test_the_parameters_of_another_model(copies, tmp_path):
    _, other = save(nn.Linear(5, 7), tmp_path / "other", [1, 5])
    refused([copies[0], other], r"does not fit.*has shape \[7\], but the model needs")


def test_too_many_parameters(copies):
    copies[1].write_bytes(copies[1].read_bytes() * 2)
    refused(copies, "more parameters than the model")


def test_a_file_that_holds_no_parameters(copies):
    shutil.copyfile(*copies)
    refused(copies, "damaged")


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (normal(3, 8, 8), r"wrong rank: expected float32\[-1, 3, -1, -1\], got float32\[3, 8, 8\]"),
        (normal(1, 3, 8, 8).astype("float64"), "wrong type: expected float32.*got float64"),
        (normal(1, 3, 8, 8).astype("int64"), "wrong type: expected float32.*got int64"),
        (normal(1, 3, 8, 8).astype("float16"), "type float16"),
        (normal(1, 4, 8, 8), r"conv2d.*\[1, 4, 8, 8\]"),
        (None, r"got float32\[0\]"),
    ],
    ids=["rank", "float64", "int64", "float16", "channels", "unset"],
)
def test_a_predictor_survives_a_wrong_input(net, files, x, message):
    with bridged():
        predictor = create(files)
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                create(files).run() if x is None else run(predictor, x)
            assert_matches(net, predictor, normal(1, 3, 8, 8))
