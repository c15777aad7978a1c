import paddle

from support import optest
from support.optest import Case, normal

X = normal(6, 5, 4)

CASES = [
    Case("slice", lambda x: x[1:4, :, -3:], X),
    Case("slice by numbers", lambda x: x[-1, 2], X),
    Case("slice to a scalar", lambda x: x[3], normal(6)),
    Case("slice beyond the ends", lambda x: paddle.slice(x, [0, 1], [-99, 3], [99, 99]), X),
    Case("slice of nothing", lambda x: x[4:2], X),
    Case("slice by a size", lambda x: x[paddle.shape(x)[0] // 2 :], X),
    Case("strided_slice", lambda x: x[1::2, ::3], X),
    Case("strided_slice backwards", lambda x: x[::-1, 3:0:-2, -2::-1], X),
]
test_op = optest.table(CASES)
