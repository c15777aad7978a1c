"""Generates fused, vectorised loop kernels from elementwise ops, views and reductions."""
