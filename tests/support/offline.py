"""`python offline.py SCRIPT ARGUMENTS` runs a script, and fails if its Python uses the network."""

import os
import runpy
import socket
import sys
from pathlib import Path

LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
SENDS = {"socket.connect", "socket.sendto"}


def refuse_network(event, arguments):
    if event in LOOKUPS or (event in SENDS and arguments[0].family != socket.AF_UNIX):
        print("The script used the network:", event, arguments, file=sys.stderr, flush=True)
        os._exit(1)  # The libraries would swallow an exception.


if __name__ == "__main__":
    sys.addaudithook(refuse_network)
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
