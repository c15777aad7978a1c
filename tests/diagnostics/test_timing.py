"""The profile and the HTML report."""

import itertools
import json
import re
import shutil
import subprocess
import time

import numpy as np
import paddle
import pytest

import paddle_bridge
from paddle_bridge import flags
from paddle_bridge.diagnostics import page, report
from paddle_bridge.diagnostics.delivery import deliver
from paddle_bridge.errors import BridgeWarning
from support.programs import Program, bridged

pytestmark = pytest.mark.usefixtures("empty_report")

X = np.ones((64, 128), "float32")


def two_segments(x):
    left = paddle.nn.Linear(128, 96)(x)
    return paddle.tanh(left) * left + 1


def test_the_profile_ties_each_kernel_to_its_ops(tmp_path):
    session, started = Program(two_segments, {"x": X}).start(), time.monotonic()
    with bridged(profile=tmp_path / "trace.json", deny="tanh") as activity:
        for _ in range(3):
            session.run()
        deliver(flags.current())
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    kernels = sorted((e for e in events if e["cat"] == "kernel"), key=lambda e: e["ts"])
    assert [e["args"]["kernel"] for e in kernels] == activity.kernels * 3
    assert re.match(r"small_matmul matmul#\d+ add#\d+", kernels[0]["name"])
    assert started < kernels[0]["ts"] / 1e6 < kernels[-1]["ts"] / 1e6 < time.monotonic()
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(kernels))
    assert len(events) - len(kernels) == 2 * 3


def test_a_long_run_keeps_only_its_latest_calls(tmp_path):
    session = Program(lambda x: x + 1, {"x": X}).start()
    with bridged(profile=tmp_path / "trace.json"):
        for _ in range(300):
            session.run()
    assert len(report.chrome_trace()["traceEvents"]) == 2 * 256


def test_nothing_is_timed_unless_asked():
    with bridged():
        Program(two_segments, {"x": X}).start().run()
    assert report.chrome_trace() == {"traceEvents": []}


def test_work_is_counted_at_the_latest_sizes(tmp_path):
    session = Program(two_segments, {"x": X}, dynamic=True).start()
    with bridged(report=tmp_path / "r.html", deny="tanh") as activity:
        session.run()
        session.run(x=X[:10])
    [product], [loop] = (segment["kernels"] for segment in activity.segments)
    assert product["flops"] == 2 * 10 * 128 * 96
    assert (loop["flops"], loop["bytes"]) == (None, 3 * 10 * 96 * 4)


def test_the_three_convolutions_of_training_count_alike(tmp_path):
    def gradients(x):
        x.stop_gradient, layer = False, paddle.nn.Conv2D(4, 6, 3, stride=2, groups=2)
        return paddle.static.gradients(layer(x).square().sum(), [x, layer.weight])

    with bridged(report=tmp_path / "r.html") as activity:
        Program(gradients, {"x": np.ones((2, 4, 9, 9), "float32")}).start().run()
    counted = [k["flops"] for k in activity.segments[0]["kernels"] if k["flops"]]
    assert counted == [2 * (2 * 6 * 4 * 4) * (2 * 3 * 3)] * 3


def test_a_path_that_cannot_be_written_is_a_warning(tmp_path):
    paddle_bridge.enable(profile=tmp_path / "absent" / "trace.json")
    with pytest.warns(BridgeWarning, match="profile could not be written.*absent"):
        deliver(flags.current())


@pytest.fixture
def browse(tmp_path):
    """Opens a page, and gives what a JavaScript expression then evaluates to."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium or google-chrome on the PATH")

    def browse(html, expression):
        probe = f"document.body.textContent = 'ANSWER' + JSON.stringify({expression}) + 'END'"
        (path := tmp_path / "probed.html").write_text(f"{html}<script>{probe}</script>", "utf-8")
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        line = [browser, *options, f"--user-data-dir={tmp_path}/data", "--dump-dom", path.as_uri()]
        shown = subprocess.run(line, capture_output=True, text=True, check=True, timeout=100).stdout
        return json.loads(re.search(r"ANSWER(\{.*\})END", shown)[1])

    return browse


def thousand_ops(x):
    for layer in range(250):
        x = paddle.nn.functional.relu(paddle.nn.Linear(128, 128)(x)) * 1.5
        x = paddle.tanh(x) if layer % 10 == 9 else x
    return x


def test_a_browser_shows_a_thousand_ops_with_names_as_text(browse, tmp_path):
    with bridged(strict=False, report=tmp_path / "r.html", deny="tanh") as activity:
        Program(thousand_ops, {"x": X}).start().run()
        deliver(flags.current())
    assert "GFLOP/s" in (written := (tmp_path / "r.html").read_text("utf-8"))
    assert not re.search(r"src=|https?:|@import", written)

    markup = '"></title><b id=injected>{{ 7 * 7 }}</b>'
    text = json.dumps(paddle_bridge.report()).replace('"tanh"', json.dumps(markup))
    seen = browse(
        page.render(json.loads(text.replace('"relu', json.dumps(markup)[:-1]))),
        """{
          injected: document.querySelectorAll("b").length,
          boxes: document.querySelectorAll("rect").length,
          edges: document.querySelectorAll(".edge").length,
          first: document.querySelector(".chart, svg[viewBox], table").className,
          timed: [...document.querySelectorAll("div.paddle tbody tr")].some(
            row => row.textContent.includes("<b id=injected>") && / ms/.test(row.textContent)),
          counted: [...document.querySelectorAll(".programs tbody td:first-child")].reduce(
            (sum, cell) => sum + Number(cell.textContent), 0),
          rows: document.querySelectorAll(".programs tbody tr").length,
          fits: document.documentElement.scrollWidth <= innerWidth,
          name: document.querySelector("td.name:not(:has(small))").textContent.length,
          matches: (input => {
            input.value = "DENIED";
            input.dispatchEvent(new Event("input"));
            return document.querySelectorAll(".programs tbody tr:not([hidden])").length;
          })(document.querySelector("input")),
        }""",
    )
    assert len(activity.offloaded) == 1000
    assert seen.pop("name") == len(markup)
    assert seen.pop("rows") < len(activity.kernels) / 2, "like kernels are merged"
    assert seen == {
        "injected": 0,
        "boxes": 50,
        "edges": 49,
        "first": "chart",
        "timed": True,
        "counted": len(activity.kernels) + 25,
        "fits": True,
        "matches": 1,
    }
