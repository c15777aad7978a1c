"""Reads Paddle's programs, in either IR, as op records, and rewrites them with engine ops."""
