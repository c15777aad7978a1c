"""Double and triple gradients. A row gives a gradient, and the harness differentiates that."""

from functools import partial

import paddle
import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal, uniform

X, ROW, POSITIVE = normal(6, 5), normal(5), uniform(0.5, 2, 6, 5)
IMAGES = normal(2, 4, 7, 7)


def differentiated(function):
    def gradients(*inputs):
        results = paddle.utils.flatten(function(*inputs))
        total = sum((y * y * 0.5 + y).sum() for y in results if y is not None)
        if paddle.in_dynamic_mode():
            found = paddle.grad(total, inputs, create_graph=True, allow_unused=True)
        else:
            found = paddle.static.gradients([total], list(inputs))
        return [gradient for gradient in found if gradient is not None]

    return gradients


DOUBLE = {
    "abs_double_grad": (paddle.abs, X),
    "add_double_grad": (paddle.add, X, ROW),
    "celu_double_grad": (partial(F.celu, alpha=0.7), X),
    "conv2d_grad_grad": (partial(F.conv2d, stride=2, padding=1), IMAGES, normal(3, 4, 3, 3)),
    "conv3d_double_grad": (F.conv3d, normal(2, 3, 4, 4, 4), normal(4, 3, 2, 2, 2)),
    "cos_double_grad": (paddle.cos, X),
    "divide_double_grad": (paddle.divide, X, uniform(1, 2, 5)),
    "elu_double_grad": (partial(F.elu, alpha=0.7), X),
    "leaky_relu_double_grad": (F.leaky_relu, X),
    "log_double_grad": (paddle.log, POSITIVE),
    "matmul_double_grad": (partial(paddle.matmul, transpose_y=True), normal(2, 3, 5), X),
    "multiply_double_grad": (paddle.multiply, X, ROW),
    "pool2d_double_grad": (partial(F.avg_pool2d, kernel_size=3, stride=2), IMAGES),
    "pow_double_grad": (partial(paddle.pow, y=2.5), POSITIVE),
    "relu_double_grad": (F.relu, X),
    "reshape_double_grad": (partial(paddle.reshape, shape=[5, -1]), X),
    "rsqrt_double_grad": (paddle.rsqrt, POSITIVE),
    "sigmoid_double_grad": (F.sigmoid, X),
    "sin_double_grad": (paddle.sin, X),
    "softplus_double_grad": (partial(F.softplus, beta=2, threshold=2), X),
    "sqrt_double_grad": (paddle.sqrt, POSITIVE),
    "square_double_grad": (paddle.square, X),
    "subtract_double_grad": (paddle.subtract, X, ROW),
    "tanh_double_grad": (paddle.tanh, X),
}
TRIPLE = {
    f"{op}_triple_grad": DOUBLE[f"{op}_double_grad"]
    for op in ("add", "cos", "pow", "sigmoid", "sin", "tanh")
}
# Paddle crashes on the triple gradient of a product alone, but a program has one in that of a sum.
TRIPLE["multiply_triple_grad"] = TRIPLE["add_triple_grad"]
# In dygraph, Paddle builds these from first-order ops.
ONLY_IN_PROGRAMS = {
    *(f"{op}_double_grad" for op in ("log", "matmul", "multiply", "reshape", "subtract")),
    *(f"{op}_triple_grad" for op in ("add", "multiply", "tanh")),
}
CASES = [
    *(Case(op, differentiated(f), *inputs, tolerance=1e-4) for op, (f, *inputs) in DOUBLE.items()),
    *(
        Case(op, differentiated(differentiated(f)), *inputs, tolerance=1e-4)
        for op, (f, *inputs) in TRIPLE.items()
    ),
]
test_op = optest.eager_table([case for case in CASES if case.label not in ONLY_IN_PROGRAMS])
test_op_in_a_program = optest.table(CASES)
