"""Chooses between reduced and published sizes, alike for Paddle's models and their twins."""

import os

SMALL = os.environ.get("FULL") != "1"


def size(full, small):
    return small if SMALL else full


# The published sizes are SmolLM2-135M's.
LLAMA = {
    "vocab_size": size(49152, 8000),
    "hidden_size": size(576, 256),
    "num_hidden_layers": size(30, 4),
    "intermediate_size": size(1536, 768),
    "num_attention_heads": size(9, 4),
    "num_key_value_heads": size(3, 2),
    "max_position_embeddings": 512,
}
