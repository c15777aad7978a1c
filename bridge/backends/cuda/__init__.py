"""The GPU backend has a module for each family of kernels. Their code is in `csrc/cudnn`."""

from . import (
    attention,
    checks,
    convolution,
    ctc,
    detection,
    indexing,
    matmul,
    normalization,
    pooling,
    recurrence,
)
