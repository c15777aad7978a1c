"""Helpers for tests. Only `graphs` works without Paddle."""
