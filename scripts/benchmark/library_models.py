"""Times unedited models from Paddle's own libraries, and rewrites their table in docs/dygraph.md.

    python library_models.py [WORKLOAD ...] [--write]

Needs `scripts/install-libraries --peers` and PyTorch. FULL=1 gives the published sizes, and
DROPOUT=1 keeps each library's dropout.
"""

import argparse
import importlib
import json
import re
import statistics
import sys
from pathlib import Path

from processes import BRIDGE, Figures, memory_mb
from turns import figures_in_turns, typical_ms

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / "build" / "libraries"
TRAINING = [
    *("ernie_cls", "llama", "llama_lora", "llama_recompute", "pp_lcnet", "swin", "pp_liteseg"),
    *("ppyoloe", "diffusion_unet", "pinn", "deepfm_sparse", "rl_a2c"),
]
GENERATION = ["prefill", "decode", "paddleocr_vl"]
TWINS = {"ernie_cls", "llama", "swin", "pinn", "prefill", "decode"}
WARM_UP = 4
HEADER = """\
| Workload | Stock Paddle | The bridge | PyTorch | Kernel time in the engine | Largest relative difference |
|---|---:|---:|---:|---:|---:|
"""  # noqa: E501


def kernel_seconds() -> tuple[float, float]:
    """Returns the time so far in the engine, and in Paddle's own kernels."""
    import paddle_bridge

    [entry] = (p for p in paddle_bridge.report()["programs"] if p["entry_point"] == "dygraph")
    return entry["engine_seconds"], entry["paddle_seconds"]


def measure(name: str, runner: str) -> dict[str, object]:
    if name == "paddleocr_vl":
        sys.path.insert(0, str(LIBRARIES / "paddlex"))
        step = importlib.import_module("libraries.vision_language").paddleocr_vl()
    elif name in GENERATION:
        tables = importlib.import_module("libraries.generation")
        step = (tables.TORCH if runner == "torch" else tables.PADDLE)[name]()
    else:
        module = "torch_twins" if runner == "torch" else "training"
        step = importlib.import_module(f"libraries.{module}").WORKLOADS[name]()
    results = [step() for _ in range(3 if name == "decode" else WARM_UP)]
    before = kernel_seconds() if runner == "bridge" else None
    ms = typical_ms(step, turns=3 if name in GENERATION else None)
    figures = {"ms": ms, "peak MB": memory_mb("VmHWM"), "results": results}
    if before:
        engine, paddle = (now - then for now, then in zip(kernel_seconds(), before, strict=True))
        figures["share"] = engine / (engine + paddle)
    return figures


def compare(name: str) -> dict[str, Figures | None]:
    def job(runner: str) -> tuple[tuple[str, ...], dict[str, str]]:
        folder = LIBRARIES / ("torch" if runner == "torch" else "paddle")
        variables = {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
        return (name, "--worker", runner), variables | (BRIDGE if runner == "bridge" else {})

    runners = ["paddle", "bridge", *["torch"] * (name in TWINS)]
    return figures_in_turns(__file__, {runner: job(runner) for runner in runners})


def row(name: str, runs: dict) -> str:
    times = (f"{runs[r]['ms']:,.1f}" if runs.get(r) else "" for r in ("paddle", "bridge", "torch"))
    pairs = zip(runs["bridge"]["results"], runs["paddle"]["results"], strict=True)
    difference = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    return f"| {name} | {' | '.join(times)} | {runs['bridge']['share']:.1%} | {difference:.0e} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=TRAINING + GENERATION)
    parser.add_argument("--write", action="store_true", help="put the table in docs/dygraph.md")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print("\n" + json.dumps(measure(args.workloads[0], args.worker)))
    table, leads = HEADER, []
    sys.stdout.write(HEADER)
    for name in args.workloads:
        runs = compare(name)
        table += (line := row(name, runs))
        peaks = ", ".join(f"{runner} {run['peak MB']}" for runner, run in runs.items() if run)
        print(f"{line.strip()} peak MB: {peaks}", flush=True)
        if name in TRAINING and runs.get("torch"):
            leads.append(runs["torch"]["ms"] / runs["bridge"]["ms"])
    if leads:
        print(f"Training is {statistics.geometric_mean(leads):.2f}x as fast as in PyTorch.")
    if args.write:
        page = ROOT / "docs" / "dygraph.md"
        text = re.sub(r"(?m)^\| Workload \|.*\n(\|.*\n)*", lambda _: table, page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    return None


if __name__ == "__main__":
    main()
