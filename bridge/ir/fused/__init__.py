"""Gathers the fused ops. A backend has a kernel for one, or runs its decomposition."""

from .conv_norm import norm_conv, norm_conv_input_grad, norm_conv_weight_grad
from .convolution import conv, conv_input_grad, conv_weight_grad
from .linear import half_matmul, linear, matmul, matmul_grad
from .normalization import (
    batch_norm,
    batch_norm_grad,
    layer_norm,
    layer_norm_grad,
    normalize_by_statistics,
)
from .pooling import (
    adaptive_avg_pool,
    adaptive_avg_pool_grad,
    adaptive_max_pool,
    adaptive_max_pool_grad,
    avg_pool,
    avg_pool_grad,
    max_pool,
    max_pool_grad,
    max_pool_with_index,
    max_pool_with_index_grad,
)
from .resampling import resample, resample_grad
from .scan import cumprod, cumsum, linear_recurrence, running_extreme
from .softmax import (
    log_softmax,
    log_softmax_grad,
    softmax,
    softmax_cross_entropy,
    softmax_cross_entropy_grad,
    softmax_grad,
)
