"""Finds and loads the C++ extensions.

Those for the CPU work only with the Paddle that they were built against.
"""

import contextlib
import ctypes
import importlib
import importlib.metadata
import importlib.util
import json
import os
import shlex
import sys
from pathlib import Path
from types import ModuleType
from urllib.parse import urlparse
from urllib.request import url2pathname


def paddle_libraries() -> Path:
    spec = importlib.util.find_spec("paddle")
    assert spec and spec.origin, "PaddlePaddle is not installed"
    return Path(spec.origin).with_name("libs")


def bind_openmp_early() -> None:
    """Ties oneDNN and the executor to Paddle's OpenMP. Only works before Paddle loads oneDNN.

    Otherwise both would bind to that of a library imported earlier, such as PyTorch's.
    """
    spec = importlib.util.find_spec("paddle_bridge._cpu")
    with contextlib.suppress(OSError):  # `incompatibility` says why, if it matters
        if spec and spec.origin and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
            ctypes.CDLL(spec.origin, os.RTLD_NOW | os.RTLD_DEEPBIND)


def load_executor() -> ModuleType:
    """Loads the CPU executor, which uses Paddle's oneDNN and OpenMP but does not import Paddle."""
    return importlib.import_module("paddle_bridge._cpu")


def load_gpu_executor() -> ModuleType:
    """Loads the GPU executor and NVIDIA's libraries, without starting CUDA.

    On failure, the ImportError says what to do.
    """
    advice = f"Run scripts/install-gpu in {_source()}"
    if importlib.util.find_spec("paddle_bridge._gpu") is None:
        raise ImportError(f"the bridge was built without GPU support. {advice}")
    try:
        return importlib.import_module("paddle_bridge._gpu")
    except ImportError as error:
        raise ImportError(f"NVIDIA's libraries could not be loaded ({error}). {advice}") from error


def incompatibility(version: str, commit: str) -> str | None:
    """Returns why the extensions do not fit this Paddle and what to do, or None if they fit."""
    built = json.loads(Path(__file__).with_name("built_for.json").read_bytes())
    if not (paddle_libraries() / "libdnnl.so.3").exists():
        problem = "this PaddlePaddle has no oneDNN. Install one that has it"
    elif (version, commit) != (built["full_version"], built["commit"]):
        problem = (
            f"it was built for PaddlePaddle {built['full_version']} ({built['commit'][:8]}), "
            f"but this is {version} ({commit[:8]})"
        )
    else:
        return None
    return f"{problem}. Rebuild the bridge with: {rebuild_command()}"


def rebuild_command() -> str:
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    return (
        f"{pip} 'setuptools>=77' pybind11 onednn-devel-cpu-gomp==2023.2.0 && {pip} --no-deps "
        f"--no-build-isolation --force-reinstall --no-cache-dir {shlex.quote(_source())}"
    )


def _source() -> str:
    """Returns the source folder or repository that pip installed from, or else a placeholder."""
    installed = importlib.metadata.distributions(name="paddle-bridge")
    origin = json.loads(
        next(filter(None, (d.read_text("direct_url.json") for d in installed)), "{}")
    )
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if "dir_info" in origin:
        return url2pathname(urlparse(origin["url"]).path)
    return "path/to/the/paddle-bridge/source"
