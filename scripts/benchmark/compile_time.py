"""Time compilation on a cold cache: ResNet-50, and one model at two depths.

    python compile_time.py

Each figure is the first training step less the second, so it includes making oneDNN's primitives.
"""

import os
import subprocess
import sys
import tempfile
import time

from workloads import WORKLOADS, Workload

DEPTHS = (20, 200)


def deep(blocks: int) -> Workload:
    from paddle import nn
    from paddle_models import MODELS

    def block() -> nn.Layer:
        return nn.Sequential(nn.Conv2D(16, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU())

    MODELS["deep"] = lambda: nn.Sequential(
        *(block() for _ in range(blocks)), nn.Flatten(), nn.Linear(16 * 8 * 8, 10)
    )
    return Workload("deep", (4, 16, 8, 8), "momentum")


def measure(name: str) -> None:
    from measure import static

    import paddle_bridge

    step = static(deep(int(name)) if name.isdigit() else WORKLOADS[name])
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    report = paddle_bridge.report()
    offloaded = "{ops_offloaded} of {ops_total} ops".format(**report)
    label = f"{name} blocks" if name.isdigit() else name
    print(f"{label:16} {offloaded:20} {seconds[0] - seconds[1]:6.2f} s", flush=True)


def main() -> None:
    for name in ("train-resnet50", *map(str, DEPTHS)):
        with tempfile.TemporaryDirectory() as empty:
            env = os.environ | {"FLAGS_use_bridge": "1", "XDG_CACHE_HOME": empty}
            subprocess.run([sys.executable, "-W", "ignore", __file__, name], env=env, check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
