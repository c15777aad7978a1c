import numpy as np
import paddle.nn.functional as F

from support import optest
from support.optest import Case, given, normal

EXTREMES = given([np.nan, np.inf, -np.inf, 0, 1e-20, 100, -100])

CASES = [
    Case("relu", F.relu, normal(5, 21)),
    Case("relu extremes", F.relu, EXTREMES, grad=False),
    Case("tanh", F.tanh, normal(5, 21)),
    Case("tanh extremes", F.tanh, EXTREMES, grad=False),
    Case("sigmoid", F.sigmoid, normal(5, 21)),
    Case("sigmoid extremes", F.sigmoid, EXTREMES, grad=False),
]
test_op = optest.table(CASES)
