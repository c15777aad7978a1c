"""Defines workloads of unedited models from Paddle's own libraries, and their twins in PyTorch."""
