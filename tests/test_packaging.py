"""What setup.py ships and requires. scripts/check-install tests the compiled wheels."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_bridge.codegen.llvm import instructions

ROOT = Path(__file__).parents[1]

# pip calls these hooks with only the build's own packages on the path.
ASK = """
import site, sys
from setuptools import build_meta
target = sys.argv[1]
site.getsitepackages, site.PREFIXES = lambda: [target], []
for_building = build_meta.get_requires_for_build_wheel()
build_meta.prepare_metadata_for_build_wheel(".")
print(for_building)
"""


@pytest.fixture(scope="module")
def build_packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolated")
    for name in ("setuptools", "pybind11"):
        installed = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in installed.files} - {".."}:
            (folder / top).symlink_to(installed.locate_file(top))
    return folder


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("a checkout")
    for file in ROOT.iterdir():
        if file.is_file():
            shutil.copy(file, tree)
    built = shutil.ignore_patterns("__pycache__", "*.so", "built_for.json")
    for folder in ("bridge", "ops"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=built)
    return tree


def folder_with(folder, requirement):
    name, version = requirement.split("==")
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return folder


@pytest.mark.parametrize(
    ("installed", "named", "fetched", "pinned"),
    [
        ("paddlepaddle==3.3.0", "", [], "paddlepaddle==3.3.0"),
        ("paddlepaddle-gpu==3.3.1", "", [], "paddlepaddle-gpu==3.3.1"),
        ("paddlepaddle==3.2.2", "", ["paddlepaddle==3.3.*"], "paddlepaddle==3.3.*"),
        ("paddlepaddle==3.3.1", "3.3.0", ["paddlepaddle==3.3.0"], "paddlepaddle==3.3.0"),
    ],
)
def test_an_isolated_build_is_for_the_users_paddle(
    tree, build_packages, tmp_path, installed, named, fetched, pinned
):
    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", ASK, folder_with(tmp_path, installed)],
        cwd=tree,
        env=os.environ
        | {"BRIDGE_PADDLE": named, "BRIDGE_GPU": "0", "PYTHONPATH": str(build_packages)},
        text=True,
    )
    assert printed.splitlines()[-1] == repr(fetched)
    [record] = tree.glob("*.dist-info")
    metadata = (record / "METADATA").read_text()
    shutil.rmtree(record)
    assert f"Requires-Dist: {pinned}\n" in metadata


def test_every_file_of_the_package_is_shipped(tree, tmp_path):
    command = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", tmp_path]
    subprocess.run(command, cwd=tree, check=True)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    expected = files(tree / "bridge") | {"ops" / path for path in files(tree / "ops")}
    assert files(tmp_path / "paddle_bridge") == expected
    beside = {"paddle_bridge.pth", *(module.name for module in tree.glob("_paddle_bridge*.py"))}
    assert {file.name for file in tmp_path.iterdir() if file.is_file()} == beside


def test_generated_loops_call_only_what_the_oldest_glibc_has():
    """auditwheel cannot see these calls. glibc 2.28 has the functions of libmvec 2.22 alone."""
    find, libmvec = ctypes.CDLL("libdl.so.2").dlvsym, ctypes.CDLL("libmvec.so.1")
    find.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p]
    for function in instructions._VECTOR_FUNCTIONS:
        names = (f"_ZGVdN4{operands}_{function}".encode() for operands in ("v", "vv"))
        assert any(find(libmvec._handle, name, b"GLIBC_2.22") for name in names), function
