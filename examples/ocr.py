"""Reads the text in images or PDF files with PaddleOCR 3."""

import argparse
from pathlib import Path

import yaml
from paddleocr import PaddleOCR

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("--detection", type=Path, help="a model's folder (default: download one)")
parser.add_argument("--recognition", type=Path, help="a model's folder (default: download one)")
args = parser.parse_args()


def model_name(folder: Path | None) -> str | None:
    """Returns the name of the model in a folder. PaddleOCR has to be given both."""
    if folder is None:
        return None
    return yaml.safe_load((folder / "inference.yml").read_bytes())["Global"]["model_name"]


ocr = PaddleOCR(
    text_detection_model_dir=args.detection,
    text_detection_model_name=model_name(args.detection),
    text_recognition_model_dir=args.recognition,
    text_recognition_model_name=model_name(args.recognition),
    use_doc_orientation_classify=False,
    use_doc_unwarping=False,
    use_textline_orientation=False,
)
for file in args.files:
    for page in ocr.predict_iter(file):
        lines = zip(page["rec_boxes"], page["rec_scores"], page["rec_texts"], strict=True)
        for box, score, text in lines:
            print(box.tolist(), f"{score:.5f}", text, sep="\t")
