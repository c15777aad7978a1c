"""Renders loop kernels for the CPU, and compiles them."""
