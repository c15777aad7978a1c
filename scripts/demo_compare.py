"""Runs demo_train.py without and with the bridge, and prints the two results side by side."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("demo_train.py")
ROWS = {
    "accuracy": ("Test accuracy", "{:.1%}"),
    "step_ms": ("Median training step", "{:.1f} ms"),
    "total_s": ("All steps, with compiling", "{:.1f} s"),
}


def train(title: str, **variables: str) -> dict[str, float]:
    print(f"\n{title}", flush=True)
    environment = os.environ | {"GLOG_minloglevel": "2"} | variables
    run = subprocess.run(
        [sys.executable, SCRIPT], env=environment, stdout=subprocess.PIPE, check=True
    )
    results: dict[str, float] = json.loads(run.stdout.splitlines()[-1])
    return results


def main() -> None:
    stock = train(f"python {SCRIPT.name}", FLAGS_use_bridge="0")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        title = f"FLAGS_use_bridge=1 python {SCRIPT.name}"
        bridge = train(title, FLAGS_use_bridge="1", FLAGS_bridge_report=str(path))
        report = json.loads(path.read_text())
    if not report["engine_runs"]:
        raise SystemExit("The engine did not run.")

    print(f"\n{'':28}{'Paddle':>10}{'Bridge':>10}")
    for key, (label, style) in ROWS.items():
        print(f"{label:28}{style.format(stock[key]):>10}{style.format(bridge[key]):>10}")
    threads = max(program["threads"] for program in report["programs"])
    print(
        f"\nA step is {stock['step_ms'] / bridge['step_ms']:.1f} times as fast. The engine ran "
        f"{report['ops_offloaded']} of {report['ops_total']} ops, on {threads} thread(s); "
        "stock Paddle defaults to one."
    )


if __name__ == "__main__":
    main()
