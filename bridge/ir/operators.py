"""Binds the operators and NumPy-like methods of `Value` to the primitives behind them."""

from . import elementwise, primitives, views
from .elementwise import Arithmetic
from .graph import BinaryOperator, Value


def _operator(op: Arithmetic) -> BinaryOperator:
    return lambda self, other: op(self, other)


def _reflected(op: Arithmetic) -> BinaryOperator:
    return lambda self, other: op(other, self)


Value.reshape = views.reshape
Value.transpose = views.transpose
Value.broadcast_to = views.broadcast_to
Value.astype = elementwise.cast
Value.reduce = primitives.reduce
Value.__neg__ = lambda self: elementwise.negate(self)
Value.__invert__ = lambda self: elementwise.invert(self)
Value.__add__ = Value.__radd__ = _operator(elementwise.add)
Value.__mul__ = Value.__rmul__ = _operator(elementwise.multiply)
Value.__sub__, Value.__rsub__ = _operator(elementwise.subtract), _reflected(elementwise.subtract)
Value.__truediv__ = _operator(elementwise.divide)
Value.__rtruediv__ = _reflected(elementwise.divide)
Value.__floordiv__ = _operator(elementwise.floor_divide)
Value.__and__ = _operator(elementwise.bit_and)
Value.__or__ = _operator(elementwise.bit_or)
Value.__xor__ = _operator(elementwise.bit_xor)
Value.__lt__, Value.__gt__ = _operator(elementwise.less), _reflected(elementwise.less)
Value.__le__, Value.__ge__ = _operator(elementwise.less_equal), _reflected(elementwise.less_equal)
