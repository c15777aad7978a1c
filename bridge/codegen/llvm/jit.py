"""Turns LLVM text into machine code in this process."""

import functools
import hashlib
import threading
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from .. import disk_cache
from .function import SYMBOL_NAME

_RECIPE = 2  # raise it when the same text is to give other code


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str

    @staticmethod
    @functools.cache
    def host() -> "Target":
        return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())

    @property
    def lanes(self) -> int:
        """How many float32 fill a vector register."""
        return 16 if "+avx512vl" in self.features else 8


class Address(int):
    """Of a kernel in this process. Pickled, it is the machine code, which unpickling loads."""

    source: tuple[Target, str, bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reloaded, self.source


def _reloaded(target: Target, name: str, code: bytes) -> Address:
    return jit_for(target).load(name, code)


class Jit:
    """Code stays loaded for the life of the process: there is one copy for each distinct text."""

    def __init__(self, target: Target) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.target = target
        self.compilations = 0
        self._machine = self._new_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._new_machine())
        self._addresses: dict[str, Address] = {}  # by name
        self._lock = threading.RLock()

    def address_of(self, text: str) -> Address:
        key = hashlib.sha256(
            f"{_RECIPE} {llvmlite.__version__} {self.target} {text}".encode()
        ).hexdigest()
        name = f"kernel_{key[:32]}"
        with self._lock:
            if name in self._addresses:
                return self._addresses[name]
            code = disk_cache.read(key)
            if code is None:
                code = self._compile(text.replace(f"@{SYMBOL_NAME}", f"@{name}"))
                disk_cache.write(key, code)
            return self.load(name, code)

    def load(self, name: str, code: bytes) -> Address:
        with self._lock:
            if name not in self._addresses:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._engine.finalize_object()
                self._addresses[name] = Address(self._engine.get_function_address(name))
                self._addresses[name].source = self.target, name, code
            return self._addresses[name]

    def _compile(self, text: str) -> bytes:
        self.compilations += 1
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        # The text is vectorised and hoisted already, so a few clean-ups are all that is left.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_loop_unroll_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        passes.run(module, llvm.create_pass_builder(self._machine, options))
        return bytes(self._machine.emit_object(module))

    def _new_machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_default_triple().create_target_machine(
            self.target.cpu, self.target.features, opt=2, jit=True
        )


@functools.cache
def jit_for(target: Target) -> Jit:
    return Jit(target)
