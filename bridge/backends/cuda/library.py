"""Gathers the families' kernels into a library, for the layout that suits a precision."""

import functools

from paddle_bridge.lowering.library import Library

from .support import SUPPORT, Format


def library_for(tf32: bool) -> Library:
    # Tensor cores read channels-last. cuDNN's plain float32 kernels read channels-first.
    layout = Format(channels_last=tf32, tf32=tf32)
    library = Library()
    for op, support in SUPPORT.items():
        library.supports(op)(functools.partial(support, layout=layout))
    return library
