"""Requests the checks, which write the verdict that `csrc/cudnn/verdict.h` describes."""

from paddle_bridge.ir import Node, primitives
from paddle_bridge.lowering.builtin import BUILTIN
from paddle_bridge.lowering.library import Request

from .launch import handwritten
from .support import Format, supports


@supports(primitives.CHECK)
def check(node: Node, layout: Format) -> Request:
    request = BUILTIN.request(node)
    assert request
    call = "if (threadIdx.x == 0 && *failed) verdict->fail(round, *culprit)"
    return handwritten(request, "", call, {}, [1])
