"""Diagnostics tell the user what the bridge did, how long it took, and whether it was right."""
