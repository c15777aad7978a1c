"""`BRIDGE_TEST_SEEDS=0:5000` runs more of them."""

import os

import numpy as np
import paddle
import pytest

from support.dygraph import ignoring_costs
from support.programs import bridged
from support.random_programs import Program

RUNS = 10


def results(seed):
    paddle.seed(seed)
    return [Program(seed, run).run() for run in range(RUNS)]


@pytest.mark.parametrize(
    "seed", range(*map(int, os.environ.get("BRIDGE_TEST_SEEDS", "0:60").split(":")))
)
def test_every_value_is_paddles(seed):
    expected = results(seed)
    with ignoring_costs(), bridged(strict=False):
        actual = results(seed)
    for run, pair in enumerate(zip(actual, expected, strict=True)):
        for position, (ours, theirs) in enumerate(zip(*pair, strict=True)):
            np.testing.assert_allclose(
                ours, theirs, 1e-3, 1e-3, err_msg=f"run {run}, value {position}"
            )
