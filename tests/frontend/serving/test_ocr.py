"""PP-OCRv4, and RapidOCR as an unedited client."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from support.programs import bridged
from support.serving import create, normal, ocr_model, run

LINES = ["Invoice 20417", "Total amount due: 1,385.50", "The quick brown fox jumps over the dog"]


def rendered_page():
    page = Image.new("RGB", (760, 740), "white")
    for row, line in enumerate(LINES):
        position, font = (30, 60 + 110 * row), ImageFont.load_default(28 + 4 * row)
        ImageDraw.Draw(page).text(position, line, "black", font)
    return np.array(page)


def test_the_client_reads_the_same_text():
    client = pytest.importorskip("rapidocr_paddle")
    pages = [rendered_page(), np.rot90(rendered_page(), 2).copy()]

    def read():
        reader = client.RapidOCR()
        return [[(box, text) for box, text, _ in reader(page)[0]] for page in pages]

    expected = read()
    with bridged() as activity:
        assert read() == expected
    assert [text.replace(" ", "") for _, text in expected[0]] == [s.replace(" ", "") for s in LINES]
    assert [(len(p["segments"]), p["fallbacks"]) for p in activity.programs] == [(1, [])] * 3
    assert all(segment["runs"] and segment["variants"] == 1 for segment in activity.segments)


def test_one_plan_serves_every_width_of_the_recogniser():
    files = ocr_model("rec")
    stock = create(files)
    with bridged() as activity:
        predictor = create(files)
        for batch, width in [(1, 320), (2, 37), (3, 101)]:
            x = normal(batch, 3, 48, width)
            np.testing.assert_allclose(run(predictor, x), run(stock, x), atol=1e-4)
    assert activity.segments[0]["variants"] == 1
    assert activity.kernels.count("attention") == 2
