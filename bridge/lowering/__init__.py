"""Lowering turns an optimised graph into a plan: its kernels, layouts, order and buffers."""
