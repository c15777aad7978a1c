import numpy as np
import pytest

from paddle_bridge.ir import Sliding, fused
from support.graphs import check_graph, kernels_of, trace, type_of


@pytest.mark.parametrize(
    ("channels", "window", "sliding"),
    [
        (16, (3, 3), Sliding((1, 1), (1, 1), (1, 1), (1, 1))),
        (72, (5, 5), Sliding((2, 2), (1, 1), (2, 2), (2, 2))),
        (17, (2, 9), Sliding((1, 3), (2, 1), (0, 7), (3, 0))),
        (40, (1, 7), Sliding((2, 1), (1, 2), (0, 6), (0, 6))),
    ],
)
def test_weight_gradient(channels, window, sliding):
    rng, image = np.random.default_rng(0), (11, 14)
    x = rng.standard_normal((3, channels, *image), "float32")
    dy = rng.standard_normal((3, channels, *sliding.positions(image, window)), "float32")

    def gradient(x, dy):
        return fused.conv_weight_grad(x, dy, window=window, sliding=sliding, groups=channels)

    compiled = check_graph(trace(gradient, type_of(x), type_of(dy)), [x, dy])
    assert "depthwise_weight_grad" in kernels_of(compiled)
