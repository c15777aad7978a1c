"""The flag counts as it is when Paddle is imported, however that is done.

A stand-in for Paddle says whether the bridge was there to hook it, which spares the slow import.
test_startup.py has the real one.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ON, OFF = (f"import os; os.environ['FLAGS_use_bridge'] = '{value}'\n" for value in ("1", " Off"))
UNHOOK = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'Bridge' not in str(f)]\n"
STAND_IN = """
import os, sys
from _paddle_bridge_switch import SWITCH
print(SWITCH.is_hooking, "paddle_bridge" in sys.modules, flush=True)
os._exit(0)
"""
SETS_THREADS = "import os; os.environ['OMP_NUM_THREADS'] = '1'"
STYLES = {
    "plain": f"{ON}import paddle",
    "from": f"{ON}from paddle import nn",
    "submodule": f"{ON}import paddle.nn.functional as F",
    "by name": f"{ON}import importlib; importlib.import_module('paddle.nn')",
    "probed first": f"import importlib.util as u; u.find_spec('paddle'); {ON}import paddle",
    "in a thread": f"{ON}import threading as t; t.Thread(None, __import__, '', ['paddle']).start()",
    "after the bridge": f"import paddle_bridge; {ON}import paddle",
    "lazily": f"""
import importlib.util as u, sys
spec = u.find_spec("paddle")
spec.loader = u.LazyLoader(spec.loader)
paddle = sys.modules["paddle"] = u.module_from_spec(spec)
spec.loader.exec_module(paddle)
{ON}paddle.nn""",
    "under another import hook": f"""
import importlib.util as u, sys
class Hook:
    is_busy = False
    def find_spec(self, name, *_):
        if name == "paddle" and not self.is_busy:
            self.is_busy = True
            return u.find_spec(name)
sys.meta_path.insert(1, Hook())
{ON}import paddle""",
    "after a refusal": f"""{ON}os.environ["FLAGS_bridge_threads"] = "many"
try:
    import paddle
except ValueError:
    del os.environ["FLAGS_bridge_threads"]
    import paddle""",
}


@pytest.fixture
def output_of(tmp_path):
    def output_of(script, paddle=STAND_IN, **flags):
        (tmp_path / "paddle").mkdir(exist_ok=True)
        (tmp_path / "paddle" / "__init__.py").write_text(paddle)
        kept = {name: v for name, v in os.environ.items() if not name.startswith(("FLAGS_", "OMP"))}
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, env=kept | flags, cwd=tmp_path, text=True).strip()

    return output_of


@pytest.mark.parametrize("style", STYLES)
def test_a_script_can_switch_it_on(output_of, style):
    assert output_of(STYLES[style]) == "True True"


@pytest.mark.parametrize("name", ["FLAGS_use_bridge", "FLAGS_use_ngraph"])
def test_a_script_can_switch_it_off(output_of, name):
    assert output_of("import paddle", **{name: "On"}) == "True True"
    assert output_of(f"{OFF}import paddle", **{name: "On"}) == "False False"


def test_with_the_flag_off_paddle_is_imported_as_without_the_switch(output_of):
    script = """
import importlib.util, os, sys
before = {*os.environ.items()}
import paddle
print(sorted({*sys.modules} - {"_paddle_bridge_switch"}), {*os.environ.items()} ^ before)
print(type(paddle.__loader__), vars(paddle.__loader__), paddle.__spec__.loader is paddle.__loader__)
"""
    assert output_of(script, SETS_THREADS) == output_of(UNHOOK + script, SETS_THREADS)


def test_the_bridge_needs_no_start_up_file(output_of):
    assert output_of(f"{UNHOOK}import paddle_bridge, paddle") == "True True"


def test_another_hook_on_paddles_loader_still_runs(output_of):
    script = f"""{ON}
import sys
from importlib.machinery import PathFinder
class Hook:
    def find_spec(self, name, *_):
        if name == "paddle":
            spec = PathFinder.find_spec(name)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (print("hooked"), execute(module))
            return spec
sys.meta_path.insert(2, Hook())
import paddle"""
    assert output_of(script) == "hooked\nTrue True"


def test_a_loader_that_serves_other_modules_too_is_not_changed(output_of, tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.writestr("paddle/__init__.py", STAND_IN)
        bundle.writestr("other.py", "import sys; print('paddle_bridge' in sys.modules)")
    script = f"""{ON}
import importlib.util, sys
sys.path.insert(0, "bundle.zip")
importlib.util.find_spec("paddle")
import other, paddle"""
    assert output_of(script) == "False\nTrue True"


def test_paddle_is_imported_where_the_bridge_has_left_the_path(output_of):
    """pip reads the start-up files, and then hides the environment from an isolated build."""
    script = f"""
import importlib.machinery as m, importlib.util, site, sys
sys.meta_path[:] = m.BuiltinImporter, m.FrozenImporter, m.PathFinder
site.addpackage({str(Path(__file__).parents[3])!r}, "paddle_bridge.pth", set())
sys.path[:] = [""]
import paddle"""
    assert output_of(ON + script, paddle="print('imported')") == "imported"


@pytest.mark.parametrize(("given", "passed_on"), [({}, "01"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_a_launcher_without_the_flag_marks_only_paddles_count(output_of, given, passed_on):
    script = """
import os, sys
sys.orig_argv[1:] = "-m", "paddle.distributed.launch"
import paddle
print(os.environ["OMP_NUM_THREADS"])"""
    assert output_of(script, SETS_THREADS, **given) == passed_on
