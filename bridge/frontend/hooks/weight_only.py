"""Lets `paddle.nn.quant.weight_quantize` do without a GPU to choose its layout."""

from typing import Any

from paddle_bridge import flags
from paddle_bridge.frontend.interop.internals import quantiser

NEEDS = (quantiser,)
LOSS = "`weight_quantize` needs an `arch`"

_BAND = 64  # the interleaved layout exists only for multiples of this many input features
_ROW_MAJOR_ARCH, _INTERLEAVED_ARCH = 70, 80


def install() -> None:
    quantiser.override(weight_quantize)


def weight_quantize(x: Any, algo: str, arch: int, group_size: int) -> Any:
    """Replaces an `arch` of 0, which Paddle passes on a CPU and then refuses.

    It also refuses a size for which Paddle's kernel would write out of bounds.
    """
    if flags.current().enabled and algo.startswith("weight_only") and x.ndim == 2:
        has_whole_bands = x.shape[0] % _BAND == 0
        arch = arch or (_INTERLEAVED_ARCH if has_whole_bands else _ROW_MAJOR_ARCH)
        if arch != _ROW_MAJOR_ARCH and not has_whole_bands:
            problem = f"needs a multiple of {_BAND} input features, not {x.shape[0]}"
            raise ValueError(f"the layout of arch {arch} {problem}")
    return quantiser.weight_quantize(x, algo, arch, group_size)
