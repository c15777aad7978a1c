"""Builds the executor and the engine op against the Paddle that is installed.

With BRIDGE_GPU=1 it also builds the GPU executor, against NVIDIA's wheels. With BRIDGE_GPU=only it
builds nothing else, and needs no Paddle. BRIDGE_PADDLE names the version of Paddle to build for.
"""

import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import site
import sys
from fnmatch import fnmatch
from pathlib import Path

import pybind11
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

START_UP_FILES = "paddle_bridge.pth", "_paddle_bridge_switch.py"
GPU = os.environ.get("BRIDGE_GPU", "0")
WANTED_PADDLE = os.environ.get("BRIDGE_PADDLE") or "3.3.*"
DEPENDENCIES = [
    "numpy>=1.24",
    "ml_dtypes>=0.5",
    "llvmlite>=0.45",
    "jinja2>=3.1",
    "click>=8.2",
    "rich>=13",
]
WARNINGS = ["-Wall", "-Wextra", *(["-Werror"] if os.environ.get("BRIDGE_WERROR") else [])]
# It has only headers for us. Later releases depend on large packages that we have no use for.
CUDNN_FRONTEND = "nvidia-cudnn-frontend==1.28.*"


def package_folders() -> list[str]:
    """Adds those of the environment that pip installs into, which an isolated build hides."""
    user = [site.getusersitepackages()] if sys.base_prefix in site.PREFIXES else []
    return [*sys.path, *user, *site.getsitepackages()]


def installed_paddle() -> importlib.metadata.Distribution | None:
    """Returns the Paddle that Python would import, if it is of the wanted version."""
    for folder in package_folders():
        for name in ("paddlepaddle", "paddlepaddle-gpu"):
            for paddle in importlib.metadata.distributions(name=name, path=[folder]):
                return paddle if fnmatch(paddle.version, WANTED_PADDLE) else None
    return None


def paddle_requirement() -> str:
    """Pins the Paddle that is built against, as the extensions work with no other."""
    paddle = installed_paddle()
    return f"{paddle.name}=={paddle.version}" if paddle else f"paddlepaddle=={WANTED_PADDLE}"


def build_requirements() -> list[str]:
    """Returns what pip must add to an isolated build, beyond the fixed list in pyproject.toml."""
    if GPU == "only" or "egg_info" not in sys.argv:  # the command by which pip asks
        return []
    paddle = [] if installed_paddle() else [paddle_requirement()]
    wheels = re.findall(r'"(nvidia-[^"]*)"', Path("pyproject.toml").read_text(encoding="utf-8"))
    return [*paddle, CUDNN_FRONTEND, *wheels] if GPU == "1" else paddle


def paddle_folder() -> Path:
    if paddle := installed_paddle():
        return Path(paddle.locate_file("paddle"))
    raise SystemExit(f"Paddle Bridge builds against {paddle_requirement()}: install that first.")


def paddle_build() -> dict[str, str]:
    """Returns the fields of `paddle.version` that identify a build, without importing Paddle."""
    text = (paddle_folder() / "version" / "__init__.py").read_text(encoding="utf-8")
    return dict(re.findall(r"^(full_version|commit|cuda_version)\s*=\s*'(.*)'", text, re.MULTILINE))


def nvidia_folders() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    roots = list(spec.submodule_search_locations) if spec else []
    folders = [
        path for root in roots for name in ("cu13", "cudnn") for path in Path(root).glob(name)
    ]
    if len({folder.name for folder in folders}) < 2:
        raise SystemExit("The GPU build needs NVIDIA's wheels: scripts/install-gpu brings them.")
    return folders


def copy_onednn_headers(target: Path) -> None:
    """Paddle ships oneDNN's library, but only stubs of its headers."""
    for file in importlib.metadata.files("onednn-devel-cpu-gomp") or []:
        if "include" in file.parts:
            copy = target.joinpath(*file.parts[file.parts.index("include") + 1 :])
            copy.parent.mkdir(parents=True, exist_ok=True)
            # Paddle's build lacks the sparse extension, which changes some signatures.
            copy.write_bytes(file.read_binary().replace(b"#define DNNL_EXPERIMENTAL_SPARSE", b""))


def sources(*folders: str, suffix: str = "cc") -> list[str]:
    return sorted(str(path) for name in folders for path in Path("csrc", name).glob(f"*.{suffix}"))


def as_one_source(folder: str) -> str:
    """Paddle's headers take several times as long to compile as any file that includes them."""
    unit = Path("build", "units", f"{folder}.cc")
    unit.parent.mkdir(parents=True, exist_ok=True)
    includes = (f'#include "{Path(path).relative_to("csrc")}"\n' for path in sources(folder))
    unit.write_text("".join(includes), encoding="utf-8")
    return str(unit)


def extension(name: str, folders: list[str], libraries: list[str]) -> Pybind11Extension:
    return Pybind11Extension(
        f"paddle_bridge.{name}",
        sources(*folders),
        depends=sources("core", *folders, suffix="h"),
        include_dirs=["csrc"],
        include_pybind11=False,  # as a system header instead, whose warnings are not ours
        cxx_std=17,
        extra_compile_args=[*WARNINGS, f"-isystem{pybind11.get_include()}"],
        extra_link_args=["-Wl,--no-as-needed", *(f"-l:{library}" for library in libraries)],
    )


CPU_LIBRARIES = ["libiomp5.so", "libdnnl.so.3", "libmvec.so.1"]  # generated loops call the last
# OpenMP calls must reach libiomp5, as oneDNN's do, so -fopenmp is kept from the linker.
cpu = extension("_cpu", ["core", "cpu", "onednn", "python"], CPU_LIBRARIES)
cpu.extra_compile_args += ["-fopenmp"]
PADDLE_LIBRARIES = ["libpaddle.so", "libphi_core.so", "libcommon.so", "libiomp5.so"]
engine_op = extension("_engine_op", ["paddle", "eager"], PADDLE_LIBRARIES)
engine_op.sources = [as_one_source("paddle"), as_one_source("eager")]
engine_op.define_macros += [("PADDLE_WITH_CUSTOM_KERNEL", None), ("PADDLE_NO_PYTHON", None)]
engine_op.extra_compile_args += ["-fvisibility=default"]  # Paddle looks its entry point up by name

NVIDIA_LIBRARIES = ["libcudart.so.13", "libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9"]
gpu = extension("_gpu", ["core", "cudnn", "python"], NVIDIA_LIBRARIES)
gpu.extra_link_args += ["-Wl,--disable-new-dtags"]  # NVRTC then finds its own parts by our path
gpu.depends += sources("cudnn/graphs", suffix="*")
EXTENSIONS = {"0": [cpu, engine_op], "1": [cpu, engine_op, gpu], "only": [gpu]}
if GPU not in EXTENSIONS:
    raise SystemExit(f"BRIDGE_GPU must be 0, 1 or only, not {GPU!r}")


class BuildExtensions(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        if gpu in self.extensions:
            self.find_nvidia(in_place)
        if cpu in self.extensions:
            self.find_paddle(in_place)
        # Many Pythons ask for -O2, and the kernels are tuned for -O3. The user's own flags follow.
        os.environ["CPPFLAGS"] = f"-O3 {os.environ.get('CPPFLAGS', '')}"
        with ParallelCompile():
            super().run()
        if cpu in self.extensions:
            package = Path("bridge") if in_place else Path(self.build_lib, "paddle_bridge")
            (package / "built_for.json").write_text(json.dumps(paddle_build()), encoding="utf-8")

    def find_nvidia(self, in_place: bool) -> None:
        for folder in nvidia_folders():
            gpu.extra_compile_args.append(f"-isystem{folder / 'include'}")
            gpu.library_dirs.append(str(folder / "lib"))
            found_at = (
                folder if in_place or GPU == "only" else Path("$ORIGIN/../nvidia", folder.name)
            )
            gpu.runtime_library_dirs.append(str(found_at / "lib"))
        frontend = importlib.metadata.distribution("nvidia-cudnn-frontend").locate_file("include")
        # The toolkit has the headers that PyTorch's choice of wheels lacks.
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
        gpu.extra_compile_args += [f"-isystem{x}" for x in (frontend, toolkit, toolkit / "cccl")]

    def find_paddle(self, in_place: bool) -> None:
        # The folder is the same for every Python, so that ccache can share their objects.
        paddle, onednn_headers = paddle_folder(), Path(self.build_temp).with_name("onednn")
        copy_onednn_headers(onednn_headers)
        cpu.include_dirs.append(str(onednn_headers))  # ahead of the originals in sys.prefix
        compat = "paddle/phi/api/include/compat"
        for folder in ("", "third_party", compat, f"{compat}/torch/csrc/api/include"):
            engine_op.extra_compile_args += [f"-isystem{paddle / 'include' / folder}"]
        found_at = paddle if in_place else Path("$ORIGIN/../paddle")
        for built in (cpu, engine_op):
            built.library_dirs += [str(paddle / "libs"), str(paddle / "base")]
            built.runtime_library_dirs += [str(found_at / "libs"), str(found_at / "base")]


class BuildWithStartUpFile(build_py):
    def run(self) -> None:
        super().run()
        wheel_root = self.get_finalized_command("install").install_lib
        target = Path(wheel_root if self.editable_mode else self.build_lib)
        target.mkdir(parents=True, exist_ok=True)
        for name in START_UP_FILES:  # copies, so that Paddle outlives an editable checkout
            shutil.copyfile(name, target / name)


setup(
    packages=[
        "paddle_bridge",
        "paddle_bridge.ops",
        *(f"paddle_bridge.{name}" for name in find_packages("bridge")),
    ],
    package_dir={"paddle_bridge": "bridge", "paddle_bridge.ops": "ops"},
    package_data={
        "paddle_bridge": ["py.typed"],
        "paddle_bridge.backends.cuda": ["*.cuh"],
        "paddle_bridge.codegen.cuda": ["*.cuh"],
        "paddle_bridge.diagnostics": ["*.html"],
    },
    install_requires=[paddle_requirement(), *DEPENDENCIES],
    setup_requires=build_requirements(),
    options={"egg_info": {"tag_build": "+gpu"}} if GPU == "1" else {},  # as PyTorch's "+cu130"
    ext_modules=EXTENSIONS[GPU],
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildWithStartUpFile},
)
