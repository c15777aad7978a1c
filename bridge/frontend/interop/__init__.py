"""Gives all entry points their shared access to Paddle's private names, state and custom ops."""
