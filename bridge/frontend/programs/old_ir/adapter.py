"""Restates one old op in the terms of its PIR counterpart's translator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from paddle_bridge.errors import Declined
from paddle_bridge.frontend.interop.internals import old_core, old_types, op_protos
from paddle_bridge.ops import legacy
from paddle_bridge.ops.registry import TRANSLATORS, Translator, lookup, require
from paddle_bridge.partition.records import PADDLE_TYPES, OpRecord, Slot, Variable

from .counterparts import COUNTERPARTS, GRAD, Attrs

ONEDNN_FLAGS = ("use_mkldnn", "use_onednn")
# These attributes label an op or pick its kernel. `is_test` matters only if a translator takes it.
_HINTS = {
    *("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr"),
    *("use_onednn", "use_cudnn", "exhaustive_search", "force_cpu", "place_type", "is_test"),
}
# Quantisers leave these notes on the ops around their own, for Paddle's passes alone to read.
_NOTES = re.compile(
    r"quantization_type|skip_quant|(activation|weight)_bits|bit_length|.+(_threshold|\.min|\.max)"
)
_HOLDS_TENSORS = (old_core.AttrType.VAR, old_core.AttrType.VARS)


def forward_type(op: Any) -> str:
    return re.sub("_grad(?=2?$)", "", op.type())  # there is a cross_entropy_grad2


def holds_only_a_shape(op: Any, slot: str) -> bool:
    """Says whether the slot is an empty `XShape` tensor, used where PIR passes `x` itself."""
    return slot == "XShape" and is_known(op) and forward_type(op) != "cross_entropy2"


def is_known(op: Any) -> bool:
    return forward_type(op) in COUNTERPARTS


def uses_onednn(op: Any) -> bool:
    return any(op.has_attr(flag) and op.attr(flag) for flag in ONEDNN_FLAGS)


def tensor_attributes(op: Any) -> dict[str, list[str]]:
    """Returns the attributes that name variables, as a reduction's axes may."""
    names = (a for a in op.attr_names(True) if op.attr_type(a, True) in _HOLDS_TENSORS)
    held = {name: op.attr(name, True) for name in names}
    return {a: [v.name() for v in (h if isinstance(h, list) else [h])] for a, h in held.items()}


def dtype_name(code: Any) -> str:
    dtype = old_types.vartype_to_datatype.get(old_core.VarDesc.VarType(int(code)))
    return str(dtype.name).lower() if dtype else f"type {int(code)}"


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return tuple(map(_plain, attribute))
    return attribute.value() if isinstance(attribute, old_core.Scalar) else attribute


@functools.cache
def _slots(op_type: str) -> dict[str, bool]:
    """Maps each slot to whether it holds a list. Outputs come first, in their declared order."""
    proto = op_protos.OpProtoHolder.instance().get_op_proto(op_type)
    return {slot.name: slot.duplicable for slot in (*proto.outputs, *proto.inputs)}


class Adapter:
    """An adapter describes an old op as its PIR counterpart. The op must satisfy `is_known`."""

    def __init__(self, op: Any) -> None:
        self._op, self._type = op, forward_type(op)
        self._row, self._is_gradient = COUNTERPARTS[self._type], self._type != op.type()
        # Extra attributes are kept apart from the others, and `attr_names` leaves them out.
        declared = old_core.get_op_attrs_default_value(self._type.encode())
        defaults = old_core.get_op_extra_attrs(self._type) | declared
        stated = {a: op.attr(a) for a in (*defaults, *op.attr_names()) if op.has_attr(a, False)}
        self._defaults, self._attrs = self._renamed(defaults), self._renamed(defaults | stated)
        self._attrs["use_onednn"] = uses_onednn(op)
        self._row.adjust(self._attrs)
        self._forward_name = self._row.name(self._attrs)
        if self._forward_name == "full" and op.input_arg_names():
            self._forward_name = "full_with_tensor"
        keeps_name = self._forward_name == self._type
        self.name = op.type() if keeps_name else self._forward_name + "_grad" * self._is_gradient

    def _renamed(self, attrs: Attrs) -> Attrs:
        return {self._row.renamed(a): _plain(v) for a, v in attrs.items() if a != "use_mkldnn"}

    def describe(
        self,
        record: OpRecord,
        inputs: Mapping[str, list[Variable | None]],
        outputs: Mapping[str, list[Variable | None]],
        constant: Callable[[Any], Variable],
    ) -> None:
        """Fills the record in from the old slots, or raises Declined and leaves it alone."""
        translator = lookup(self.name)
        # A gradient op is given all that its forward op had, needed or not.
        forward = TRANSLATORS.get(self._forward_name) if self._is_gradient else None
        spare = {*forward.parameters, "out"} - set(translator.parameters) if forward else set()
        attrs = self._checked_attrs(translator, spare)

        operands: dict[str, Slot] = {}
        for slot, listed in inputs.items():
            name = "x" if holds_only_a_shape(self._op, slot) else self._row.renamed(slot)
            if listed and name not in spare:
                require(name not in operands, f"two operands give {name}")
                operands[name] = self._slot(slot, listed)
        for name, parameter in translator.parameters.items():
            if parameter.kind is not parameter.KEYWORD_ONLY and name in attrs.keys() - operands:
                operands[name] = constant(attrs[name])

        order = [*_slots(self._type), *outputs]
        results = {
            self._row.renamed(slot): self._slot(slot, outputs[slot])
            for slot in sorted(outputs, key=order.index)
        }
        if self.name == "arange":  # its type is that of its result
            attrs["dtype"] = getattr(record.writes[0].spec, "dtype", None)
        if self._is_aligned_by_axis():
            record.translator = legacy.aligned_by_axis(translator, self._is_gradient)
        record.inputs, record.outputs, record.attrs = operands, results, attrs

    def _is_aligned_by_axis(self) -> bool:
        return self._type.startswith("elementwise_") and self._attrs["axis"] != -1

    def _slot(self, slot: str, listed: list[Variable | None]) -> Slot:
        if len(listed) > 1 or _slots(self._type).get(slot.removesuffix(GRAD)):
            return listed or None
        return listed[0] if listed else None

    def _checked_attrs(self, translator: Translator, spare: set[str]) -> Attrs:
        understood = {*translator.parameters, *spare, *self._row.ignored, *_HINTS}
        understood |= {"axis"} if self._is_aligned_by_axis() else set()
        for name, value in self._attrs.items():
            is_note = name not in self._defaults and _NOTES.fullmatch(name)
            if (
                name not in understood
                and not is_note
                and (name, value) not in self._defaults.items()
            ):
                raise Declined(f"the attribute {name}={value!r} is not supported")
        attrs = dict(self._attrs)
        for key in attrs.keys() & {"dtype", "out_dtype"}:
            name = dtype_name(attrs[key]) if attrs[key] >= 0 else ""
            attrs[key] = PADDLE_TYPES.get(name, name or None)
        return attrs
