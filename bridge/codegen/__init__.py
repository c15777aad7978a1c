"""Loop generation: from elementwise ops, views and reductions to fused, vectorised kernels."""
