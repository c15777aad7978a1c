"""Generates small data sets, in the formats that the examples take your own data in."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

PARTS = ["battery", "screen", "keyboard", "camera", "case", "charger", "manual", "speaker"]
OPINIONS = {
    "positive": ["great", "excellent", "sturdy", "reliable", "lovely", "superb"],
    "negative": ["awful", "flimsy", "broken", "useless", "poor", "faulty"],
}
ASIDES = ["i bought it last week", "it came in a box", "this is my second one", "we use it daily"]
SHAPES = ["rectangle", "ellipse"]


def write_reviews(folder: Path) -> Path:
    """Writes train.tsv and test.tsv. A review's label is the opinion that most of it has."""
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in [("train", 800), ("test", 200)]:
        lines = []
        for _ in range(count):
            label, other = rng.sample(list(OPINIONS), 2)
            opinions = [label] * rng.randint(2, 3) + [other] * rng.randint(0, 1)
            clauses = [f"the {rng.choice(PARTS)} is {rng.choice(OPINIONS[o])}" for o in opinions]
            clauses += rng.sample(ASIDES, rng.randint(0, 2))
            rng.shuffle(clauses)
            lines.append(f"{label}\t{', '.join(clauses)}\n")
        (folder / f"{split}.tsv").write_text("".join(lines))
    return folder


def write_shapes(folder: Path) -> Path:
    """Writes pictures of shapes to images/, and their boxes to train.json and val.json."""
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    for split, count in [("train", 96), ("val", 24)]:
        images, boxes = [], []
        for number in range(count):
            name = f"{split}{number}.png"
            image = Image.new("RGB", (128, 128), tuple(rng.choices(range(80), k=3)))
            for left, top in rng.sample([(0, 0), (0, 64), (64, 0), (64, 64)], rng.randint(1, 3)):
                width, height, shape = *rng.choices(range(28, 60), k=2), rng.choice(categories)
                x, y = left + rng.randrange(64 - width), top + rng.randrange(64 - height)
                draw = getattr(ImageDraw.Draw(image), shape["name"])
                draw([x, y, x + width, y + height], tuple(rng.choices(range(120, 256), k=3)))
                box = {"bbox": [x, y, width, height], "area": width * height, "iscrowd": 0}
                ids = {"id": len(boxes) + 1, "image_id": number, "category_id": shape["id"]}
                boxes.append(ids | box)
            image.save(folder / "images" / name)
            images.append({"id": number, "file_name": name, "width": 128, "height": 128})
        coco = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(coco))
    return folder
