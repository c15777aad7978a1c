"""Compares FLAGS_bridge_precision=int8 with float32 and with llama.cpp's q8_0, on SmolLM2-135M.

    python int8_decoder.py [--llama-bench PROGRAM] [--text FILE] [--cached N] [--folder FOLDER]

It times the step of `exported_decoder.py`. With `--llama-bench`, which needs the `gguf` package,
that program takes turns with the bridge. With `--text`, it gives the perplexity of both precisions.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

import exported_decoder
import numpy as np
from exported_decoder import FEATURES, KV_HEADS, LAYERS, LIBRARIES, STEPS
from processes import BRIDGE, THREADS, Figures, figures_of, show
from turns import figures_in_turns, typical_ms

CHECKPOINT = LIBRARIES / "smollm2"
PRECISIONS = {name: BRIDGE | {"FLAGS_bridge_precision": name} for name in ("fp32", "int8")}
WINDOW, WINDOWS = 512, 4  # perplexity is taken over this many separate runs of tokens


def write_gguf(path: Path) -> None:
    """Writes the checkpoint with its matrices in q8_0, and without a tokenizer."""
    import gguf
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors.numpy import load_file

    config = json.loads((CHECKPOINT / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(LAYERS)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names, q8_0 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for source, stored in load_file(CHECKPOINT / "model.safetensors").items():
        name, weight = names.get_name(source, try_suffixes=[".weight"]), stored.astype("float32")
        if "q_proj" in source or "k_proj" in source:  # llama.cpp rotates neighbouring features
            weight = weight.reshape(-1, 2, FEATURES // 2, weight.shape[1]).swapaxes(1, 2)
            weight = weight.reshape(stored.shape)
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama(program: Path, model: Path, cached: int) -> Figures:
    """Returns the time of a token, as llama-bench itself reports it."""
    options = {"m": model, "t": THREADS, "p": 0, "n": STEPS, "d": cached, "r": 2, "o": "json"}
    command = [program, *(str(x) for name, value in options.items() for x in (f"-{name}", value))]
    times = []

    def turn() -> None:
        [run] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        times.extend(nanoseconds / STEPS / 1e6 for nanoseconds in run["samples_ns"])

    typical_ms(turn)
    return {"ms": statistics.median(times)}


def perplexity(folder: Path, text: Path) -> Figures:
    import paddle
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json")).encode(text.read_text()).ids
    config = paddle.inference.Config(str(folder / "step.json"), str(folder / "step.pdiparams"))
    predictor, losses = paddle.inference.create_predictor(config), []
    past = [np.zeros((1, 0, KV_HEADS, FEATURES), "float32")] * (2 * LAYERS)
    for start in np.linspace(0, len(tokens) - WINDOW, WINDOWS, dtype=int):
        ids = np.array([tokens[start : start + WINDOW]])
        fed = map(paddle.to_tensor, (ids, np.arange(WINDOW)[None], *past))
        logits = predictor.run(list(fed))[0].numpy()[0, :-1]
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(WINDOW - 1), ids[0, 1:]])
    return {"perplexity": float(np.exp(np.mean(losses, dtype="float64")))}


def speeds(args: argparse.Namespace) -> dict[str, Figures]:
    options = "--cached", str(args.cached), "--folder", str(args.folder)
    jobs = {name: (("--worker", "step", *options), flags) for name, flags in PRECISIONS.items()}
    if args.llama_bench:
        if not (model := args.folder / "q8_0.gguf").exists():
            write_gguf(model)
        llama = "--worker", "llama", "--llama-bench", str(args.llama_bench), *options
        jobs["llama.cpp q8_0"] = llama, {}
    return {name: found or {} for name, found in figures_in_turns(__file__, jobs).items()}


def work(args: argparse.Namespace) -> Figures:
    if args.worker == "llama":
        return time_llama(args.llama_bench, args.folder / "q8_0.gguf", args.cached)
    if args.worker == "perplexity":
        return perplexity(args.folder, args.text)
    return exported_decoder.measure("bridge", args.folder, args.cached)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--cached", type=int, default=128)
    parser.add_argument("--folder", type=Path, default=LIBRARIES / "smollm2-step")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(work(args)))
    exported_decoder.export(args.folder)
    show({f"{args.cached} tokens cached": speeds(args)})
    if args.text:
        job = "--worker", "perplexity", "--text", args.text, "--folder", args.folder
        sides = {name: figures_of(__file__, *job, **flags) for name, flags in PRECISIONS.items()}
        show({args.text.name: sides})
    return None


if __name__ == "__main__":
    main()
