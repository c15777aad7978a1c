"""Schedules a loop kernel for the GPU: which thread does what.

Neighbouring threads touch neighbouring memory. Several threads, called lanes, share each result
of a reduction. They are adjacent if it runs along rows, and otherwise a row of the block apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

from paddle_bridge.codegen.assignment import extent
from paddle_bridge.codegen.kernel import LoopKernel, Sweep
from paddle_bridge.codegen.memory import Buffer
from paddle_bridge.ir import Dim, dims
from paddle_bridge.ir.dims import Symbol
from paddle_bridge.ir.primitives import identity_of

from . import scalars
from .function import Function

WARP, THREADS, MAX_THREADS = 32, 256, 1024
FULL_DEVICE = 1 << 18  # threads that a large GPU holds at once
SECTOR = 8  # float32 elements in the smallest transfer from memory
BATCH = 4  # loads that a thread keeps in flight, to hide the latency of memory
SHORT_REDUCTION = 16


class Rendered(NamedTuple):
    text: str
    buffers: list[Buffer]
    parameters: list[Dim]
    blocks: Dim
    threads: int


class Team(NamedTuple):
    """A team is `lanes` threads, `stride` apart in a block, that share a range of elements."""

    lanes: int
    stride: int
    threads: int
    batch: int


def render(kernel: LoopKernel) -> Rendered:
    code = Function()
    blocks, threads = (_reduction if kernel.reduced else _elementwise)(code, kernel)
    return Rendered(code.text(threads), code.buffers, code.parameters, blocks, threads)


def _elementwise(code: Function, kernel: LoopKernel) -> tuple[Dim, int]:
    [sweep], count = kernel.sweeps, extent(kernel.kept)
    team = Team(THREADS, 1, THREADS, BATCH if dims.estimate(count) > FULL_DEVICE else 1)
    tile = team.lanes * team.batch
    code.line(f"const Index first = Index(blockIdx.x) * {tile} + Index(threadIdx.x);")
    code.line(f"const Index stop = {code.index(count)};")
    with code.block("if (first < stop)"):
        _batch(code, sweep, kernel.kept, team, [])
    return dims.ceil_div(count, tile), THREADS


def _reduction(code: Function, kernel: LoopKernel) -> tuple[Dim, int]:
    """Emits a reduction, and returns the number of blocks and of threads in each.

    No thread leaves early, as all must reach each barrier. Spare ones get an empty range.
    """
    chunks, terms = kernel.chunks, extent(kernel.reduced)
    kept = (chunks.axis, *kernel.kept) if chunks else kernel.kept
    team = _team_for(extent(kept), chunks.length if chunks else terms, kernel.along_reduction)
    positions = team.threads // team.lanes
    in_block = f"/ {team.lanes}" if team.stride == 1 else f"% {team.stride}"
    code.line(f"const Index lane = threadIdx.x / {team.stride} % {team.lanes};")
    code.line(f"const Index at = Index(blockIdx.x) * {positions} + Index(threadIdx.x {in_block});")
    code.line(f"const bool needed = at < {code.index(extent(kept))};")
    code.bind(kept, "at")
    start = chunks.axis.dim * chunks.length if chunks else 0
    stop = dims.minimum(start + chunks.length, terms) if chunks else terms
    code.line(f"const Index start = {code.index(start)}, stop = {code.index(stop)};")

    for sweep in kernel.sweeps:
        _sweep(code, sweep, kernel.reduced, team)
    if kernel.results:
        if team.lanes > 1 and kernel.sweeps and kernel.sweeps[-1].stores:
            code.line("__syncthreads();")  # a result may overwrite what other lanes still read
        with code.block("if (needed && lane == 0)"):
            values = [code.value(store.value) for store in kernel.results]
            for (buffer, address, _), value in zip(kernel.results, values, strict=True):
                code.line(f"{code.element(buffer, address)} = {value};")
    return dims.ceil_div(extent(kept), positions), team.threads


def _team_for(positions: Dim, terms: Dim, along_rows: bool) -> Team:
    """Adds lanes until they fill the device, or would have less than a batch each."""
    length = max(1, dims.estimate(terms))
    useful = _power_of_two(-(-length // BATCH))
    wanted = _power_of_two(FULL_DEVICE // max(1, dims.estimate(positions)))
    if along_rows:
        lanes = min(useful, max(wanted, THREADS), MAX_THREADS)
        threads, stride = max(lanes, THREADS), 1
    elif length <= SHORT_REDUCTION:  # fully unrolled, so that index arithmetic folds away
        return Team(1, THREADS, THREADS, length if isinstance(terms, int) else 1)
    else:
        lanes = min(useful, wanted, MAX_THREADS // SECTOR)
        threads = min(max(lanes * WARP, THREADS), MAX_THREADS)
        stride = threads // lanes
    return Team(lanes, stride, threads, min(BATCH, -(-length // lanes)))


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def _sweep(code: Function, sweep: Sweep, axes: Sequence[Symbol], team: Team) -> None:
    totals = [
        code.declare(r.dtype, scalars.literal(identity_of(r.payload, r.dtype), r.dtype), "total")
        for r in sweep.reductions
    ]
    step = team.lanes * team.batch
    with code.block(f"for (Index first = start + lane; needed && first < stop; first += {step})"):
        _batch(code, sweep, axes, team, totals)
    for reduction, total in zip(sweep.reductions, totals, strict=True):
        code.name(reduction, total)
        if team.lanes > 1:
            dtype, shape = reduction.dtype, f"{team.threads}, {team.lanes}, {team.stride}"
            combined = scalars.apply(reduction.payload, dtype, "a", "b")
            combine = f"[]({dtype} a, {dtype} b) {{ return {combined}; }}"
            code.line(f"{total} = across_lanes<{shape}>({total}, {combine});")


def _batch(
    code: Function, sweep: Sweep, axes: Sequence[Symbol], team: Team, totals: Sequence[str]
) -> None:
    """Emits one thread's elements from `first` on: all their loads, then all their stores.

    The compiler cannot reorder them so, as buffers may overlap. Beyond `stop` the first element is
    computed again and dropped, which keeps branches from between the loads.
    """
    unrolled = f'_Pragma("unroll") for (int k = 0; k < {team.batch}; ++k)'
    place = f"first + k * {team.lanes}"
    for slot, store in enumerate(sweep.stores):
        code.line(f"{store.buffer.dtype} held{slot}[{team.batch}];")
    with code.block(unrolled):
        inside = code.declare("const bool", f"{place} < stop", "inside")
        code.bind(axes, code.declare("const Index", f"{inside} ? {place} : first", "flat"))
        for reduction, total in zip(sweep.reductions, totals, strict=True):
            term = code.value(reduction.args[0])
            combined = scalars.apply(reduction.payload, reduction.dtype, total, term)
            code.line(f"if ({inside}) {total} = {combined};")
        for slot, store in enumerate(sweep.stores):
            code.line(f"held{slot}[k] = {code.value(store.value)};")
    if sweep.stores:
        with code.block(f"{unrolled} if ({place} < stop)"):
            code.bind(axes, code.declare("const Index", place, "flat"))
            for slot, (buffer, address, _) in enumerate(sweep.stores):
                code.line(f"{code.element(buffer, address)} = held{slot}[k];")
