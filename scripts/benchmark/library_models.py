"""Times unedited models from Paddle's own libraries, beside their twins in PyTorch.

    python library_models.py [WORKLOAD ...]

Needs `scripts/install-libraries --peers` and PyTorch. FULL=1 gives the published sizes, and
DROPOUT=1 keeps each library's dropout.
"""

import argparse
import importlib
import json
import sys
from collections.abc import Collection
from pathlib import Path

from processes import BRIDGE, Figures, memory_mb, show
from turns import failed_jobs, figures_in_turns, typical_ms

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / "build" / "libraries"
TRAINING = [
    *("ernie_cls", "llama", "llama_lora", "llama_recompute", "pp_lcnet", "swin", "pp_liteseg"),
    *("ppyoloe", "diffusion_unet", "pinn", "deepfm_sparse", "rl_a2c"),
]
GENERATION = ["prefill", "decode", "paddleocr_vl"]
TWINS = ["ernie_cls", "llama", "swin", "pinn", "prefill", "decode"]
RUNNERS = ("paddle", "bridge", "torch")
WARM_UP = 4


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


def compare(name: str, runners: Collection[str] = RUNNERS) -> dict[str, Figures]:
    """Returns each runner's figures, and how far the bridge's results are from stock Paddle's."""

    def job(runner: str) -> tuple[tuple[str, ...], dict[str, str]]:
        folder = LIBRARIES / ("torch" if runner == "torch" else "paddle")
        variables = {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
        return (name, "--worker", runner), variables | (BRIDGE if runner == "bridge" else {})

    jobs = {runner: job(runner) for runner in runners if runner != "torch" or name in TWINS}
    runs = figures_in_turns(__file__, jobs)
    if failed := failed_jobs(runs):
        raise SystemExit(f"{name} failed. To see why, add: --worker {failed[0]}")
    results = {runner: run.pop("results") for runner, run in runs.items()}
    if "paddle" in results:
        pairs = zip(results["bridge"], results["paddle"], strict=True)
        runs["bridge"]["difference"] = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=TRAINING + GENERATION)
    parser.add_argument("--worker", choices=RUNNERS, help="time only this one, in this process")
    args = parser.parse_args()
    for name in args.workloads:
        if args.worker:
            print("\n" + json.dumps(measure(name, args.worker)))
        else:
            show({name: compare(name)})


if __name__ == "__main__":
    main()
