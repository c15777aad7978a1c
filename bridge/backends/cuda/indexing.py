"""Serves the built-in sort and scatter requests from `bridge/codegen/cuda/prelude.cuh`."""

from collections.abc import Mapping
from dataclasses import replace

from paddle_bridge.codegen.cuda.function import kernel_text
from paddle_bridge.codegen.cuda.grid import FULL_DEVICE, MAX_THREADS, THREADS
from paddle_bridge.ir import Dim, DType, Node, Shape, dims, primitives
from paddle_bridge.lowering.builtin import BUILTIN
from paddle_bridge.lowering.library import Request

from .support import Format, supports


def launch(operands: int, parameters: Shape, blocks: Dim, threads: int) -> dict[str, Shape]:
    """Returns the launch configuration that `csrc/cudnn/launch.cc` reads."""
    return {
        "operands": (operands,),
        "scratch_bytes": (),
        "parameters": parameters,
        "blocks": (blocks,),
        "threads": (threads,),
    }


def _served_by(
    call: str,
    node: Node,
    sizes: Mapping[str, Dim],
    grid: tuple[Dim, int],
    scratch: Shape = (),
) -> Request:
    """Returns the node's built-in request, with a CUDA kernel whose body is `call`."""
    request = BUILTIN.request(node)
    assert request
    named = {name: x for name, x in {**request.inputs, **request.outputs}.items() if x}
    parameters = [f"{x.value.dtype}* {name}" for name, x in named.items()]
    parameters += ["int64* scratch"] * len(scratch) + [f"int64 {name}" for name in sizes]
    source = kernel_text(grid[1], parameters, [call])
    geometry = launch(len(named), tuple(sizes.values()), *grid) | {"scratch_bytes": scratch}
    return replace(request, dims=geometry, settings={"source": source})


@supports(primitives.ARGSORT)
def argsort(node: Node, layout: Format) -> Request:
    [x] = node.operands
    call = f"argsort<{int(node.attrs['descending'])}>(x, out, scratch, length, count);"
    sizes = {"length": x.shape[-1], "count": node.out.shape[-1]}
    threads = MAX_THREADS if dims.estimate(x.shape[-1]) > MAX_THREADS else THREADS
    grid = dims.product(x.shape[:-1]), threads
    return _served_by(call, node, sizes, grid, (x.size * DType.int64.itemsize,))


@supports(primitives.SCATTER_ROWS)
def scatter_rows(node: Node, layout: Format) -> Request:
    (base, rows, updates), (height, width) = node.inputs, node.out.shape
    assert rows and updates
    call = (
        f"scatter_rows<{int(node.attrs['accumulate'])}, {updates.dtype}>"
        f"({'base' if base else 'nullptr'}, rows, updates, out, height, width, count, owners);"
    )
    owners = dims.minimum(height, dims.maximum(FULL_DEVICE // dims.maximum(width, 1), 1))
    sizes = {"height": height, "width": width, "count": rows.size, "owners": owners}
    grid = dims.ceil_div(owners * width, THREADS), THREADS
    return _served_by(call, node, sizes, grid)
