"""Declares the ops that oneDNN runs, a module for each family. The kernels are in `csrc/onednn`."""

import importlib
import pkgutil

from .support import ONEDNN

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
