"""The CPU backend: oneDNN and own kernels for products and convolutions, LLVM for the rest."""

from .. import native
from ..codegen.kernel import LoopKernel
from ..codegen.llvm.jit import Target, address_of
from ..codegen.llvm.nest import render
from ..codegen.memory import Strided
from ..errors import warn_once
from .backend import Backend
from .blas import BLAS
from .ctc import CTC
from .depthwise import DEPTHWISE
from .library import Call, Library
from .onednn import ONEDNN
from .scan import SCAN
from .strips import STRIPS
from .tiles import TILES
from .winograd import WINOGRAD


class CpuBackend(Backend):
    library = Library(DEPTHWISE, WINOGRAD, STRIPS, TILES, ONEDNN, BLAS, SCAN, CTC)

    def __init__(self, threads: int, target: Target | None = None, precision: str = "fp32") -> None:
        self.native = native.load_executor()
        self.device = self.native.CpuDevice(threads)
        self._target = target or Target.host()
        self.bfloat16 = precision == "bf16" and self.native.has_bfloat16()
        if precision == "bf16" and not self.bfloat16:
            warn_once("this CPU has no bf16 instructions, so arithmetic stays in fp32")
        if self.bfloat16 and self.native.is_bfloat16_slow():
            warn_once("bf16 is slower than fp32 on this CPU, as AMX is not available")

    def shrink(self) -> None:
        self.device.shrink()

    def compile_loop(self, kernel: LoopKernel) -> Call:
        text, buffers, parameters, tasks, work = render(kernel, self._target.lanes)
        operands = {str(slot): Strided(buffer, (), ()) for slot, buffer in enumerate(buffers)}
        sizes = {"parameters": tuple(parameters), "tasks": (tasks,), "work": (work,)}
        address = {"address": address_of(text, self._target)}
        return Call("loop", operands, {}, sizes, address, kernel.origins)
