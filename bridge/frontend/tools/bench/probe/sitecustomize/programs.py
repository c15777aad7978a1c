"""Finds the steps and losses of static programs, in PIR and in the old IR."""

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .log import Log

_HALF_TYPES = r"f16>|float16\)"  # as the two IRs print them


class Programs:
    """A step is a run of a program that has gradient ops."""

    def __init__(self, paddle: Any, log: Log) -> None:
        self._static, self._log = paddle.static, log
        self._losses: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._has_gradients: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def add_loss(self, loss: Any) -> None:
        # One of the old IR's variables would keep its program alive, and its name serves as well.
        is_old = isinstance(loss, self._static.Variable)
        self._losses.setdefault(loss.block.program, []).append(loss.name if is_old else loss)

    def watching(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `Executor.run`, so that it fetches a program's loss even if the script does not."""
        names = list(inspect.signature(stock).parameters)

        @functools.wraps(stock)
        def run(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False), **kwargs)
            program = given.get("program") or self._static.default_main_program()
            program = getattr(program, "_program", program)  # that of a CompiledProgram
            if not self._trains(program):
                return stock(*args, **kwargs)
            fetches = list(_flattened(given.get("fetch_list")))
            asked, losses = len(fetches), self._losses.get(program, [])
            if not given.get("use_prune"):  # which runs only what the fetches need
                fetches += [loss for loss in losses if not any(_is(x, loss) for x in fetches)]
            results = stock(**given | {"fetch_list": fetches})
            # The loss of a copied or loaded program is not known, so any number may be it.
            for fetch, result in zip(fetches, results or (), strict=False):
                if not losses or any(_is(fetch, loss) for loss in losses):
                    self._add_result(result, is_loss=bool(losses))
            self._log.end_step(is_computed=True)
            return results[:asked] if len(fetches) > asked else results

        return run

    def _trains(self, program: Any) -> bool:
        if not hasattr(program, "global_block"):
            return False
        if program not in self._has_gradients:
            ops = program.global_block().ops
            kinds = (op.type if hasattr(op, "type") else op.name() for op in ops)
            self._has_gradients[program] = any(kind.endswith("_grad") for kind in kinds)
            self._log.write(has_halves=bool(re.search(_HALF_TYPES, str(program))))
        return program in self._losses or self._has_gradients[program]

    def _add_result(self, result: Any, *, is_loss: bool) -> None:
        import numpy as np  # at start-up, this would come before the script's own settings

        array = np.asarray(result)
        if array.dtype == np.uint16:  # which is how Paddle gives bfloat16 to NumPy
            array = (array.reshape(-1).astype(np.uint32) << 16).view(np.float32)
        if is_loss or (array.size == 1 and array.dtype.kind == "f"):
            value = float(array.mean(dtype=float))
            self._log.add_loss(lambda: value)


def _flattened(fetches: Any) -> Iterator[Any]:
    if isinstance(fetches, list | tuple):
        for each in fetches:
            yield from _flattened(each)
    elif fetches is not None:
        yield fetches


def _is(fetch: Any, loss: Any) -> bool:
    if isinstance(loss, str):
        return bool(loss == getattr(fetch, "name", fetch))
    return not isinstance(fetch, str) and loss.is_same(fetch)
