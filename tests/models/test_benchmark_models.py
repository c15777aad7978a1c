"""The benchmark's sequence models, at their full width."""

from pathlib import Path

import numpy as np
import paddle
import pytest

from support.graphs import assert_close
from support.models import classifier
from support.programs import bridged


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "benchmark")
    import paddle_models

    return paddle_models.MODELS


def without_dropout(model):
    for layer in model.sublayers():
        if isinstance(layer, paddle.nn.Dropout):
            layer.p = 0.0
        if isinstance(layer, paddle.nn.MultiHeadAttention):
            layer.dropout = 0.0
    return model


def tokens(*shape):
    rng = np.random.default_rng(0)
    return {"x": rng.integers(0, 8000, shape), "y": rng.integers(0, 10, shape[0])}


def clipped_adamw():
    return paddle.optimizer.AdamW(1e-4, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))


@pytest.mark.parametrize("name", ["encoder", "lstm"])
def test_training_follows_stock_paddle(models, name):
    program = classifier(lambda: without_dropout(models[name]()), tokens(4, 12), clipped_adamw)

    def losses():
        session = program.start()
        return np.array([session.run()[0] for _ in range(6)])

    expected = losses()
    with bridged() as activity:
        assert_close(losses(), expected, 1e-4)
    assert expected[-1] < expected[0]
    assert (len(activity.segments), activity.fallbacks) == (1, [])


def test_the_encoders_dropout_is_offloaded_too(models):
    with bridged() as activity:
        classifier(models["encoder"], tokens(4, 12), clipped_adamw).start().run()
    assert "dropout_grad" in activity.offloaded
