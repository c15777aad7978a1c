"""Times one exported decoding step of SmolLM2-135M in Paddle's Predictor and in ONNX Runtime.

    python exported_decoder.py [RUNNER ...] [--cached N ...] [--folder FOLDER]

Needs `scripts/install-libraries --peers`. The first run exports PaddleNLP's Llama. The step takes
ids, their positions and the KV cache, and returns logits and the grown cache, which the next step
is fed. `top logit` shows that the runners agree.
"""

import argparse
import json
import resource
from collections.abc import Callable
from pathlib import Path

import numpy as np
from processes import BRIDGE, THREADS, Figures, figures_of, memory_mb, show
from turns import figures_in_turns, typical_ms

LIBRARIES = Path(__file__).parents[2] / "build" / "libraries"
LAYERS, KV_HEADS, FEATURES = 30, 3, 64
TOKEN = 1000
STEPS = 32  # after which the cache starts again, so that its length stays near what was asked for
RUNNERS = {
    "paddle": {},
    "bridge": BRIDGE | {"FLAGS_bridge_strict": "1"},
    "onnxruntime": {"PYTHONPATH": str(LIBRARIES / "onnx")},
}
# A step maps a position and the cache to logits and the grown cache.
Step = Callable[[int, list], tuple[np.ndarray, list]]


def export_paddle(folder: Path) -> None:
    import paddle
    from libraries.generation import paddle_model
    from paddle.static import InputSpec

    class Decoder(paddle.nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.model = paddle_model()

        def forward(self, ids, positions, cache):
            seen = paddle.arange(cache[0].shape[1] + ids.shape[1])
            logits, grown = self.model(
                ids,
                position_ids=positions,
                attention_mask=seen <= positions.unsqueeze(-1),
                past_key_values=[(cache[2 * i], cache[2 * i + 1]) for i in range(LAYERS)],
                use_cache=True,
            )
            return logits, grown

    cache = [InputSpec([-1, -1, KV_HEADS, FEATURES], name=f"past{i}") for i in range(2 * LAYERS)]
    specs = [InputSpec([-1, -1], "int64", name) for name in ("ids", "positions")]
    step = paddle.jit.to_static(Decoder(), input_spec=[*specs, cache], full_graph=True)
    paddle.jit.save(step, str(folder / "step"))


def export_onnx(folder: Path) -> None:
    from libraries import onnx_decoder

    onnx_decoder.write(LIBRARIES / "smollm2", folder / "step.onnx")


def in_predictor(folder: Path, cache: list[np.ndarray]) -> tuple[Step, list]:
    import paddle

    config = paddle.inference.Config(str(folder / "step.json"), str(folder / "step.pdiparams"))
    config.disable_gpu()
    config.disable_glog_info()
    config.disable_mkldnn()
    config.set_cpu_math_library_num_threads(THREADS)
    predictor = paddle.inference.create_predictor(config)

    def step(position: int, past: list) -> tuple[np.ndarray, list]:
        fed = (paddle.to_tensor(np.array([[n]])) for n in (TOKEN, position))
        logits, *grown = predictor.run([*fed, *past])
        return logits.numpy(), grown

    return step, [paddle.to_tensor(each) for each in cache]


def in_onnxruntime(folder: Path, cache: list[np.ndarray]) -> tuple[Step, list]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(folder / "step.onnx", options, ["CPUExecutionProvider"])

    def step(position: int, past: list) -> tuple[np.ndarray, list]:
        last, total = np.array([position], "int32"), np.array(position + 1, "int32")
        fed = {f"past{i}": each for i, each in enumerate(past)}
        fed |= {"ids": np.array([[TOKEN]]), "last": last, "total": total}
        logits, *grown = session.run(None, fed)
        return logits, grown

    return step, [np.ascontiguousarray(each.swapaxes(1, 2)) for each in cache]


def measure(runner: str, folder: Path, cached: int) -> Figures:
    load = in_onnxruntime if runner == "onnxruntime" else in_predictor
    random, shape = np.random.default_rng(0), (1, cached, KV_HEADS, FEATURES)
    step, start = load(folder, [random.random(shape, "float32") for _ in range(2 * LAYERS)])
    cache, count = start, 0

    def decode() -> np.ndarray:
        nonlocal cache, count
        logits, cache = step(cached + count % STEPS, cache if count % STEPS else start)
        count += 1
        return logits

    def faults() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    top = [float(decode().max()) for _ in range(4)][-1]
    steps_before, faults_before = count, faults()
    ms = typical_ms(decode)
    return {
        "ms": ms,
        "peak MB": memory_mb("VmHWM"),
        "page faults a step": (faults() - faults_before) / (count - steps_before),
        "top logit": top,
    }


def export(folder: Path) -> None:
    """Writes whichever of the two models is missing."""
    folder.mkdir(parents=True, exist_ok=True)
    for library, file in (("paddle", "step.json"), ("onnx", "step.onnx")):
        if not (folder / file).exists():
            path = str(LIBRARIES / library)
            figures_of(__file__, "--export", library, "--folder", folder, PYTHONPATH=path)


def compare(runners: list[str], folder: Path, cached: int) -> dict[str, Figures]:
    options = "--worker", "--cached", str(cached), "--folder", str(folder)
    jobs = {runner: ((runner, *options), RUNNERS[runner]) for runner in runners}
    return {runner: found or {} for runner, found in figures_in_turns(__file__, jobs).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runners", nargs="*", default=list(RUNNERS))
    parser.add_argument("--cached", nargs="+", type=int, default=[128, 1024])
    parser.add_argument("--folder", type=Path, default=LIBRARIES / "smollm2-step")
    parser.add_argument("--export", help=argparse.SUPPRESS)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.export:
        {"paddle": export_paddle, "onnx": export_onnx}[args.export](args.folder)
        print(json.dumps({"exported": 1}))
    elif args.worker:
        print(json.dumps(measure(args.runners[0], args.folder, args.cached[0])))
    else:
        export(args.folder)
        show({f"{n} tokens cached": compare(args.runners, args.folder, n) for n in args.cached})


if __name__ == "__main__":
    main()
