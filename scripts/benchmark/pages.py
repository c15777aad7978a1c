"""Writes the benchmarks' figures into docs/benchmarks.md, the chart and the README."""

import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import turns
from library_models import GENERATION, ROOT, TRAINING
from matplotlib import pyplot

Table = dict[str, dict[str, Any]]  # figures by workload and runner


class Sides(NamedTuple):
    """Names the runners that a table compares."""

    ours: str
    stock: str
    peers: tuple[str, ...]


SIDES = {
    "libraries": Sides("bridge", "paddle", ("torch",)),
    "train": Sides("bridge eager", "paddle eager", ("torch", "torch.compile")),
    "infer": Sides("bridge predictor", "paddle predictor+onednn", ("openvino", "onnxruntime")),
}
SIDES |= {
    "libraries with AVX2": SIDES["libraries"],
    "train with AVX2": SIDES["train"],
    # ONNX Runtime has no setting that keeps it from AVX-512.
    "infer with AVX2": SIDES["infer"]._replace(peers=("openvino",)),
}
PANELS = {
    "libraries": "Unedited library models: PyTorch is 1",
    "infer": "Serving: the faster of OpenVINO and ONNX Runtime is 1",
}


def leads(table: Table, runner: str, peers: Iterable[str]) -> dict[str, float]:
    """Returns the speed-up of `runner` over the fastest peer, in each row that has them all."""
    return {
        name: min(row[peer]["ms"] for peer in peers) / row[runner]["ms"]
        for name, row in table.items()
        if row.keys() >= set(peers)
    }


def draw(tables: dict[str, Table]) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), sharex=True, layout="constrained")
    for panel, (kind, title) in zip(panels, PANELS.items(), strict=True):
        ours, stock, peers = SIDES[kind]
        bars = (ours, -0.2, "With the bridge", "#1f6fb5"), (stock, 0.2, "Stock Paddle", "#b0b0b0")
        for runner, shift, label, colour in bars:
            speeds = leads(tables[kind], runner, peers)
            rows = [row + shift for row in range(len(speeds))]
            drawn = panel.barh(rows, speeds.values(), 0.4, color=colour, label=label)
            panel.bar_label(drawn, fmt="%.2f", padding=2, bbox={"fc": "white", "lw": 0, "pad": 0})
        panel.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        panel.set_yticks(range(len(speeds)), speeds)
        panel.set_title(title, fontsize=9)
        panel.set_xlabel("Relative speed")
        panel.invert_yaxis()
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


def write(machine: dict[str, Any], tables: dict[str, Table]) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "ms": lambda n: f"{n:,.{0 if n >= 100 else 1 if n >= 10 else 2}f}",
        "times": "{:.2f}x".format,
        "mean": lambda ratios: statistics.geometric_mean(ratios.values()),
        "only": lambda table, names: {name: table[name] for name in names if name in table},
    }
    templates.globals |= machine | {"tables": tables, "sides": SIDES, "leads": leads}
    templates.globals |= {"turns": turns, "training": TRAINING, "generation": GENERATION}
    page = templates.get_template("benchmarks.md.jinja").render()
    (ROOT / "docs" / "benchmarks.md").write_text(page, encoding="utf-8")
    readme, headline = ROOT / "README.md", templates.get_template("headline.md.jinja").render()
    before, _, after = re.split(r"(?s)(## Speed\n.*?)(?=\n## )", readme.read_text(encoding="utf-8"))
    readme.write_text(before + headline + after, encoding="utf-8")
    draw(tables)
