"""Renders loop kernels as CUDA C++, and has NVRTC compile them."""
