"""Compiles the traces that the recorder (`csrc/eager`) makes of dygraph's kernel calls."""
