"""Measures this process's memory in a way that earlier tests cannot disturb."""

import ctypes
import gc
import resource
from pathlib import Path


def resident_mb(collect=True):
    """Returns the resident memory without malloc's free blocks, which vary by tens of MB."""
    if collect:
        gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20
