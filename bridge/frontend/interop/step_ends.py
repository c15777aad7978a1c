"""Tells the report of each point that may end one of the script's steps."""

from paddle_bridge.diagnostics import laps

from .sot import hidden_from_sot

end_step = hidden_from_sot(laps.end_step)
