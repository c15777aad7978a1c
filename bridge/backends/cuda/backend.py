"""Defines the GPU backend: cuDNN and cuBLASLt for convolutions and products, NVRTC for the rest."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from paddle_bridge import native
from paddle_bridge.backends.backend import Backend, Variant
from paddle_bridge.codegen.cuda.grid import render
from paddle_bridge.codegen.cuda.jit import jit_for
from paddle_bridge.codegen.kernel import LoopKernel
from paddle_bridge.codegen.memory import Strided
from paddle_bridge.errors import BridgeError
from paddle_bridge.flags import Settings
from paddle_bridge.ir.evaluate import Array
from paddle_bridge.lowering.library import Call
from paddle_bridge.lowering.plan import Kernels, Plan
from paddle_bridge.lowering.steps import Step
from paddle_bridge.passes.pipeline import Options

from .launch import Launch
from .library import library_for


@functools.cache
def _open(ordinal: int) -> tuple[Any, Any]:
    """Loads NVIDIA's libraries, starts CUDA, and returns the extension and the device."""
    try:
        extension = native.load_gpu_executor()
        return extension, extension.GpuDevice(ordinal)
    except (ImportError, RuntimeError, MemoryError) as error:
        raise BridgeError(
            f"FLAGS_bridge_device asks for a GPU, but {error}\nOr set FLAGS_bridge_device=cpu."
        ) from error


def sources_of(plan: Plan) -> list[str]:
    """Returns the plan's CUDA sources. It carries them so that a copy on disk is complete."""
    return [settings["source"] for *_, settings in plan.steps if "source" in settings]


class GpuBackend(Backend):
    def __init__(self, settings: Settings, threads: int) -> None:
        """Opens the device that the settings name. The threads are for compiling."""
        ordinal = int(settings.device.partition(":")[2] or 0)
        self.native, self.device = _open(ordinal)
        self.jit, self._threads = jit_for(self.native, self.device), threads
        self.identity = architecture, version = self.device.architecture, self.native.cudnn_version
        library = library_for(settings.precision, version, architecture)
        bfloat16 = settings.precision == "bf16"
        self.options = Options(library, bfloat16, settings.deny, settings.dump, tensor_cores=True)

    def load(self, plan: Plan, kernels: Kernels) -> Variant:
        self.jit.load(sources_of(plan), self._threads)
        return super().load(plan, kernels)

    def heeds_checks(self, step: Step) -> bool:
        """Trusts loops and the kernel that updates a table's rows. Others may call a library."""
        return isinstance(step, LoopKernel) or step.kernel == "scatter_rows"

    def compile_loop(self, kernel: LoopKernel) -> Call:
        text, buffers, parameters, blocks, threads = render(kernel)
        operands = {str(slot): Strided(buffer, (), ()) for slot, buffer in enumerate(buffers)}
        launch = Launch(text, operands, tuple(parameters), (blocks,), threads)
        return Call("loop", operands, {}, launch.dims, launch.settings, kernel.origins)

    @contextlib.contextmanager
    def keeping(self, arrays: Sequence[Array]) -> Iterator[None]:
        """Keeps these inputs on the GPU, so that runs skip copying them.

        Nothing else may touch them meanwhile.
        """
        with contextlib.ExitStack() as releases:
            for array in arrays:
                self.device.keep(array)
                releases.callback(self.device.release, array)
            yield
