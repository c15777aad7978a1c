"""Defines checks and random masks, the two effects that a graph can have besides its updates.

Both happen whether or not a result depends on them, so the builder keeps track of them.
"""

from . import elementwise, views
from .builder import current_builder
from .dims import Shape
from .dtypes import DType
from .graph import Draw, Value
from .known import known_elements
from .origins import current_origins
from .primitives import CHECK
from .sources import placeholder


def check(invalid: Value, culprits: Value, requirement: str) -> None:
    """Fails the run, before it overwrites anything, if any element is `invalid`."""
    known = known_elements(invalid)
    if known is not None and not any(known):
        return
    culprit = elementwise.where(invalid, culprits.astype(DType.int64), DType.int64.lowest).max()
    message = ": ".join([*(origin.op for origin in current_origins()), requirement])
    current_builder().checks.append(CHECK(invalid.max(), culprit, message=message))


def random_mask(shape: Shape, draw: Draw) -> Value:
    """Returns an input that the caller draws on every run, in order, even if nothing reads it."""
    if drawn := current_builder().drawn:
        return views.with_shape(drawn.pop(0), shape, "the mask")
    masks = current_builder().masks
    masks[mask := placeholder(f"mask{len(masks)}", DType.bool, shape)] = draw
    return mask
