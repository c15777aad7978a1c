import numpy as np
import pytest

from paddle_bridge.ir import WindowGeometry, fused
from support.graphs import check_graph, kernels_of, trace, type_of


@pytest.mark.parametrize(
    ("channels", "window", "geometry"),
    [
        (16, (3, 3), WindowGeometry((1, 1), (1, 1), (1, 1), (1, 1))),
        (72, (5, 5), WindowGeometry((2, 2), (1, 1), (2, 2), (2, 2))),
        (17, (2, 9), WindowGeometry((1, 3), (2, 1), (0, 7), (3, 0))),
        (40, (1, 7), WindowGeometry((2, 1), (1, 2), (0, 6), (0, 6))),
    ],
)
def test_weight_gradient(channels, window, geometry):
    rng, image = np.random.default_rng(0), (11, 14)
    x = rng.standard_normal((3, channels, *image), "float32")
    dy = rng.standard_normal((3, channels, *geometry.positions(image, window)), "float32")

    def gradient(x, dy):
        return fused.conv_weight_grad(x, dy, window=window, geometry=geometry, groups=channels)

    compiled = check_graph(trace(gradient, type_of(x), type_of(dy)), [x, dy])
    assert "depthwise_weight_grad" in kernels_of(compiled)
