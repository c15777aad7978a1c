"""A Predictor's KV cache, whether it grows on each step or has a fixed size."""

import resource

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from support.memory import resident_mb
from support.programs import bridged
from support.serving import Net, create, normal, run, save


def test_a_growing_cache_reuses_its_memory(tmp_path):
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def request(length, steps):
        cache = paddle.zeros([1, length, 256])
        for _ in range(steps):
            [cache] = predictor.run([token, cache])
        return cache

    linear, token = paddle.nn.Linear(256, 256), paddle.ones([1, 1, 256])
    net = Net(lambda x, cache: paddle.concat([cache, linear(x)], 1), linear)
    files = save(net, tmp_path, [1, -1, 256], [1, -1, 256])
    with bridged(eager=False) as activity:
        predictor = create(files)
        cache, before = request(400, 4), faults()
        for _ in range(100):
            [cache] = predictor.run([token, cache])
        assert faults() - before < 2000  # a new block on each step would take 10,000
        np.testing.assert_array_equal(cache.numpy()[0, 400:], cache.numpy()[0, [400] * 104])
        for done, length in enumerate(np.random.default_rng(0).integers(1, 2000, 200)):
            request(int(length), 2)
            if done == 20:
                early = resident_mb()
        assert resident_mb() - early < 8
    assert activity.segments[0]["variants"] == 1


class FixedCache(paddle.nn.Layer):
    def __init__(self, by_number):
        super().__init__()
        self.by_number, self.linear = by_number, paddle.nn.Linear(4, 4)
        self.register_buffer("cache", paddle.zeros([2, 10, 4]))

    def forward(self, x, position):
        if self.by_number:
            self.cache[:, position[0]] = self.linear(x)[:, 0]
        else:
            self.cache[:, position[0] : position[0] + x.shape[1]] = self.linear(x)
        return self.cache.sum(2)


@pytest.mark.parametrize("by_number", [False, True])
def test_only_the_new_rows_of_a_fixed_cache_are_written(by_number, tmp_path):
    specs = [InputSpec([2, -1, 4]), InputSpec([1], "int64")]
    step = paddle.jit.to_static(FixedCache(by_number), input_spec=specs, full_graph=True)
    paddle.jit.save(step, str(tmp_path / "step"))
    files = tmp_path / "step.json", tmp_path / "step.pdiparams"
    calls = [(normal(2, n, 4), np.array([at])) for n, at in [(3, 0), (1, 3), (2, 8), (1, -4)]]
    stock = create(files, onednn=False)
    expected = [run(stock, *call) for call in calls]
    with bridged() as activity:
        predictor = create(files)
        for call, wanted in zip(calls[:3], expected, strict=False):
            np.testing.assert_allclose(run(predictor, *call), wanted, atol=1e-5)
        assert activity.kernels[-2:] == ["scatter_rows", "loop"]  # and no copy back
        with pytest.raises(ValueError, match="a write must let it end by 10, but got 10"):
            run(predictor, normal(2, 1, 4), np.array([10]))
        np.testing.assert_allclose(run(predictor, *calls[3]), expected[3], atol=1e-5)
