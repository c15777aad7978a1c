"""One training step of the smallest member of each family in `paddle.vision.models`."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.vision import models

from support.graphs import assert_close
from support.models import batch
from support.programs import Program, bridged

# How to make it, and images just large enough for its last layers.
FAMILIES = {
    "alexnet": (models.alexnet, (1, 3, 224, 224)),
    "densenet": (models.densenet121, (4, 3, 48, 48)),
    "googlenet": (models.googlenet, (1, 3, 224, 224)),
    "inception": (models.inception_v3, (2, 3, 107, 107)),
    "lenet": (models.LeNet, (4, 1, 28, 28)),
    "mobilenet_v1": (partial(models.mobilenet_v1, scale=0.25), (4, 3, 64, 64)),
    "mobilenet_v2": (partial(models.mobilenet_v2, scale=0.35), (4, 3, 64, 64)),
    "mobilenet_v3": (models.mobilenet_v3_small, (4, 3, 64, 64)),
    "resnet": (models.resnet18, (4, 3, 64, 64)),
    "resnext": (models.resnext50_32x4d, (4, 3, 48, 48)),
    "shufflenet": (models.shufflenet_v2_x0_25, (4, 3, 64, 64)),
    "squeezenet": (models.squeezenet1_1, (2, 3, 64, 64)),
    "vgg": (models.vgg11, (1, 3, 32, 32)),
}


def make_well_conditioned(model):
    """Without this, stock Paddle's own gradients move by 2% when its input moves by one rounding.

    The cause is activations that cross a kink, so batch norm is biased to put few of them near one.
    """
    layers = model.sublayers()
    clear_of_kinks = 6.0 if any(isinstance(layer, nn.Hardswish) for layer in layers) else 3.0
    for layer in layers:
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        if isinstance(layer, nn.BatchNorm | nn.BatchNorm2D):
            start = nn.initializer.Constant(clear_of_kinks)
            layer.bias = layer.create_parameter(layer.bias.shape, default_initializer=start)
    return model


def training_step(make_model, shape):
    """Fetches the loss and every gradient."""

    def build(x, y):
        heads = make_well_conditioned(make_model(num_classes=10))(x)
        heads = heads if isinstance(heads, list | tuple) else [heads]
        loss = sum(nn.functional.cross_entropy(logits, y) for logits in heads)
        _, pairs = paddle.optimizer.SGD(0.01).minimize(loss)
        return loss, *(gradient for _, gradient in pairs)

    return Program(build, batch(*shape), dynamic=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_step_is_offloaded_and_follows_stock_paddle(family):
    program = training_step(*FAMILIES[family])
    expected_loss, *expected = program.start().run()
    with bridged() as activity:
        loss, *gradients = program.start().run()
    assert (len(activity.segments), activity.fallbacks) == (1, [])
    assert_close(loss, expected_loss, 1e-4)
    sizes = np.array([np.linalg.norm(gradient) for gradient in expected])
    errors = np.array([np.linalg.norm(a - b) for a, b in zip(gradients, expected, strict=True)])
    assert np.linalg.norm(errors) < 5e-3 * np.linalg.norm(sizes)
    # Some gradients are zero but for rounding, such as that of a bias before a batch norm.
    np.testing.assert_array_less(errors, 3e-2 * (sizes + 1e-4 * sizes.max()))
