"""Gathers facts about the installation, for someone who wonders why the bridge does nothing."""

import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys

from paddle_bridge import disk_cache, flags
from paddle_bridge.runtime.limits import allowed_cores
from paddle_bridge.runtime.threads import thread_count

_INSTRUCTION_SETS = ("avx2", "fma", "avx512f", "avx512vl", "avx512bf16", "amx-tile")
_ACTIVE = "active: a script run with FLAGS_use_bridge=1 reaches the engine"

# This script must not import the bridge, because it tests that the flag alone does so.
_UNEDITED_SCRIPT = """
import sys, numpy, paddle
paddle.enable_static()
y = paddle.static.data("x", [2]) * 2 + 1
[out] = paddle.static.Executor().run(feed={"x": numpy.ones(2, "float32")}, fetch_list=[y])
if "paddle_bridge" not in sys.modules:
    sys.exit("Python did not read paddle_bridge.pth. Reinstall, or `import paddle_bridge` first")
if not sys.modules["paddle_bridge"].report()["engine_runs"]:
    sys.exit("the engine did not run")
if out.tolist() != [3, 3]:
    sys.exit(f"1 * 2 + 1 gave {out}")
"""


def examine(settings: flags.Settings) -> tuple[dict[str, str], bool]:
    """Returns the facts, and whether the bridge works."""
    packages = ("paddle-bridge", "paddlepaddle", "numpy", "llvmlite")
    facts = {
        "Python": f"{platform.python_version()} at {sys.executable}",
        **{package: _version(package) for package in packages},
        "CPU": _cpu(),
        "Threads": f"{allowed_cores()} allowed, {thread_count(None)} used by default, "
        f"FLAGS_bridge_threads={settings.threads or 'unset'}, "
        f"OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', 'unset')}",
        "GPU": _gpu(),
        "Cache": _cache(),
        "FLAGS_use_bridge": "on" if settings.enabled else "off in this environment",
        "Hook": _hook(),
    }
    return facts, facts["Hook"] == _ACTIVE


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cpu() -> str:
    try:
        from paddle_bridge.codegen.llvm.compiler import host
    except ImportError as error:
        return f"no code can be generated for it: {error}"
    cpu, features = host()
    present = [name for name in _INSTRUCTION_SETS if f"+{name}" in features.split(",")]
    return f"{cpu} with {', '.join(present) or 'no AVX2'}"


def _gpu() -> str:
    built = "built" if importlib.util.find_spec("paddle_bridge._gpu") else "not built"
    try:
        listed = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=20).strip()
    except (OSError, subprocess.SubprocessError):
        listed = "nvidia-smi finds none"
    return f"{listed}; the GPU backend is {built}"


def _cache() -> str:
    try:
        sizes = [entry.stat().st_size for entry in disk_cache.folder().iterdir()]
    except OSError as error:
        return f"not usable, so every process compiles afresh: {error}"
    return f"{disk_cache.folder()}, {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB"


def _hook() -> str:
    quiet = {f"{flags.PREFIX}{name}": "" for name in ("report", "profile", "deny")}
    environment = os.environ | quiet | {flags.SWITCHES[0]: "1"}
    command = [sys.executable, "-c", _UNEDITED_SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return _ACTIVE
    lines = done.stderr.strip().splitlines() or [f"Python exited with {done.returncode}"]
    return "NOT WORKING: " + next((line for line in lines if "BridgeWarning" in line), lines[-1])
