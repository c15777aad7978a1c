"""Defines a small language model that is written as PaddleNLP's are, and a decoding loop."""

import paddle
from paddle import nn

HEADS = 4


class Block(nn.Layer):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x, past):
        q, k, v = self.qkv(self.norm(x)).reshape([0, 0, HEADS, -1]).split(3, axis=-1)
        if past:
            k, v = paddle.concat([past[0], k], axis=1), paddle.concat([past[1], v], axis=1)
        scores = q.transpose([0, 2, 1, 3]) @ k.transpose([0, 2, 3, 1]) * 0.2
        mixed = nn.functional.softmax(scores) @ v.transpose([0, 2, 1, 3])
        x = x + mixed.transpose([0, 2, 1, 3]).flatten(2)
        return x + self.down(self.up(x).tanh()), (k, v)


class Decoder(nn.Layer):
    def __init__(self, width=32, hidden=64, layers=2, words=50):
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.LayerList(Block(width, hidden) for _ in range(layers))

    def forward(self, ids, cache=None):
        x, grown = self.table(ids), []
        for block, past in zip(self.blocks, cache or [None] * len(self.blocks), strict=True):
            x, present = block(x, past)
            grown.append(present)
        return self.head(x[:, -1]), grown


@paddle.no_grad()
def decode(model, ids, steps, cache=None):
    """Returns each step's logits, and each step's cache."""
    all_logits, caches = [], []
    for _ in range(steps):
        logits, cache = model(ids, cache)
        all_logits.append(logits.numpy())
        caches.append(cache)
        ids = paddle.to_tensor(all_logits[-1].argmax(-1, keepdims=True))
    return all_logits, caches


def prompt(batch, length):
    return paddle.arange(batch * length).reshape([batch, length]) % 50
