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
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

_PIP = (sys.executable, "-m", "pip")
_REPLACE = ("--force-reinstall", "--no-deps")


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
    try:
        return importlib.import_module("paddle_bridge._cpu")
    except ImportError:
        # Its RPATH misses a Paddle in another folder, as after `pip install --user`.
        ctypes.CDLL(str(paddle_libraries() / "libiomp5.so"), os.RTLD_GLOBAL)  # oneDNN binds to it
        ctypes.CDLL(str(paddle_libraries() / "libdnnl.so.3"))
        return importlib.import_module("paddle_bridge._cpu")


def load_gpu_executor() -> ModuleType:
    """Loads the GPU executor and NVIDIA's libraries, without starting CUDA.

    On failure, the ImportError says what to do.
    """
    advice = f"Run: {gpu_install_command()}"
    if importlib.util.find_spec("paddle_bridge._gpu") is None:
        raise ImportError(f"the bridge was built without GPU support. {advice}")
    try:
        return importlib.import_module("paddle_bridge._gpu")
    except ImportError as error:
        raise ImportError(f"NVIDIA's libraries could not be loaded ({error}). {advice}") from error


def incompatibility(version: Any) -> str | None:
    """Returns why the extensions do not fit this `paddle.version` and what to do, or None."""
    built = json.loads(Path(__file__).with_name("built_for.json").read_bytes())
    found = {field: getattr(version, field) for field in built}
    has_onednn = (paddle_libraries() / "libdnnl.so.3").exists()
    if has_onednn and found == built:
        return None
    problem = (
        f"the bridge was built for {_describe(built)}, but this is {_describe(found)}"
        if has_onednn
        else "this PaddlePaddle has no oneDNN"
    )
    advice = f"Install the Paddle that the bridge needs with `{_paddle_install_command(built)}`"
    is_same_series = found["full_version"].split(".")[:2] == built["full_version"].split(".")[:2]
    if has_onednn and is_same_series:  # the source fits no other
        advice += f", or compile the bridge for this one with `{rebuild_command()}`"
    return f"{problem}. {advice}"


def _cuda(build: dict[str, str]) -> str | None:
    version = build.get("cuda_version", "False")
    return None if version == "False" else version


def _describe(build: dict[str, str]) -> str:
    cuda = f", CUDA {_cuda(build)}" if _cuda(build) else ""
    return f"PaddlePaddle {build['full_version']} ({build['commit'][:8]}{cuda})"


def _paddle_install_command(build: dict[str, str]) -> str:
    """Uninstalls first, because Paddle's two packages write to the same folder."""
    pip = shlex.join(_PIP)
    return (
        f"{pip} uninstall --yes paddlepaddle paddlepaddle-gpu && "
        f"{pip} install paddlepaddle{'-gpu' if _cuda(build) else ''}=={build['full_version']}"
    )


def rebuild_command() -> str:
    """Returns the command that builds the same source against the Paddle that is installed."""
    if importlib.util.find_spec("paddle_bridge._gpu"):
        return gpu_install_command(*_REPLACE)
    return shlex.join([*_build_command(*_REPLACE), _source()])


def gpu_install_command(*options: str) -> str:
    """Returns the command that builds the same source with GPU support, for the same Paddle.

    That build has a version of its own, so pip replaces the bridge and leaves Paddle as it is.
    """
    source, words = _source(), ["BRIDGE_GPU=1"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        words.append(f"BRIDGE_PADDLE={importlib.metadata.version('paddlepaddle')}")
    words += _build_command(*options)
    source = source.replace("+file:///", "+file://localhost/")  # an older pip wants a host
    words.append(f"paddle-bridge[gpu] @ {source}" if "://" in source else f"{source}[gpu]")
    return shlex.join(words)


def _build_command(*options: str) -> list[str]:
    """Keeps pip from reusing a wheel that it built for another Paddle."""
    editable = ["--editable"] if _origin().get("dir_info", {}).get("editable") else []
    return [*_PIP, "install", "--no-cache-dir", *options, *editable]


def _origin() -> dict[str, Any]:
    """Returns pip's record of where it installed the bridge from."""
    installed = importlib.metadata.distributions(name="paddle-bridge")
    record = next(filter(None, (d.read_text("direct_url.json") for d in installed)), "{}")
    return dict(json.loads(record))


def _source() -> str:
    """Returns the repository, archive or folder that pip installed from, or else a placeholder."""
    origin = _origin()
    folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{folder}"
    if "dir_info" in origin:
        return url2pathname(urlparse(origin["url"]).path)
    if "archive_info" in origin and not origin["url"].endswith(".whl"):
        return f"{origin['url']}{folder}"
    return "path/to/the/paddle-bridge/source"
