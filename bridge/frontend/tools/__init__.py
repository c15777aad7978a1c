"""These are the tools behind `paddle-bridge explain`, `bench` and `doctor`."""
