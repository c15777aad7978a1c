"""Defines the graph IR: a few primitives, and fused ops that decompose into them.

Modules and names that translators use are gathered here, as in `ir.where(x > 0, x, 0)`.
"""

from . import (
    ctc,
    dims,
    elementwise,
    fused,
    operators,
    primitives,
    recurrence,
    regions,
    sources,
    suppression,
    views,
    windows,
)
from .builder import assume_equal, assume_nonnegative, bit_length, building, current_builder
from .dims import Dim, Shape
from .dtypes import DType
from .effects import check, random_mask
from .elementwise import (
    absolute,
    atan,
    clip,
    copysign,
    cos,
    equal,
    erf,
    exp,
    floor,
    fmod,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    power,
    relu,
    round_even,
    rsqrt,
    shift_left,
    shift_right,
    sin,
    sqrt,
    tanh,
    where,
    widened,
)
from .graph import Draw, Graph, InvalidGraph, Node, Type, Value, expect
from .known import from_dims, known_elements
from .origins import Origin
from .primitives import argsort, concat, first_position, gather, reduce, scatter_rows, sum_to
from .sources import constant, full, full_like, iota, placeholder, positions
from .views import (
    along,
    broadcast_shapes,
    inverse_permutation,
    move_axis,
    pad,
    reindex,
    replaced,
    shifted,
    slice_axis,
    unsqueeze,
    with_shape,
)
from .windows import WindowGeometry
