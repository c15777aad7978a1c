"""What the bridge advises beside a Paddle that it was not built for."""

import json
import re
import shlex
import sys
from types import SimpleNamespace

import pytest

from paddle_bridge import native

BUILT = {"full_version": "3.3.1", "commit": "0123456789", "cuda_version": "False"}
WHEEL = {"url": "file:///paddle_bridge-0.2.0-cp310-cp310-linux_x86_64.whl", "archive_info": {}}
GIT = {"url": "https://example.org/b.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
EDITABLE = {"url": "file:///my%20checkout", "dir_info": {"editable": True}}


@pytest.fixture
def advice(tmp_path, monkeypatch):
    (tmp_path / "built_for.json").write_text(json.dumps(BUILT))
    monkeypatch.setattr(native, "__file__", str(tmp_path / "native.py"))
    monkeypatch.setitem(sys.modules, "paddle_bridge._gpu", None)

    def advice(origin, **found):
        monkeypatch.setattr(native, "_origin", lambda: origin)
        return native.incompatibility(SimpleNamespace(**BUILT | found))

    return advice


def commands(message):
    return [shlex.split(command) for command in re.findall("`(.*?)`", message)]


def test_the_same_build_fits(advice):
    assert advice(WHEEL) is None


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (WHEEL, ["path/to/the/paddle-bridge/source"]),
        ({}, ["path/to/the/paddle-bridge/source"]),
        (GIT, ["git+https://example.org/b.git@abc"]),
        (EDITABLE, ["--editable", "/my checkout"]),
    ],
)
def test_either_paddle_or_the_bridge_can_be_replaced(advice, origin, source):
    message = advice(origin, full_version="3.3.0", commit="abc")
    assert "for PaddlePaddle 3.3.1 (01234567), but this is PaddlePaddle 3.3.0 (abc)" in message
    install, rebuild = commands(message)
    assert install[-1] == "paddlepaddle==3.3.1"
    assert rebuild[-len(source) :] == source


def test_a_cuda_build_of_the_same_commit_does_not_fit(advice):
    message = advice(WHEEL, cuda_version="12.6")
    assert "this is PaddlePaddle 3.3.1 (01234567, CUDA 12.6)" in message


@pytest.mark.parametrize("version", ["3.2.2", "3.4.0"])
def test_no_rebuild_is_offered_for_another_series(advice, version):
    [install] = commands(advice(GIT, full_version=version))
    assert install[-1] == "paddlepaddle==3.3.1"
