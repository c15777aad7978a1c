"""Runs the programs of `paddle.jit.to_static` and `paddle.jit.load` inside dygraph."""
