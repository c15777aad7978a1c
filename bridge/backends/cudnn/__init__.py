"""The ops that have a GPU kernel of their own: one module for each family. See csrc/cudnn."""

import functools

from ..library import Library
from . import attention, convolution, indexing, matmul, normalization, pooling
from .support import SUPPORT, Format


def library_for(tf32: bool) -> Library:
    # Tensor cores read channels-last. cuDNN's plain float32 kernels read channels-first.
    layout = Format(channels_last=tf32, tf32=tf32)
    library = Library()
    for op, support in SUPPORT.items():
        library.supports(op)(functools.partial(support, layout=layout))
    return library
