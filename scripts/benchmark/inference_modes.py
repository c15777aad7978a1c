"""Times one model through the Predictor, in dygraph, and as loaded by `jit.load` and the Executor.

    python inference_modes.py [WORKLOAD ...]

The encoder is PaddleNLP's BERT at MiniLM's sizes, with random weights. Each of its requests has
another length. Needs `scripts/install-libraries`.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from processes import BRIDGE, figures_of, memory_mb, show
from turns import figures_in_turns, typical_ms

LIBRARIES = {"PYTHONPATH": str(Path(__file__).parents[2] / "build" / "libraries" / "paddle")}
BATCHES = {"resnet50": 1, "encoder": 8, "encoder_of_one": 1}
MODES = ["predictor", "dygraph", "jit.load", "load_inference_model"]
LENGTHS = [24, 87, 41, 128, 16, 60, 103, 33]
REQUESTS = 200


def model_of(workload: str):
    import paddle

    paddle.seed(0)
    if workload == "resnet50":
        model, spec = paddle.vision.models.resnet50(), ([None, 3, 224, 224], "float32")
    else:
        from paddlenlp.transformers import BertConfig, BertModel

        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        model, spec = BertModel(BertConfig(**sizes)), ([None, None], "int64")
    model.eval()
    return model, paddle.static.InputSpec(*spec)


def request(workload: str, length: int) -> np.ndarray:
    rng = np.random.default_rng(length)
    if workload == "resnet50":
        return rng.standard_normal((1, 3, 224, 224), "float32")
    return rng.integers(1, 30_000, (BATCHES[workload], length))


def runner(workload: str, mode: str, prefix: str) -> Callable[[np.ndarray], np.ndarray]:
    import paddle

    if mode == "predictor":
        config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
        predictor = paddle.inference.create_predictor(config)
        return lambda x: predictor.run([paddle.to_tensor(x)])[-1].numpy()
    if mode == "load_inference_model":
        paddle.enable_static()
        executor = paddle.static.Executor()
        program, [name], fetches = paddle.static.load_inference_model(prefix, executor)
        return lambda x: executor.run(program, {name: x}, fetches)[-1]
    model = model_of(workload)[0] if mode == "dygraph" else paddle.jit.load(prefix)
    model.eval()
    return paddle.no_grad()(lambda x: paddle.utils.flatten(model(paddle.to_tensor(x)))[-1].numpy())


def compilations() -> int:
    import paddle_bridge

    programs = paddle_bridge.report()["programs"]
    return sum(segment["variants"] for program in programs for segment in program["segments"])


def measure(workload: str, mode: str, prefix: str) -> dict[str, float]:
    if mode == "export":
        import paddle

        model, spec = model_of(workload)
        paddle.jit.save(model, prefix, [spec])
        return {"done": 1}
    run, arrays = runner(workload, mode, prefix), [request(workload, n) for n in LENGTHS]
    *_, result = map(run, arrays[:3])
    compiled, requests = compilations(), itertools.cycle(arrays)
    ms = typical_ms(lambda: run(next(requests)), calls=12 * len(arrays))
    figures = {"ms": ms, "result": float(np.abs(result).mean())}
    if workload == "encoder_of_one":
        lengths, before = np.random.default_rng(0).permutation(REQUESTS) + 2, 0
        for count, length in enumerate([lengths.max(), *lengths]):
            run(request(workload, length))
            before = before if count else memory_mb("VmRSS")
        figures[f"MB more after {REQUESTS} lengths"] = memory_mb("VmRSS") - before
    return figures | {"later compilations": compilations() - compiled}


def main() -> None:
    if sys.argv[1:2] == ["--worker"]:
        return print("\n" + json.dumps(measure(*sys.argv[2:])))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(BATCHES))
    for workload in parser.parse_args().workloads:
        with tempfile.TemporaryDirectory() as folder:
            prefix = f"{folder}/model"
            figures_of(__file__, "--worker", workload, "export", prefix, **LIBRARIES)
            jobs = {m: (("--worker", workload, m, prefix), LIBRARIES | BRIDGE) for m in MODES}
            show({workload: {m: f or {} for m, f in figures_in_turns(__file__, jobs).items()}})
    return None


if __name__ == "__main__":
    main()
