"""These are the helpers for tests. Only `graphs` works without Paddle."""
