"""Measures the flag's cost to dygraph code that it cannot speed up, and memory as sizes change.

python dygraph.py
"""

import json
import statistics
import sys
from collections.abc import Callable

import numpy as np
from processes import BRIDGE, Figures, figures_of, memory_mb, show
from turns import figures_in_turns, typical_ms

ROUNDS, STEPS = 3, 1000


def trainer(model) -> Callable[..., None]:
    import paddle

    optimizer = paddle.optimizer.Adam(1e-4, parameters=model.parameters())

    def step(x) -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def overhead(kind: str) -> Figures:
    import paddle
    from paddle import nn

    class Branching(nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.weight = self.create_parameter([64, 64])

        def forward(self, x):
            for _ in range(8):
                x = paddle.tanh(x @ self.weight) if x.abs().mean() > 0 else x
            return x

    tiny = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 2))
    step, x = trainer(tiny if kind == "tiny" else Branching()), paddle.randn([8, 64])
    return {"ms": typical_ms(lambda: step(x))}


def changing_sizes() -> Figures:
    import paddle
    from paddle_models import Encoder

    step, rng, resident = trainer(Encoder(64, 4, 2)), np.random.default_rng(0), {}
    for done in range(1, STEPS + 1):
        step(paddle.randint(0, 100, [int(rng.integers(2, 17)), int(rng.integers(8, 65))]))
        if done in (STEPS // 4, STEPS // 2, STEPS):
            resident[f"MB after {done}"] = memory_mb("VmRSS")
    return resident


def results() -> dict[str, dict[str, Figures]]:
    sides = {"bridge": BRIDGE, "paddle": {}}
    found = {}
    for kind in ("tiny", "branching"):
        jobs = {name: (("overhead", kind), flags) for name, flags in sides.items()}
        rounds = [figures_in_turns(__file__, jobs) for _ in range(ROUNDS)]
        found[kind] = {
            name: {"ms": statistics.median(each[name]["ms"] for each in rounds)} for name in sides
        }
    return found | {"sizes": {"bridge": figures_of(__file__, "changing_sizes", **BRIDGE)}}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        show(results())
