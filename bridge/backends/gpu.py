"""The GPU backend: cuDNN and cuBLASLt for convolutions and products, NVRTC for the rest."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from .. import native
from ..codegen.cuda.grid import render
from ..codegen.cuda.jit import jit_for
from ..codegen.kernel import LoopKernel
from ..codegen.memory import Strided
from ..errors import BridgeError
from ..ir.evaluate import Array
from .backend import Backend, Compiled, Kernels
from .cudnn import library_for
from .cudnn.indexing import launch
from .library import Call
from .plan import Plan


@functools.cache
def _open(ordinal: int) -> tuple[Any, Any]:
    """The extension and the device. This is what loads NVIDIA's libraries and starts CUDA."""
    try:
        extension = native.load_gpu_executor()
        return extension, extension.GpuDevice(ordinal)
    except (ImportError, RuntimeError, MemoryError) as error:
        raise BridgeError(
            f"FLAGS_bridge_device asks for a GPU, but {error}. Or set FLAGS_bridge_device=cpu."
        ) from error


def sources_of(plan: Plan) -> list[str]:
    """A plan carries its kernels as text, so one that was kept on disk is complete."""
    return [settings["source"] for *_, settings in plan.steps if "source" in settings]


class GpuBackend(Backend):
    def __init__(self, ordinal: int = 0, precision: str = "fp32", threads: int = 1) -> None:
        """`threads` are for compiling."""
        self.native, self.device = _open(ordinal)
        self.jit, self._threads = jit_for(self.native, self.device), threads
        self.library = library_for(tf32=precision != "fp32")
        self.bfloat16 = precision == "bf16"

    def load(self, plan: Plan, kernels: Kernels) -> Compiled:
        self.jit.load(sources_of(plan), self._threads)
        return super().load(plan, kernels)

    def compile_loop(self, kernel: LoopKernel) -> Call:
        text, buffers, parameters, blocks, threads = render(kernel)
        operands = {str(slot): Strided(buffer, (), ()) for slot, buffer in enumerate(buffers)}
        sizes = launch(len(buffers), tuple(parameters), blocks, threads)
        return Call("loop", operands, {}, sizes, {"source": text}, kernel.origins)

    @contextlib.contextmanager
    def keeping(self, arrays: Sequence[Array]) -> Iterator[None]:
        """Spares runs the copies of these inputs, which nothing else may touch meanwhile."""
        with contextlib.ExitStack() as releases:
            for array in arrays:
                self.device.keep(array)
                releases.callback(self.device.release, array)
            yield
