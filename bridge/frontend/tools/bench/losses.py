"""Judges whether two training runs computed the same losses, up to rounding.

Training amplifies rounding, so two correct runs part in the end. What tells that from a wrong
result is how they part: from rounding's own size, by degrees, and to curves that end alike.
A slightly wrong gradient parts them by degrees too, but from its first update on.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

ROUNDING = 1e-6  # of a float32 loss, relative to its size
TOLERANCE = 1000 * ROUNDING
NARROW = 30  # multiplies both, for half types and for FLAGS_bridge_precision's narrower products
MAX_GROWTH = 500  # of the difference from one step to the next, until it passes the tolerance
MAX_FINAL_GAP = 0.1  # between the means of the last quarters, as a share of the loss's range
# The first losses can dwarf that gap. It is doubtful if it passes both of these shares.
DOUBTFUL_OF_END, DOUBTFUL_OF_RANGE = 0.25, 0.01
EARLY_STEPS, EARLY_TOLERANCE = 8, 100 * ROUNDING  # a drift that starts sooner may be a fault
_RECENT = 10

Losses = Mapping[int, Sequence[float]]  # by step


class Agreement(NamedTuple):
    verdict: Literal["agree", "drift", "unclear", "differ", "not finite", "none"]
    explanation: str
    largest_difference: float | None = None
    parting_step: int | None = None  # the first that is beyond the tolerance


class _Pair(NamedTuple):
    step: int
    stock: float
    bridge: float


def judge(stock: Losses, bridge: Losses, *, is_narrow: bool = False) -> Agreement:
    """Compares the losses of the steps that both runs took."""
    steps = sorted(stock.keys() & bridge.keys())
    pairs = [_Pair(n, *each) for n in steps for each in zip(stock[n], bridge[n], strict=False)]
    if not pairs:
        who = "only one run computed a loss" if stock or bridge else "the script computed no loss"
        return Agreement("none", who)
    finite = list(itertools.takewhile(lambda pair: all(map(math.isfinite, pair)), pairs))
    differences = list(_differences(finite))
    largest, slack = max(differences, default=None), NARROW if is_narrow else 1
    parting = next((i for i, each in enumerate(differences) if each > slack * TOLERANCE), None)
    step = None if parting is None else pairs[parting].step

    if len(finite) < len(pairs):
        return Agreement("not finite", _described(pairs[len(finite)]), largest, step)
    if parting is None:
        how = f"to {largest:.0e} of their size" if largest else "exactly"
        return Agreement("agree", f"{how}, in all {len(steps)} step(s) compared", largest)

    before = itertools.accumulate(differences, max, initial=slack * ROUNDING)
    growths = (now / earlier for now, earlier in zip(differences, before, strict=False))
    if step == steps[0] or max(itertools.islice(growths, parting + 1)) > MAX_GROWTH:
        jump = f"a jump to {differences[parting]:.2%}"
        return Agreement("differ", f"{_described(pairs[parting])}, {jump}", largest, step)

    _, stocks, bridges = zip(*pairs, strict=True)
    ends = [statistics.fmean(each[-math.ceil(len(pairs) / 4) :]) for each in (stocks, bridges)]
    start = f"agree to {slack * TOLERANCE:.1%} until step {step} of {steps[-1]}"
    end = f"Their last quarter averages {ends[0]:.4g} without the bridge and {ends[1]:.4g} with it"
    gap, covered = abs(ends[0] - ends[1]), max(stocks) - min(stocks)
    if gap > MAX_FINAL_GAP * covered:
        return Agreement("differ", f"they {start}, but end far apart. {end}", largest, step)
    drift = f"{start}, and then drift by up to {largest:.2%}"
    early = (d for d, pair in zip(differences, pairs, strict=True) if pair.step <= EARLY_STEPS)
    is_early = max(early, default=0) > slack * EARLY_TOLERANCE
    if is_early or gap > max(DOUBTFUL_OF_END * max(map(abs, ends)), DOUBTFUL_OF_RANGE * covered):
        fault = "starts too soon" if is_early else "goes too far"
        doubt = f"That {fault} to be sure that it is rounding"
        return Agreement("unclear", f"they {drift}. {doubt}. {end}", largest, step)
    cause = "as they do when training amplifies rounding"
    return Agreement("drift", f"{drift}, {cause}. {end}", largest, step)


def _differences(pairs: Sequence[_Pair]) -> Iterator[float]:
    """Yields each difference, relative to the size that the loss has lately had.

    A loss that crosses zero or converges to it would otherwise make any rounding look large.
    """
    sizes = [abs(pair.stock) for pair in pairs]
    floor = TOLERANCE * statistics.median(sizes[:_RECENT] or [0])
    for i, pair in enumerate(pairs):
        lately = statistics.median(sizes[max(0, i - _RECENT) : i + 1])
        scale = max(sizes[i], abs(pair.bridge), lately, floor)
        yield abs(pair.bridge - pair.stock) / scale if scale else 0.0


def _described(pair: _Pair) -> str:
    return f"step {pair.step} has {pair.stock:.7g} without the bridge and {pair.bridge:.7g} with it"
