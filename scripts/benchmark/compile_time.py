"""Times compilation on a cold cache: ResNet-50, and one model at two depths.

    python compile_time.py

Each figure is the first training step less the second, so it includes making oneDNN's primitives.
"""

import json
import sys
import tempfile
import time

from processes import BRIDGE, Figures, figures_of, show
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
    ops = {"ops": report["ops_total"], "offloaded": report["ops_offloaded"]}
    print(json.dumps({"seconds": seconds[0] - seconds[1], **ops}))


def results() -> dict[str, Figures]:
    found = {}
    for label, name in {
        "ResNet-50": "train-resnet50",
        **{f"{n} blocks": n for n in DEPTHS},
    }.items():
        with tempfile.TemporaryDirectory() as empty:
            found[label] = figures_of(__file__, name, **BRIDGE, XDG_CACHE_HOME=empty)
    return found


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else show({"compilation": results()})
