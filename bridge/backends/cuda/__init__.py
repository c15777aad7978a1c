"""The GPU backend has a module for each family of kernels. Their code is in `csrc/cudnn`."""

from . import attention, convolution, indexing, matmul, normalization, pooling
