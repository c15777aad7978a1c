"""Reads an image with PaddleOCR-VL's own code from `paddlex`, with random weights and 2 + 2 layers.

The other sizes are the published ones, except the vocabulary. A step generates 16 tokens, and
returns their sum times their score, so that runs can be compared.
"""

import os

import numpy as np

os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"

WORDS, LAYERS, NEW_TOKENS = 8000, 2, 16
IMAGE_START, IMAGE = WORDS - 1, WORDS - 2
PATCHES = 16, 24  # an image of 224 by 336 pixels


def paddleocr_vl(narrower: int = 1):
    import paddle
    from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl import (
        PaddleOCRVLForConditionalGeneration as Model,
    )

    paddle.seed(0)
    vision = {
        **{"hidden_size": 1152 // narrower, "intermediate_size": 4304 // narrower},
        **{"num_attention_heads": 16 // narrower, "num_hidden_layers": LAYERS, "image_size": 384},
    }
    config = Model.config_class(
        vocab_size=WORDS,
        hidden_size=1024 // narrower,
        intermediate_size=3072 // narrower,
        num_hidden_layers=LAYERS,
        num_attention_heads=16 // narrower,
        num_key_value_heads=2,
        image_token_id=IMAGE,
        vision_start_token_id=IMAGE_START,
        rope_scaling={"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"},
        rope_theta=500_000,
        vision_config=vision,
    )
    model = Model(config)
    model.eval()
    patches = int(np.prod(PATCHES))
    pixels = np.random.default_rng(0).standard_normal((patches, 3, 14, 14), "float32")
    ids = [[5, 6, IMAGE_START, *[IMAGE] * (patches // 4), 7, 8, 9]]

    def step():
        inputs = {
            "input_ids": paddle.to_tensor(ids),
            "attention_mask": paddle.ones([1, len(ids[0])], "int64"),
            "pixel_values": paddle.to_tensor(pixels),
            "image_grid_thw": paddle.to_tensor([[1, *PATCHES]]),
        }
        tokens, score = model.generate(inputs, max_new_tokens=NEW_TOKENS)
        return sum(tokens[0].tolist()) * float(score)

    return step
