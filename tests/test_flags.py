import re
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_bridge import flags
from paddle_bridge.flags import deniable
from paddle_bridge.passes.pipeline import PIPELINE

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["FLAGS_use_bridge", "FLAGS_use_ngraph"])
def test_booleans_as_people_type_them(name):
    for text in ("1", "true", "True", "ON", " on\r"):
        assert flags.from_environment({name: text}).enabled
    for text in ("0", "FALSE", "Off", ""):
        assert not flags.from_environment({name: text}).enabled


def test_lists_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = flags.from_environment(
        {"FLAGS_bridge_deny": "relu, conv2d,", "FLAGS_bridge_report": "my résumé.JSON"}
    )
    assert settings.deny == {"relu", "conv2d"}
    assert settings.report == tmp_path / "my résumé.JSON"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FLAGS_use_bridge", "yes please", "FLAGS_use_bridge must be 1, 0, true"),
        ("FLAGS_bridge_threads", "0", "FLAGS_bridge_threads must be a whole number"),
        ("FLAGS_bridge_threads", "two", "not 'two'"),
        ("FLAGS_bridge_report", "report.txt", r"\.json"),
        ("FLAGS_bridge_thread", "2", "no setting FLAGS_bridge_thread. .*FLAGS_bridge_threads"),
        ("FLAGS_bridge_deny", "relu,dropuot", "deny: 'dropuot' is no op, .* mean 'dropout'"),
        ("FLAGS_bridge_deny", "epilogue", "Did you mean 'epilogues'"),
        ("FLAGS_bridge_deny", "Winograd", "Did you mean 'winograd'"),
        ("FLAGS_bridge_deny", "pd_op.conv2d_gard", "Did you mean 'conv2d_grad'"),
        ("FLAGS_bridge_deny", "relu tanh", "Did you mean 'relu,tanh'"),
        ("FLAGS_bridge_deny", "???", "FLAGS_bridge_report=1 shows the names"),
        ("FLAGS_BRIDGE_STRICT", "1", "no setting FLAGS_BRIDGE_STRICT"),
    ],
)
def test_a_mistake_is_named(name, value, message):
    with pytest.raises(ValueError, match=message):
        flags.from_environment({name: value})


def denied(*names):
    return flags.Settings().with_options({"deny": names}).deny


def test_every_op_of_paddles_can_be_denied():
    """If this fails, run scripts/paddle_op_names.py."""
    # This process also has the custom ops that other tests have registered.
    command = sys.executable, "-c", "from paddle_op_names import op_names; print(*op_names())"
    names = set(subprocess.check_output(command, cwd=ROOT / "scripts", text=True).split())
    assert {"pd_op.adamw_", "pd_op.tanh_double_grad", "elementwise_add", "topk_v1"} < names
    names.add("custom_op.mine")
    assert denied(*names) == names


def test_the_lists_of_passes_and_kernels_are_current():
    assert set(deniable.PASSES) == {each.name for each in PIPELINE}
    sources = "".join(path.read_text() for path in (ROOT / "csrc").rglob("*.cc"))
    statements = re.findall(r"(?:const Registered<|register_kernel\(\").*?;", sources, re.DOTALL)
    registered = set(re.findall(r'\("([\w.]+)"', "".join(statements)))
    assert set(deniable.KERNELS) == registered | {"gemm", "small_matmul"}  # oneDNN's delegates


def test_the_names_that_the_first_release_listed_are_accepted():
    names = """
        hand_written_loss pooling constants layers simplify epilogues recomputation
        depthwise_weight_grad depthwise winograd winograd_weight_grad strips strips_input_grad
        strips_weight_grad layer attention onednn.matmul
    """.split()  # noqa: SIM905
    assert denied(*names) == set(names)
    assert denied("bands", "dots", "panels") == {"small_matmul"}
    assert denied("onednn.*") > {"onednn.conv", "onednn.matmul"}
