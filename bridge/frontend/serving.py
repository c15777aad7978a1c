"""Compiles a saved model, and puts Paddle's own Predictor around what is left of its program.

That Predictor keeps the handles, names and errors that clients know. It normally runs one op.
"""

from __future__ import annotations

import re
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from paddle import inference

from ..diagnostics.report import Fallback, Part
from ..ir.weights import Weight
from ..runtime import model_cache
from ..runtime.segment import SavedSegment, Segment
from . import engine_op
from .compiler import Compiler
from .process_state import BUILDING, PLAIN_LAYOUTS, holding_flags
from .saved_model import Parameter, SavedModel, memory_file, serialized

if TYPE_CHECKING:
    from .records import OpRecord

ENTRY_POINT = "Predictor"

# Between engine ops, Paddle has to do without oneDNN and without its fusion passes.
_OBSTACLES = {
    "the model is quantised": re.compile(r"quantize|^fake_"),
    "the engine does not carry the lengths of sequences": re.compile(r"sequence_(?!mask)|lod"),
    "Paddle's own Predictor runs that op faster": re.compile(
        r"conv[23]d(_transpose)?(_bias)?$|^(matmul.*|bmm|mul|fc|pool2d|lrn|rnn|gru|lstm)$"
        r"|^(batch|layer)_norm|^fus(ed|ion)_|^onednn_op"
    ),
}
_SEGMENT_NUMBER = re.compile(rb'\d+(?=\},"N":"segment")')


class _Part(NamedTuple):
    ops: Sequence[str]
    op_type: tuple[int, bool]
    segment: SavedSegment


class _Rewritten(NamedTuple):
    """All that compiling a model produces, but for the elements of its weights."""

    program: bytes
    parameters: Sequence[str]  # those that Paddle still reads
    parts: Sequence[_Part]
    fallbacks: Sequence[Fallback]
    outline: Sequence[Part] = ()


class ServedModel:
    """What a Predictor and its clones share."""

    def __init__(
        self,
        program: bytes,
        parameters: Sequence[Parameter],
        segments: Sequence[Segment],
        threads: int,
    ) -> None:
        self._program, self._parameters, self._threads = program, parameters, threads
        self.segments = segments

    def new_predictor(self, create: Callable[[Any], Any]) -> Any:
        parts = (part for p in self._parameters for part in (p.header, p.array.tobytes()))
        with (
            memory_file(self._program) as program,
            memory_file(*parts) as parameters,
            tempfile.TemporaryDirectory() as folder,
            BUILDING,
            holding_flags(PLAIN_LAYOUTS),  # the flag would overrule the config
        ):
            link = Path(folder, "model.json")  # Paddle goes by the suffix
            link.symlink_to(program)
            config = inference.Config(str(link), str(parameters))
            config.disable_glog_info()
            config.set_cpu_math_library_num_threads(self._threads)
            config.enable_new_ir()
            config.enable_new_executor()
            if self.segments:
                config.disable_mkldnn()  # its ops would hand the engine a private layout
                config.switch_ir_optim(False)
                config.delete_pass("constant_folding_pass")  # it would run engine ops
            return create(config)


def serve(config: Any, compiler: Compiler) -> ServedModel | None:
    """None if Paddle is to have the model. The report then says why. Raises BadModel."""
    model, threads = SavedModel(config), compiler.record.threads
    if not model.parameters:
        raise NotImplementedError("it has no parameters")
    weights = {name: Weight(name, parameter.array) for name, parameter in model.parameters.items()}
    entry = model_cache.Entry(model.program_bytes, weights, compiler.settings)
    if rewritten := entry.read():
        segments = _restore(rewritten, compiler)
    else:
        rewritten, segments = _compile(model, weights, compiler)
        entry.write(rewritten)
    if not segments:
        if model.is_json and config.model_from_memory():  # which Paddle cannot load itself
            return ServedModel(model.program_bytes, list(model.parameters.values()), [], threads)
        return None
    program = _renumbered(rewritten.program, segments)
    parameters = [model.parameters[name] for name in rewritten.parameters]
    served = ServedModel(program, parameters, segments, threads)
    for weight in weights.values():
        weakref.finalize(served, weight.release).atexit = False  # a daemon thread may still serve
    return served


def _renumbered(program: bytes, segments: Sequence[Segment]) -> bytes:
    """The engine ops were numbered in the order of the segments, perhaps by another process."""
    old = sorted(_SEGMENT_NUMBER.findall(program), key=int)
    new = {n: engine_op.attributes(s, []).segment for n, s in zip(old, segments, strict=True)}
    return _SEGMENT_NUMBER.sub(lambda found: b"%d" % new[found[0]], program)


def _compile(
    model: SavedModel, weights: Mapping[str, Weight], compiler: Compiler
) -> tuple[_Rewritten, list[Segment]]:
    from .model_block import ModelBlock  # a cached model starts sooner without the translators
    from .offload import offload

    block = ModelBlock(model.program, weights)
    segments, summary = offload(block, compiler, _reason_to_hand_back), compiler.record
    if not segments:
        return _Rewritten(b"", [], [], summary.fallbacks), []
    read = block.drop_unread_parameters()
    program = serialized(model.program)
    parts = [
        _Part([op.name for op in c.ops], (len(c.outputs), bool(c.state)), segment.saved())
        for segment, c in block.clusters.items()
    ]
    parameters = sorted(read & set(weights))
    return _Rewritten(program, parameters, parts, summary.fallbacks, summary.parts), segments


def _restore(rewritten: _Rewritten, compiler: Compiler) -> list[Segment]:
    for part in rewritten.parts:
        engine_op.op_type(*part.op_type)
    segments = [compiler.restored(part.segment) for part in rewritten.parts]
    compiler.record.fallbacks = list(rewritten.fallbacks)
    compiler.record.parts = list(rewritten.outline)
    compiler.report(*zip((part.ops for part in rewritten.parts), segments, strict=True))
    return segments


def _reason_to_hand_back(declined: Mapping[OpRecord, str]) -> str | None:
    for reason, pattern in _OBSTACLES.items():
        for record, why in declined.items():
            inner = () if record.bodies else record.nested  # a body is asked about in its turn
            if name := next(filter(pattern.search, (record.name, *inner)), None):
                return f"the model is handed back for its {name} ({why}): {reason}"
    return None
