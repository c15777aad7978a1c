"""Defines a tiny Llama, written as PaddleNLP writes one for half types."""

import paddle
from paddle import nn

WORDS, WIDTH, HEADS, SHARED_HEADS, HEAD = 96, 64, 4, 2, 16


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter(
            [WIDTH], default_initializer=nn.initializer.Uniform(0.5, 1)
        )

    def forward(self, x):
        variance = x.astype("float32").pow(2).mean(-1, keepdim=True)
        return (paddle.rsqrt(variance + 1e-5) * x).astype(x.dtype) * self.weight


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


def _rotated(x, angles):
    turned = paddle.concat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
    return x * angles.cos().astype(x.dtype) + turned * angles.sin().astype(x.dtype)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norms = nn.LayerList([Norm(), Norm()])
        self.query, self.out = _linear(WIDTH, WIDTH), _linear(WIDTH, WIDTH)
        self.key, self.value = (_linear(WIDTH, SHARED_HEADS * HEAD) for _ in range(2))
        self.gate, self.up, self.down = _linear(WIDTH, 80), _linear(WIDTH, 80), _linear(80, WIDTH)

    def forward(self, x, angles, mask, cache):
        normed = self.norms[0](x)
        query, *new = (
            layer(normed).reshape([0, 0, heads, HEAD]).transpose([0, 2, 1, 3])
            for layer, heads in (
                (self.query, HEADS),
                (self.key, SHARED_HEADS),
                (self.value, SHARED_HEADS),
            )
        )
        new[0] = _rotated(new[0], angles)
        cache = (
            [paddle.concat(pair, 2) for pair in ((cache[0], new[0]), (cache[1], new[1]))]
            if cache
            else new
        )
        keys, values = (
            c.unsqueeze(2).tile([1, 1, HEADS // SHARED_HEADS, 1, 1]).flatten(1, 2) for c in cache
        )
        scores = paddle.matmul(_rotated(query, angles) / HEAD**0.5, keys, transpose_y=True)
        weights = nn.functional.softmax(scores + mask.astype(x.dtype), dtype="float32")
        x += self.out((weights.astype(x.dtype) @ values).transpose([0, 2, 1, 3]).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed)), cache


class Llama(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks, self.norm = nn.LayerList([Block(), Block()]), Norm()

    def forward(self, ids):
        return self.step(ids, [None] * len(self.blocks))[0]

    def step(self, ids, caches):
        """Returns the logits of these tokens, and the caches with their keys and values added."""
        past = caches[0][0].shape[2] if caches[0] else 0
        seen = paddle.arange(past + ids.shape[1], dtype="float32")
        positions = seen[past:].unsqueeze(1)
        angles = positions * (100.0 ** -paddle.arange(0, 1, 2 / HEAD, dtype="float32")).tile([2])
        x, mask, grown = self.embedding(ids), (seen > positions).astype("float32") * -1e4, []
        for i, block in enumerate(self.blocks):
            x, cache = block(x, angles, mask, caches[i])
            grown.append(cache)
        return paddle.matmul(self.norm(x), self.embedding.weight, transpose_y=True), grown


def llama(dtype, rounded_to=None):
    """Returns the same model on each call. Its weights are first rounded to `rounded_to`."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        return Llama().to(dtype=rounded_to or dtype).to(dtype=dtype)
