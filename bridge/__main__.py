"""`python -m paddle_bridge` is the `paddle-bridge` command."""

from .cli import main

main(prog_name="paddle-bridge")
