"""Runs some ops of an old-IR block with Paddle, as a program of their own."""

from collections.abc import Sequence

import paddle

from paddle_bridge.frontend.interop.internals import core, old_core
from paddle_bridge.frontend.interop.process_state import PLAIN_LAYOUTS, holding_flags
from paddle_bridge.frontend.programs.subprogram import Subprogram, loaded, store
from paddle_bridge.ir.evaluate import Array


class OldSubprogram(Subprogram):
    """Implements `Subprogram` for the old IR. The caller appends the ops to `block`."""

    def __init__(
        self, inputs: Sequence[str | None], state: Sequence[str], outputs: Sequence[str]
    ) -> None:
        """Takes the names of the variables, with None for an input that no op reads."""
        super().__init__(len(inputs), len(outputs))
        self._feeds, self._fetches = [*inputs, *state], [*outputs, *state]
        self._program = old_core.ProgramDesc()
        self.block = self._program.block(0)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        scope, place = core.Scope(), core.Place()
        place.set_place(paddle.CPUPlace())
        for op in map(self.block.op, range(self.block.op_size())):
            for name in (*op.input_arg_names(), *op.output_arg_names()):
                scope.var(name).get_tensor()
        store(scope, {name: a for name, a in zip(self._feeds, arrays, strict=False) if name})
        with holding_flags(PLAIN_LAYOUTS):
            old_core.Executor(place).run(self._program, scope, 0, False, False, self._fetches)
        return [loaded(scope.find_var(name).get_tensor()) for name in self._fetches]
