"""The unedited `paddleocr` package reads a page, with PP-OCRv4's trained weights."""

import json
import shutil

import numpy as np
import paddle
import pytest
from PIL import Image, ImageDraw, ImageFont

from support.examples import needs, run_bridged, run_example
from support.serving import ocr_model

pytestmark = needs("paddleocr")

LINES = ["Invoice 20417", "Total amount due: 1,385.50", "The quick brown fox jumps over the dog"]


def official_folder(kind, parent):
    """Returns a folder that holds "det" or "rec" in the form that PaddleOCR 3 downloads."""
    program, parameters = ocr_model(kind)
    folder = parent / f"PP-OCRv4 {kind}"
    folder.mkdir()
    translated = paddle.pir.translate_to_pir(paddle.base.core.ProgramDesc(program.read_bytes()))
    paddle.core.serialize_pir_program(translated, str(folder / "inference.json"))
    shutil.copy(parameters, folder)

    steps = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
    if kind == "det":
        steps |= {"DetResizeForTest": {}, "NormalizeImage": {}, "ToCHWImage": {}}
        decoding = {"name": "DBPostProcess"}
    else:
        steps |= {"RecResizeImg": {"image_shape": [3, 48, 320]}}
        keys = program.parents[2] / "ch_ppocr_rec" / "ppocr_keys_v1.txt"
        characters = keys.read_text(encoding="utf-8").splitlines()
        decoding = {"name": "CTCLabelDecode", "character_dict": characters}
    description = {
        "Global": {"model_name": f"PP-OCRv4_mobile_{kind}"},
        "PreProcess": {"transform_ops": [{name: step} for name, step in steps.items()]},
        "PostProcess": decoding,
    }
    text = json.dumps(description, ensure_ascii=False)  # which is YAML too
    (folder / "inference.yml").write_text(text, encoding="utf-8")
    return folder


def page(file, lines):
    image = Image.new("RGB", (640, 40 + 70 * len(lines)), "white")
    for row, line in enumerate(lines):
        font = ImageFont.load_default(24 + 4 * row)
        ImageDraw.Draw(image).text((20, 30 + 70 * row), line, "black", font)
    image.save(file)
    return file


@pytest.fixture
def command(tmp_path):
    pages = [page(tmp_path / "long.png", LINES), page(tmp_path / "short.png", LINES[:1])]
    detection, recognition = (official_folder(kind, tmp_path) for kind in ("det", "rec"))
    return ["ocr.py", *pages, "--detection", detection, "--recognition", recognition]


def test_it_reads_what_stock_paddle_reads_without_onednn(command, tmp_path):
    options = {"folder": tmp_path, "library": "paddleocr"}
    stock = run_example(*command, **options, PADDLE_PDX_ENABLE_MKLDNN_BYDEFAULT="False")
    ours, report = run_bridged(*command, **options)

    expected, actual = ([s.split("\t") for s in run.stdout.splitlines()] for run in (stock, ours))
    boxes, scores, texts = zip(*actual, strict=True)
    assert [text.replace(" ", "") for text in texts] == [
        line.replace(" ", "") for line in LINES + LINES[:1]
    ]
    assert list(zip(boxes, texts, strict=True)) == [(box, text) for box, _, text in expected]
    wanted = [float(score) for _, score, _ in expected]
    np.testing.assert_allclose(list(map(float, scores)), wanted, atol=1e-4)
    assert ours.stderr == stock.stderr

    assert [program["entry_point"] for program in report["programs"]] == ["Predictor"] * 2
    for program in report["programs"]:
        [segment] = program["segments"]
        assert (program["fallbacks"], segment["runs"], segment["variants"]) == ([], 2, 1)


@pytest.mark.skipif(paddle.__version__ != "3.3.1", reason="the docs say this of Paddle 3.3.1")
def test_stock_paddle_crashes_with_the_default_settings(command, tmp_path):
    stock = run_example(*command, folder=tmp_path, library="paddleocr", status=1)
    assert "ConvertPirAttribute2RuntimeAttribute not support" in stock.stderr
