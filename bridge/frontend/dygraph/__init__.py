"""Runs dygraph code on the engine: functions with their gradients, layers and optimizers."""
