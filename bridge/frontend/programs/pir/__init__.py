"""Reads and rewrites programs in PIR, which is Paddle's default IR."""
