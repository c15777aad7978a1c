"""Partitioning chooses the ops of a program that the engine runs, and translates them.

It sees a program only as op records, and so knows nothing of Paddle's classes.
"""
