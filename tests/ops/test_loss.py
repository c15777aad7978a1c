from functools import partial

import numpy as np
import paddle.nn.functional as F
import pytest
from paddle import _C_ops

from support import optest
from support.optest import Case, given, integers, normal, uniform
from support.programs import Program, bridged

X = normal(6, 5)
PROBABILITIES = uniform(0.05, 0.95, 6, 5)
TARGETS = PROBABILITIES.without_grad()
CLASSES, WEIGHTS = integers(0, 5, 6), uniform(1, 2, 5).without_grad()

# The labels repeat a class, are empty, fill their input, and are too long for theirs.
ALIGNMENT = (
    given([[1, 1, 2], [3, 0, 0], [4, 2, 4], [2, 2, 2]], "int32"),
    given([9, 5, 3, 4], "int64"),
    given([3, 0, 3, 3], "int64"),
)
CTC_OPTIONS = {"": {}, "by times": {"norm_by_times": True}, "with a last blank": {"blank": 5}}
ctc_loss = partial(F.ctc_loss, reduction="none")

# In dygraph, stock Paddle's `nll_loss` corrupts the heap if it ignores a label.
CASES = [
    Case("square for the mean squared error", F.mse_loss, X, X),
    Case("abs for the L1 loss", F.l1_loss, X, X),
    Case("huber_loss", partial(F.smooth_l1_loss, delta=0.7), X, X),
    Case("bce_loss", F.binary_cross_entropy, PROBABILITIES, TARGETS),
    Case(
        "bce_loss of certainty",
        partial(F.binary_cross_entropy, reduction="none"),
        given([0, 0, 1, 1]),
        given([0, 1, 0, 1]).without_grad(),
    ),
    Case("log_loss", F.log_loss, uniform(0, 1, 6, 1), uniform(0, 1, 6, 1).without_grad()),
    Case("sigmoid_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, X, TARGETS),
    Case(
        "sigmoid_cross_entropy_with_logits weighted",
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w),
        X,
        TARGETS,
        WEIGHTS,
    ),
    Case(
        "sigmoid_cross_entropy_with_logits normalized",
        lambda x, y: _C_ops.sigmoid_cross_entropy_with_logits(x, y, None, True, -1),
        given([1000, -1000, 1, 2, -3]),
        given([0, 0, -1, 1, 0.5]).without_grad(),
    ),
    Case("kldiv_loss", F.kl_div, X, uniform(-0.2, 1, 6, 5).without_grad()),
    Case("kldiv_loss of logarithms", partial(F.kl_div, log_target=True), X, X.without_grad()),
    Case(
        "kldiv_loss by batch", lambda x, y: _C_ops.kldiv_loss(x, y, "batchmean", False), X, TARGETS
    ),
    Case("label_smooth", F.label_smooth, PROBABILITIES),
    Case(
        "label_smooth with a prior",
        F.label_smooth,
        PROBABILITIES,
        uniform(0, 1, 1, 5).without_grad(),
    ),
    *(
        Case(
            f"nll_loss {r}",
            partial(F.nll_loss, ignore_index=2, reduction=r),
            X,
            CLASSES,
            WEIGHTS,
            eager=False,
        )
        for r in ("mean", "sum", "none")
    ),
    Case("nll_loss of images", F.nll_loss, normal(2, 5, 3, 4), integers(0, 5, 2, 3, 4)),
    Case("nll_loss with all ignored", F.nll_loss, X, given([-100] * 6, "int64"), eager=False),
    *(
        Case(
            f"warpctc {name}",
            partial(ctc_loss, **options),
            normal(9, 4, 6),
            *ALIGNMENT,
            dynamic=False,
        )
        for name, options in CTC_OPTIONS.items()
    ),
    Case("warpctc float64", ctc_loss, normal(9, 4, 6, dtype="float64"), *ALIGNMENT, dynamic=False),
]
test_op = optest.table(CASES)


def test_a_probability_above_one_is_an_error():
    half = np.full(3, 0.5, "float32")
    session = Program(F.binary_cross_entropy, {"x": half, "y": half}).start()
    with bridged():
        session.run()
        with pytest.raises(ValueError, match=r"bce_loss: the number of inputs outside \[0, 1\]"):
            session.run(x=half * 3)
