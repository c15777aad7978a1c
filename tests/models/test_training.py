import numpy as np
import paddle
import pytest
from paddle import nn, optimizer, vision

from support.graphs import assert_close
from support.models import batch, classifier, small_convnet
from support.programs import bridged

STEPS = 20


def mlp():
    return nn.Sequential(
        nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)
    )


def resnet50():
    # A freshly made ResNet-50 amplifies rounding so much that no two summation orders agree for
    # long. Quiet residual branches, the usual start for large batches, make it well conditioned.
    model = vision.models.resnet50(num_classes=10)
    for block in model.sublayers():
        if hasattr(block, "bn3"):
            start = paddle.ParamAttr(initializer=nn.initializer.Constant(0.05))
            block.bn3 = nn.BatchNorm2D(block.bn3.weight.shape[0], weight_attr=start)
    return model


@pytest.mark.parametrize(
    ("model", "shape", "make_optimizer", "tolerance"),
    [
        (mlp, (32, 784), lambda: optimizer.AdamW(1e-3), 1e-4),
        (vision.models.LeNet, (16, 1, 28, 28), lambda: optimizer.Momentum(1e-3), 1e-4),
        (resnet50, (4, 3, 48, 48), lambda: optimizer.Momentum(1e-4, weight_decay=1e-4), 2e-3),
    ],
)
def test_losses_follow_stock_paddle(model, shape, make_optimizer, tolerance):
    program = classifier(model, batch(*shape), make_optimizer)

    def losses():
        session = program.start()
        return np.array([session.run(**batch(*shape, seed=i % 4))[0] for i in range(STEPS)])

    expected = losses()
    with bridged() as activity:
        actual = losses()
    assert_close(actual, expected, tolerance)
    assert expected[-4:].mean() < 0.9 * expected[:4].mean(), "the weights hardly moved"
    assert (len(activity.segments), activity.engine_runs, activity.fallbacks) == (1, STEPS, [])


@pytest.mark.parametrize("saved_by_bridge", [True, False])
def test_checkpoints_pass_between_the_bridge_and_stock_paddle(saved_by_bridge, tmp_path):
    program = classifier(small_convnet, batch(8, 3, 8, 8), lambda: optimizer.Adam(0.01))
    path = str(tmp_path / "model")

    def train_and_save():
        session = program.start()
        for _ in range(3):
            session.run()
        with session.active():
            paddle.static.save(program.main, path)
        return [session.run()[0] for _ in range(3)]

    def load_and_train():
        session = program.start(seed=1)
        session.run()  # so that whatever the bridge keeps is from before the load
        with session.active():
            paddle.static.load(program.main, path, session.executor)
        return [session.run()[0] for _ in range(3)]

    first, second = train_and_save, load_and_train
    if saved_by_bridge:
        with bridged():
            expected = first()
        actual = second()
    else:
        expected = first()
        with bridged():
            actual = second()
    assert_close(np.array(actual), np.array(expected))
