"""Runs the `paddle-bridge` command as `python -m paddle_bridge`."""

from .cli import main

main(prog_name="paddle-bridge")
