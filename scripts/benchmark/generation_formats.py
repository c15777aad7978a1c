"""Times PaddleNLP's `generate()` with SmolLM2's weights in float32, in bfloat16 and under int8.

    python generation_formats.py [--requests]

`--requests` instead serves 200 requests of different lengths, and counts memory and compilations.
Needs `scripts/install-libraries --peers`.
"""

import json
import sys
from pathlib import Path

import numpy as np
from inference_modes import LIBRARIES, REQUESTS, compilations
from processes import BRIDGE, figures_of, memory_mb, show
from turns import figures_in_turns, typical_ms

FOLDER = Path(__file__).parents[2] / "build" / "libraries" / "smollm2"
VARIABLES = LIBRARIES | BRIDGE | {"HF_HUB_OFFLINE": "1"}
FORMATS = {
    "float32": ("float32", "fp32"),
    "bfloat16": ("bfloat16", "fp32"),
    "int8": ("float32", "int8"),
}
TOKENS = 32


def load(dtype: str):
    import paddle
    from paddlenlp.transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(str(FOLDER), convert_from_torch=True, dtype=dtype)
    model.eval()

    def generate(length: int, tokens: int) -> None:
        ids = paddle.to_tensor(np.random.default_rng(length).integers(100, 9000, (1, length)))
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        mask = paddle.ones_like(ids)
        model.generate(ids, attention_mask=mask, decode_strategy="greedy_search", **options)[
            0
        ].numpy()

    return generate


def decode(dtype: str) -> dict[str, float]:
    import paddlenlp.transformers  # noqa: F401  (so that its own memory is not counted)

    before, generate = memory_mb("VmRSS"), load(dtype)
    for length in (17, 19, 21, 23):
        generate(length, 6)
    ms = typical_ms(lambda: generate(20, TOKENS), turns=3)
    return {"ms for a token": ms / TOKENS, "MB": memory_mb("VmRSS") - before}


def serve() -> dict[str, float]:
    generate, figures = load("float32"), {}
    for count, length in enumerate(np.random.default_rng(0).permutation(REQUESTS) + 2, 1):
        generate(int(length), 3)
        if count in (3, REQUESTS // 4, REQUESTS):
            figures[f"MB after {count}"] = memory_mb("VmRSS")
            figures[f"compilations after {count}"] = compilations()
    return figures


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print("\n" + json.dumps(decode(sys.argv[2]) if sys.argv[2:] else serve()))
    elif sys.argv[1:] == ["--requests"]:
        show({"requests": {"float32": figures_of(__file__, "--worker", **VARIABLES)}})
    else:
        jobs = {
            name: (("--worker", dtype), VARIABLES | {"FLAGS_bridge_precision": precision})
            for name, (dtype, precision) in FORMATS.items()
        }
        show({"decode": {n: f or {} for n, f in figures_in_turns(__file__, jobs).items()}})
