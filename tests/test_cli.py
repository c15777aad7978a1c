import json
import subprocess
import sys

SCRIPT = """
import sys, numpy, paddle
paddle.enable_static()
y = paddle.static.data("x", [2]) + 1
paddle.static.Executor().run(feed={"x": numpy.ones(2, "float32")}, fetch_list=[y])
print(__name__, *sys.argv[1:])
sys.exit(7)
"""


def test_run_passes_on_arguments_and_the_exit_status(command, tmp_path):
    (tmp_path / "a script.py").write_text(SCRIPT)
    files = {"FLAGS_bridge_report": "r.html", "FLAGS_bridge_profile": "p.json"}
    done = command("run", "a script.py", "--help", "-x", **files)
    assert (done.returncode, done.stdout) == (7, "__main__ --help -x\n")
    assert "1 of 1 ops offloaded" in (tmp_path / "r.html").read_text("utf-8")
    assert len(json.loads((tmp_path / "p.json").read_bytes())["traceEvents"]) == 2


def test_doctor_finds_the_hook_active(command):
    done = command("doctor", "--json")
    facts = json.loads(done.stdout)
    assert (done.returncode, facts["healthy"]) == (0, True), facts
    assert facts["paddlepaddle"].startswith("3.3")


def test_doctor_says_why_paddle_does_not_start(command, tmp_path):
    (tmp_path / "paddle.py").write_text("raise ImportError('half installed')")
    done = command("doctor", COLUMNS="200")
    assert done.returncode == 1 and "NOT WORKING: ImportError: half installed" in done.stdout


def test_a_bad_flag_is_named(command):
    done = command("doctor", FLAGS_bridge_profile="1")
    assert done.stderr.startswith("Error: FLAGS_bridge_profile must be")


def test_importing_the_package_stays_light():
    heavy = "{'numpy', 'paddle', 'click', 'rich', 'jinja2', 'llvmlite'}"
    script = f"import sys, paddle_bridge; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
