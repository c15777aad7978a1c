"""Finds a saved inference model, and makes up inputs to run it on."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from paddle import inference

from paddle_bridge.frontend.serving.saved_model import SavedModel
from paddle_bridge.ir import DType
from paddle_bridge.ir.evaluate import Array

_PROGRAM_SUFFIXES = (".json", ".pdmodel")


class Sample:
    """A sample is a saved model with made-up inputs.

    Making one raises ValueError if the model cannot be found or read, or the shapes do not fit it.
    """

    def __init__(self, path: Path, shapes: Mapping[str, Sequence[int]]) -> None:
        self._program = _find_program(path)
        program = SavedModel(self._config()).file.program  # its ops do not keep it alive
        ops = program.global_block().ops
        feeds = (op for op in ops if op.name() in ("pd_op.data", "pd_op.feed"))
        declared = {op.str_attr("name"): op.result(0) for op in feeds}
        if unknown := shapes.keys() - declared.keys():
            raise ValueError(f"the model has no input {min(unknown)}. It has {', '.join(declared)}")
        self.inputs = {name: _made_up(name, x, shapes.get(name)) for name, x in declared.items()}

    def runner(self, threads: int | None = None, onednn: bool = True) -> Callable[[], list[Array]]:
        """Makes a Predictor under the current settings, and returns a function that runs it."""
        config = self._config()
        if threads:
            config.set_cpu_math_library_num_threads(threads)
        if not onednn:
            config.disable_onednn()
        predictor = inference.create_predictor(config)
        outputs = predictor.get_output_names()

        def run() -> list[Array]:
            for name, array in self.inputs.items():
                predictor.get_input_handle(name).copy_from_cpu(array)
            predictor.run()
            return [predictor.get_output_handle(name).copy_to_cpu() for name in outputs]

        return run

    def _config(self) -> Any:
        config = inference.Config(str(self._program), str(self._program.with_suffix(".pdiparams")))
        config.disable_glog_info()
        return config


def _find_program(path: Path) -> Path:
    """Finds the program's file from the model's folder, one of its files, or its saved prefix."""
    if path.is_dir():
        prefixes = [file.with_suffix("") for file in sorted(path.glob("*.pdiparams"))]
        if len(prefixes) > 1:
            raise ValueError(f"{path} holds several models. Name one, such as {prefixes[0]}")
    elif path.suffix in _PROGRAM_SUFFIXES and path.is_file():
        return path
    else:
        prefixes = [path.with_suffix("") if path.suffix == ".pdiparams" else path]
    candidates = (Path(f"{prefix}{suffix}") for prefix in prefixes for suffix in _PROGRAM_SUFFIXES)
    if program := next(filter(Path.is_file, candidates), None):
        return program
    raise ValueError(f"there is no model at {path}: expected .json or .pdmodel, and .pdiparams")


def _made_up(name: str, value: Any, shape: Sequence[int] | None) -> Array:
    """Makes up an input.

    An open batch size is 1, and floats are random. Integers are 1, which suits indices, lengths and
    masks.
    """
    declared = list(value.shape)
    if shape is None:
        if any(size < 0 for size in declared[1:]):
            how = "with --shape, or in Python with `shapes`"
            raise ValueError(f"the input {name} is {declared}: give its shape {how}")
        shape = [1 if size < 0 else size for size in declared]
    elif len(shape) != len(declared):
        raise ValueError(f"the input {name} is {declared}, which {list(shape)} does not fit")
    type_name = value.dtype.name.lower()
    dtype = DType.bfloat16.numpy if type_name == "bfloat16" else np.dtype(type_name)
    filled = np.random.default_rng(0).random(shape) if dtype.kind == "f" else np.ones(shape)
    return filled.astype(dtype)
