"""Matches Paddle's eager kernels with translators, and tells the recorder how to treat each."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from paddle_bridge.ops import registry
from paddle_bridge.ops.registry import Translator

# This maps an op to its kernel, and the names of that kernel's parameters and results.
SchemaOf: TypeAlias = Callable[[str], tuple[str, list[str], list[str]] | None]


class Kind(enum.IntEnum):
    """A kind says how the recorder treats a kernel. It mirrors `csrc/eager/kernel.h`."""

    OPAQUE = 0
    VIEW = 1
    RECORDABLE = 2


class Varies(enum.IntEnum):
    """Says how an attribute may differ between calls that share code, as in `kernel.h`.

    It mirrors the same header.
    """

    NEVER = 0
    AS_SIZE = 1
    AS_NUMBER = 2


class Kernel(NamedTuple):
    kind: Kind
    op: str = ""
    translator: Translator | None = None
    operands: Sequence[str] = ()
    results: Sequence[str] = ()
    is_list: Sequence[bool] = ()  # for each operand, then each result
    attributes: Sequence[str] = ()
    varies: Sequence[Varies] = ()
    applies_weight: bool = False
    makes_image: bool = False
    writes_a_part: bool = False
    is_gradient: bool = False
    is_optimizer: bool = False


# No op is named after these kernels, so their parameters and results are listed here.
_WITHOUT_OP = {
    "assign": ("x", "out"),
    "assign_to_view": ("x", "out"),
    "contiguous": ("x", "out"),
    "div_scale": ("x scale", "out"),
}

# These need only their operands' shapes or memory, and never the bytes.
_WITHOUT_BYTES = {"empty", "empty_like", "is_empty", "numel", "shape", "shape64", "share_data"}

# All other strided kernels make views.
_STRIDED_THAT_COMPUTE = {"slice_grad", "strided_slice_grad"}

# Their results are cheap, and depend on no pending tensor.
_BETTER_AT_ONCE = {"assign_value", "coalesce_tensor", "linspace"}

_CONVOLUTIONS = {"conv2d", "conv2d_transpose", "depthwise_conv2d", "depthwise_conv2d_transpose"}
_WITH_WEIGHT = {*_CONVOLUTIONS, "embedding", "linear_v2", "matmul", "weight_only_linear"}
_WRITING_A_PART = {
    *("index_add", "index_put", "put_along_axis", "scatter"),
    *("set_value", "set_value_with_tensor"),
}

RECORDABLE: dict[str, Kernel] = {}


def classify(
    schema_of: SchemaOf,
    name: str,
    is_strided: bool,
    operand_count: int,
    attribute_count: int,
    is_list: Sequence[bool],
) -> Kernel:
    """Tells the recorder how to treat a kernel. A recordable one is added to `RECORDABLE`."""
    if name in _WITHOUT_BYTES or (is_strided and name not in _STRIDED_THAT_COMPUTE):
        return Kernel(Kind.VIEW)
    if name in _BETTER_AT_ONCE or name not in _schemas(schema_of):
        in_place = schema_of(f"{name}_")
        return Kernel(Kind.OPAQUE, is_optimizer=in_place is not None and "param" in in_place[1])
    op, parameters, results = _schemas(schema_of)[name]
    translator = registry.lookup(op)
    counts = (operand_count + attribute_count, len(is_list) - operand_count)
    if (len(parameters), len(results)) != counts:
        return Kernel(Kind.OPAQUE)
    attributes, forward = parameters[operand_count:], name.removesuffix("_grad")
    RECORDABLE[name] = Kernel(
        Kind.RECORDABLE,
        op,
        translator,
        parameters[:operand_count],
        results,
        is_list,
        attributes,
        [_varies(translator, attribute) for attribute in attributes],
        applies_weight=forward in _WITH_WEIGHT,
        makes_image=forward in _CONVOLUTIONS,
        writes_a_part=name in _WRITING_A_PART,
        is_gradient=name != forward and "param" not in parameters,
        is_optimizer="param" in parameters,
    )
    return RECORDABLE[name]


@functools.cache
def _schemas(schema_of: SchemaOf) -> dict[str, tuple[str, list[str], list[str]]]:
    """Returns the op, the parameters and the results of each kernel that has a translator."""
    found: dict[str, tuple[str, list[str], list[str]]] = {}
    for op in registry.TRANSLATORS:
        schema = schema_of(op) or schema_of(f"{op}_")
        if schema and (schema[0] not in found or schema[0] == op):
            found[schema[0]] = (op, *schema[1:])
    return found | {op: (op, a.split(), b.split()) for op, (a, b) in _WITHOUT_OP.items()}


def _varies(translator: Translator, attribute: str) -> Varies:
    if attribute in translator.sizes:
        return Varies.AS_SIZE
    return Varies.NEVER if translator.needs_value_of(attribute) else Varies.AS_NUMBER
