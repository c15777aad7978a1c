"""Writes SmolLM2's decoding step for ONNX Runtime, with that runtime's own fused operators."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def write(checkpoint: Path, path: Path) -> None:
    """The model takes `ids`, `last` and `total` positions, and a cache with its heads first."""
    config = json.loads((checkpoint / "config.json").read_text())
    weights = load_file(checkpoint / "model.safetensors")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    features, layers = config["hidden_size"] // heads, config["num_hidden_layers"]
    nodes, constants = [], []

    def constant(array: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(array.astype("float32"), f"c{len(constants)}"))
        return constants[-1].name

    def op(kind: str, *inputs: str, more: tuple[str, ...] = (), **attrs: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"v{len(nodes)}", *more], **attrs))
        return nodes[-1].output[0]

    def linear(x: str, *names: str) -> str:
        joined = np.concatenate([weights[f"model.{name}.weight"] for name in names])
        return op("MatMul", x, constant(joined.T))

    def norm(x: str, name: str) -> str:
        scale = constant(weights[f"model.{name}.weight"])
        return op("SimplifiedLayerNormalization", x, scale, epsilon=config["rms_norm_eps"])

    rates = config["rope_theta"] ** -(np.arange(0, features, 2) / features)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    rotation = constant(np.cos(angles)), constant(np.sin(angles))
    x = op("Gather", constant(weights["model.embed_tokens.weight"]), "ids")
    for i in range(layers):
        layer = f"layers.{i}"
        projections = (f"{layer}.self_attn.{each}_proj" for each in "qkv")
        qkv = linear(norm(x, f"{layer}.input_layernorm"), *projections)
        attended = op(
            "GroupQueryAttention",
            *(qkv, "", "", f"past{2 * i}", f"past{2 * i + 1}", "last", "total", *rotation),
            more=(f"grown{2 * i}", f"grown{2 * i + 1}"),
            domain="com.microsoft",
            num_heads=heads,
            kv_num_heads=kv_heads,
            do_rotary=1,
        )
        x = op("Add", x, linear(attended, f"{layer}.self_attn.o_proj"))
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{each}_proj") for each in ("gate", "up"))
        gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        x = op("Add", x, linear(gated, f"{layer}.mlp.down_proj"))
    logits = linear(norm(x, "norm"), "embed_tokens")

    def cache(name: str) -> list[onnx.ValueInfoProto]:
        shape = ["batch", kv_heads, name, features]
        return [declared(f"{name}{i}", TensorProto.FLOAT, shape) for i in range(2 * layers)]

    declared = helper.make_tensor_value_info
    inputs = [
        declared("ids", TensorProto.INT64, ["batch", "new"]),
        declared("last", TensorProto.INT32, ["batch"]),
        declared("total", TensorProto.INT32, []),
        *cache("past"),
    ]
    outputs = [declared(logits, TensorProto.FLOAT, None), *cache("grown")]
    graph = helper.make_graph(nodes, "step", inputs, outputs, constants)
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=9)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
