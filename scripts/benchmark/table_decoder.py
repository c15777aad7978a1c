"""Times a table decoder's loop of 200 steps in the Predictor and in ONNX Runtime, on one thread.

    python table_decoder.py [rows]

The decoder is an attention GRU of SLANet's sizes with random weights, written as PaddleOCR's users
export it. Its ONNX twin has the same weights. This needs the packages `onnx` and `onnxruntime`.
"""

import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from processes import BRIDGE, Figures, figures_of, show
from turns import figures_in_turns, typical_ms

STEPS, PIXELS, CHANNELS, HIDDEN, TOKENS, CORNERS = 200, 256, 96, 256, 50, 8
END = TOKENS - 1  # its bias keeps it from being chosen, so that all steps run
Run = Callable[[np.ndarray], list[np.ndarray]]


def paddle_model() -> Any:
    import paddle
    from paddle import nn
    from paddle.nn import functional

    class Decoder(nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.key = nn.Linear(CHANNELS, HIDDEN, bias_attr=False)
            self.query = nn.Linear(HIDDEN, HIDDEN)
            self.match = nn.Linear(HIDDEN, 1, bias_attr=False)
            self.cell = nn.GRUCell(CHANNELS + TOKENS, HIDDEN)
            self.tag = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, TOKENS))
            self.box = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, CORNERS))

        def forward(self, features: Any) -> tuple[Any, Any]:
            rows = features.shape[0]
            hidden, token = paddle.zeros([rows, HIDDEN]), paddle.zeros([rows], "int32")
            tags, boxes = paddle.zeros([rows, STEPS, TOKENS]), paddle.zeros([rows, STEPS, CORNERS])
            tokens = paddle.zeros([rows, STEPS], "int32")
            for i in range(paddle.to_tensor(STEPS)):
                mixed = (self.key(features) + self.query(hidden).unsqueeze(1)).tanh()
                shares = functional.softmax(self.match(mixed), 1).transpose([0, 2, 1])
                given = [(shares @ features).squeeze(1), functional.one_hot(token, TOKENS)]
                hidden, _ = self.cell(paddle.concat(given, 1), hidden)
                tag = self.tag(hidden)
                token = tag.argmax(1, dtype="int32")
                tags[:, i, :] = tag
                boxes[:, i, :] = functional.sigmoid(self.box(hidden))
                tokens[:, i] = token
                if (tokens == END).any(-1).all():
                    break
            return functional.softmax(tags), boxes

    paddle.seed(0)
    model = Decoder()
    model.tag[1].bias.set_value(-10 * np.eye(TOKENS, dtype="float32")[END])
    model.eval()
    return model


def onnx_twin(weights: dict[str, np.ndarray]) -> Any:
    """Builds the same loop in ONNX. Its results are scan outputs, which is the fastest form."""
    from onnx import numpy_helper, parser

    def linear(layer: str, x: str) -> str:
        name = layer.replace(".", "_")
        return f"Gemm({x}, {name}_weight, {name}_bias)"

    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        decoder (float[N, P, {CHANNELS}] features, float[N, {HIDDEN}] zeros, int64[N] first)
            => (float[N, S, {TOKENS}] tags, float[N, S, {CORNERS}] boxes)
            <int64 steps = {{{STEPS}}}, int64 depth = {{{TOKENS}}}, int64 end = {{{END}}},
             int64[1] axis = {{1}}, float[2] bits = {{0, 1}}, bool yes = {{1}}> {{
            h, t, e, all_tags, all_boxes = Loop(steps, yes, zeros, first, first) <body = step (
                int64 i, bool going, float[N, {HIDDEN}] hidden, int64[N] token, int64[N] ended
            ) => (
                bool goes_on, float[N, {HIDDEN}] next, int64[N] chosen, int64[N] now_ended,
                float[N, {TOKENS}] tag, float[N, {CORNERS}] box
            ) {{
                keys = MatMul(features, key_weight)
                query = {linear("query", "hidden")}
                queries = Unsqueeze(query, axis)
                summed = Add(keys, queries)
                mixed = Tanh(summed)
                matches = MatMul(mixed, match_weight)
                row = Transpose<perm = [0, 2, 1]>(matches)
                shares = Softmax(row)
                contexts = MatMul(shares, features)
                context = Squeeze(contexts, axis)
                hot = OneHot(token, depth, bits)
                given = Concat<axis = 1>(context, hot)
                x = Gemm<transB = 1>(given, cell_weight_ih, cell_bias_ih)
                y = Gemm<transB = 1>(hidden, cell_weight_hh, cell_bias_hh)
                xr, xz, xc = Split<axis = 1>(x)
                yr, yz, yc = Split<axis = 1>(y)
                sr = Add(xr, yr)  r = Sigmoid(sr)
                sz = Add(xz, yz)  z = Sigmoid(sz)
                reset = Mul(r, yc)  sc = Add(xc, reset)  c = Tanh(sc)
                change = Sub(hidden, c)  kept = Mul(change, z)  next = Add(kept, c)
                tag0 = {linear("tag.0", "next")}
                tag = {linear("tag.1", "tag0")}
                box0 = {linear("box.0", "next")}
                box1 = {linear("box.1", "box0")}
                box = Sigmoid(box1)
                chosen = ArgMax<axis = 1, keepdims = 0>(tag)
                is_end = Equal(chosen, end)
                ends = Cast<to = 7>(is_end)
                now_ended = Max(ended, ends)
                least = ReduceMin<keepdims = 0>(now_ended)
                done = Cast<to = 9>(least)
                goes_on = Not(done)
            }}>
            by_row = Transpose<perm = [1, 0, 2]>(all_tags)
            tags = Softmax(by_row)
            boxes = Transpose<perm = [1, 0, 2]>(all_boxes)
        }}""")
    named = (numpy_helper.from_array(w, name.replace(".", "_")) for name, w in weights.items())
    model.graph.initializer.extend(named)
    return model


def export(folder: Path, rows: int) -> Figures:
    """Saves both models, an input, and what Paddle's own ops make of it."""
    import paddle

    model = paddle_model()
    features = np.random.default_rng(0).standard_normal((rows, PIXELS, CHANNELS), np.float32)
    with paddle.no_grad():
        np.savez(folder / "case", features, *(y.numpy() for y in model(paddle.to_tensor(features))))
    weights = {name: weight.numpy() for name, weight in model.state_dict().items()}
    (folder / "model.onnx").write_bytes(onnx_twin(weights).SerializeToString())
    warnings.simplefilter("ignore")
    paddle.jit.save(model, str(folder / "model"), [paddle.static.InputSpec([-1, -1, CHANNELS])])
    return {"rows": rows}


def predictor(folder: Path) -> Run:
    from paddle import inference

    config = inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    config.disable_mkldnn()  # with which stock Paddle cannot run this model
    config.set_cpu_math_library_num_threads(1)
    served = inference.create_predictor(config)

    def run(features: np.ndarray) -> list[np.ndarray]:
        served.get_input_handle(served.get_input_names()[0]).copy_from_cpu(features)
        served.run()
        return [served.get_output_handle(name).copy_to_cpu() for name in served.get_output_names()]

    return run


def onnx_runtime(folder: Path) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def run(features: np.ndarray) -> list[np.ndarray]:
        zeros, first = (
            np.zeros((len(features), HIDDEN), "float32"),
            np.zeros(len(features), "int64"),
        )
        return session.run(None, {"features": features, "zeros": zeros, "first": first})

    return run


def timed(run: Run, folder: Path) -> Figures:
    features, *expected = np.load(folder / "case.npz").values()
    for actual, wanted in zip(run(features), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)
    return {"ms": typical_ms(lambda: run(features), turns=6)}


def results(rows: int = 1) -> dict[str, dict[str, Figures]]:
    one = {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        figures_of(__file__, "export", folder, rows, **one)
        jobs = {
            "bridge": (("predictor", folder), {**BRIDGE, **one, "FLAGS_bridge_strict": "1"}),
            "paddle": (("predictor", folder), one),
            "onnxruntime": (("onnx_runtime", folder), one),
        }
        found = figures_in_turns(__file__, jobs)
    return {f"{STEPS} steps": {name: figures or {} for name, figures in found.items()}}


if __name__ == "__main__":
    match sys.argv[1:]:
        case "export", folder, rows:
            print(json.dumps(export(Path(folder), int(rows))))
        case ("predictor" | "onnx_runtime") as runner, folder:
            print(json.dumps(timed(globals()[runner](Path(folder)), Path(folder))))
        case arguments:
            show(results(*map(int, arguments)))
