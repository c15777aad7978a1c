"""Lays a partitioned program out as rows of boxes, read like text, with a curve for each edge."""

from collections.abc import Mapping
from typing import Any, NamedTuple

COLUMNS, WIDTH, HEIGHT, GAP = 7, 128, 40, 30


class Box(NamedTuple):
    x: int
    y: int
    segment: int | None
    op: str | None


class Picture(NamedTuple):
    boxes: list[Box]
    edges: list[str]  # SVG paths
    width: int
    height: int


def draw(program: Mapping[str, Any]) -> Picture:
    """Lays out one program of the report.

    There are no edges where the dataflow is unknown, as inside control flow.
    """
    known = program["parts"]
    connected = sum(part["segment"] is not None for part in known)
    parts: list[Mapping[str, Any]] = [
        *known,
        *({"segment": number} for number in range(connected, len(program["segments"]))),
        *({"op": f["op"]} for f in program["fallbacks"] if not known),
    ]
    boxes = []
    for position, part in enumerate(parts):
        row, column = divmod(position, COLUMNS)
        x, y = 1 + column * (WIDTH + GAP), 1 + row * (HEIGHT + GAP)
        boxes.append(Box(x, y, part.get("segment"), part.get("op")))
    pairs = zip(parts, boxes, strict=True)
    edges = [_edge(boxes[source], box) for part, box in pairs for source in part.get("after", ())]
    return Picture(
        boxes, edges, COLUMNS * (WIDTH + GAP), boxes[-1].y + HEIGHT + GAP if boxes else 0
    )


def _edge(source: Box, target: Box) -> str:
    start, end, below = source.x + WIDTH // 2, target.x + WIDTH // 2, source.y + HEIGHT
    if target.y > source.y:
        return f"M{start},{below} C{start},{below + GAP} {end},{target.y - GAP} {end},{target.y}"
    if target.x - source.x == WIDTH + GAP:
        return f"M{source.x + WIDTH},{source.y + HEIGHT // 2} h{GAP}"
    return f"M{start},{below} C{start},{below + GAP} {end},{below + GAP} {end},{below}"
