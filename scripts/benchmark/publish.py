"""Runs every benchmark, and rewrites docs/benchmarks.md, the chart and the README's figures.

    python publish.py [--rounds N] [--reuse]

Needs the `benchmark` extra, and a machine with nothing else running.
"""

import argparse
import importlib.metadata
import json
import re
import statistics
from pathlib import Path
from typing import Any

import compare
import compile_time
import dygraph
import jinja2
import serving
from llvmlite.binding import get_host_cpu_name
from matplotlib import pyplot
from processes import THREADS
from turns import SECONDS_A_TURN, TURNS
from workloads import WORKLOADS

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SAVED = ROOT / "build" / "benchmark.json"
PACKAGES = ("paddlepaddle", "torch", "openvino", "onnxruntime")

# Each kind of workload compares the bridge, stock Paddle, and the faster of two peers.
SIDES = {
    "train": ("bridge static", "paddle eager", ("torch", "torch.compile")),
    "infer": ("bridge predictor", "paddle predictor+onednn", ("openvino", "onnxruntime")),
}
DYGRAPH = ("bridge to_static", "paddle to_static", "bridge eager")
IN_BFLOAT16 = ("train-resnet50", "train-encoder")


def measure(rounds: int) -> dict[str, Any]:
    names = [*DYGRAPH, *(n for ours, stock, peers in SIDES.values() for n in (ours, stock, *peers))]
    about = dict(re.findall(r"(model name|flags)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    wanted = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")
    return {
        "cpu": f"{about['model name']} ({get_host_cpu_name()})",
        "instructions": {name: name in about["flags"].split() for name in wanted},
        "threads": THREADS,
        "rounds": rounds,
        "versions": {package: importlib.metadata.version(package) for package in PACKAGES},
        "runs": {
            name: compare.compare(name, names + ["bridge bf16"] * (name in IN_BFLOAT16), rounds)
            for name in WORKLOADS
        },
        "compilation": compile_time.results(),
        "serving": serving.results(),
        "dygraph": dygraph.results(),
    }


def ratios(runs: dict[str, Any], kind: str, runner: str, others: tuple[str, ...]) -> list[float]:
    """Returns, for each workload, the speed-up of `runner` over the fastest of `others`."""
    rows = (row for name, row in runs.items() if name.startswith(kind))
    return [min(row[other]["ms"] for other in others) / row[runner]["ms"] for row in rows]


def draw(runs: dict[str, Any]) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), sharex=True, layout="constrained")
    titles = (
        "Training: the faster of PyTorch and torch.compile is 1",
        "Inference: the faster of OpenVINO and ONNX Runtime is 1",
    )
    for panel, title, (kind, sides) in zip(panels, titles, SIDES.items(), strict=True):
        names = [name.removeprefix(f"{kind}-") for name in runs if name.startswith(kind)]
        bars = zip(sides, ("With the bridge", "Stock Paddle"), ("#1f6fb5", "#b0b0b0"), strict=False)
        for shift, (runner, label, colour) in zip((-0.2, 0.2), bars, strict=True):
            rows = [row + shift for row in range(len(names))]
            drawn = panel.barh(rows, ratios(runs, kind, runner, sides[2]), 0.4, color=colour)
            drawn.set_label(label)
            panel.bar_label(drawn, fmt="%.2f", padding=2, bbox={"fc": "white", "lw": 0, "pad": 0})
        panel.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        panel.set_yticks(range(len(names)), names)
        panel.set_title(title, fontsize=9)
        panel.set_xlabel("Relative speed")
        panel.invert_yaxis()
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


def write(results: dict[str, Any]) -> None:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters["ms"] = lambda n: f"{n:,.{0 if n >= 100 else 1 if n >= 10 else 2}f}"
    pages.filters["times"] = "{:.2f}x".format
    pages.filters["mean"] = statistics.geometric_mean
    pages.globals |= results | {"sides": SIDES, "ratios": ratios, "in_bfloat16": IN_BFLOAT16}
    pages.globals |= {"turns": TURNS, "seconds_a_turn": SECONDS_A_TURN}
    page = pages.get_template("benchmarks.md.jinja").render()
    (ROOT / "docs" / "benchmarks.md").write_text(page, encoding="utf-8")
    readme, headline = ROOT / "README.md", pages.get_template("headline.md.jinja").render()
    before, _, after = re.split(r"(?s)(## Speed\n.*?)(?=\n## )", readme.read_text(encoding="utf-8"))
    readme.write_text(before + headline + after, encoding="utf-8")
    draw(results["runs"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--reuse", action="store_true", help="write the last run's figures again")
    options = parser.parse_args()
    if not options.reuse:
        SAVED.parent.mkdir(exist_ok=True)
        SAVED.write_text(json.dumps(measure(options.rounds), indent=1))
    write(json.loads(SAVED.read_text()))


if __name__ == "__main__":
    main()
