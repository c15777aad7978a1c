"""Recognises the constant factors and terms that a pass may move without changing a result."""

from paddle_bridge import ir
from paddle_bridge.ir import Value, sources, views

# Folding reorders arithmetic. A larger factor could overflow a sum's terms where the sum is finite,
# and a larger term is likely meant to absorb what it is added to.
LARGEST_FOLDED = 2.0**20


def number_in(value: Value) -> float | None:
    """Returns the float that fills `value`, if it is known while compiling."""
    while value.node.op in (views.BROADCAST, views.RESHAPE):
        value = value.node.operands[0]
    number = sources.uniform_value(value)
    if number is None and value.size == 1:
        [number] = ir.known_elements(value) or [None]
    return number if isinstance(number, float) else None


def is_moderate(*numbers: float | None) -> bool:
    return all(not n or 1 / LARGEST_FOLDED <= abs(n) <= LARGEST_FOLDED for n in numbers)
