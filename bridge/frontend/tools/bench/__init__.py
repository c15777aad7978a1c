"""Implements `paddle-bridge bench`, for a training script or a saved model.

Whatever is measured runs in a child process, because it may crash. The command's own process never
imports Paddle, which would change the `OMP_NUM_THREADS` that the children inherit.
"""
