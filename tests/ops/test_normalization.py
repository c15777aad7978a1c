import numpy as np
import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal, uniform
from support.sizes import open_sizes


def batch_norm(**options):
    return lambda x, mean, variance, *affine: F.batch_norm(x, mean, variance, *affine, **options)


def group_norm(groups, axes=None, **options):
    return open_sizes(lambda x, *affine: F.group_norm(x, groups, 1e-5, *affine, **options), axes, 6)


def instance_norm(x, *affine):
    return F.instance_norm(x, None, None, *affine)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


VECTORS = normal(5).without_grad(), uniform(1, 2, 5).without_grad(), normal(5), normal(5)

CASES = [
    Case(
        "batch_norm training",
        batch_norm(training=True),
        normal(4, 5, 6, 7),
        *VECTORS,
        dynamic=False,
    ),
    Case("batch_norm scoring", batch_norm(), normal(4, 5, 6, 7), *VECTORS),
    Case(
        "layer_norm",
        open_sizes(lambda x, *affine: F.layer_norm(x, 20, *affine), [1]),
        normal(2, 3, 20),
        normal(20),
        normal(20),
    ),
    Case("layer_norm plain over two axes", lambda x: F.layer_norm(x, [3, 7]), normal(4, 3, 7)),
    Case("layer_norm bias only", lambda x, b: F.layer_norm(x, 7, bias=b), normal(4, 7), normal(7)),
    Case("group_norm", group_norm(2), normal(2, 6, 4, 5), normal(6), normal(6)),
    Case(
        "group_norm NHWC",
        group_norm(3, (1, 2), data_format="NHWC"),
        normal(2, 4, 5, 6),
        normal(6),
        normal(6),
    ),
    Case(
        "group_norm plain 1-D",
        group_norm(2, data_format="NCL"),
        normal(2, 6, 5),
        reference=lambda x: standardized(x.reshape(2, 2, -1), 2).reshape(x.shape),
    ),
    Case(
        "instance_norm",
        open_sizes(instance_norm, channels=6),
        normal(2, 6, 4, 5),
        normal(6),
        normal(6),
    ),
    Case("instance_norm plain 1-D", instance_norm, normal(2, 6, 5)),
]
test_op = optest.table(CASES)
