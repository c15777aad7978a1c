"""Implements the commands `paddle-bridge explain`, `bench` and `doctor`."""
