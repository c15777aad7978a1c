"""The arithmetic and the layout of the summary, on laps whose times are given."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

from paddle_bridge.diagnostics import advice, laps, ledger, page, steps
from paddle_bridge.diagnostics.entries import ProgramEntry
from paddle_bridge.diagnostics.ledger import Label, Share
from paddle_bridge.diagnostics.summary import COLUMNS, LINES, summary
from paddle_bridge.runtime.segment import deferring_to_paddle

pytestmark = pytest.mark.usefixtures("empty_report")

MS = 1_000_000
NO_TRANSLATOR = "there is no translator for it"
ENGINE = Label(Share.ENGINE, "trace", "", "", "")
COMPILING = Label(Share.COMPILING, "a trace", "", "", "train.py:9")


def fallback(op, line="model.py:1", reason=NO_TRANSLATOR):
    return Label(Share.PADDLE, op, reason, "", line)


class Script:
    """Stands in for the native ledger. All times are in milliseconds."""

    def __init__(self):
        self.totals = {}

    def accounts(self):
        return [(*label, *amounts) for label, amounts in self.totals.items()]

    def LapTimer(self):
        return SimpleNamespace(lap=lambda: bytes(16))

    def lap(self, took, spans, python=0, others=None, between=0, site=("optimizer", "train.py:9")):
        changes = b""
        for is_background, book in enumerate((spans, others or {})):
            for label, spent in book.items():
                calls, before = self.totals.get(label, (0, 0))
                self.totals[label] = calls + 1, before + spent * MS
                changes += laps.CHANGE.pack(
                    [*self.totals].index(label), is_background, 1, spent * MS
                )
        lap = laps.Lap(took * MS, python * MS, changes, between * MS)
        laps.SITES.setdefault(site, laps.Site(*site)).add(lap)

    def report(self):
        time = steps.time_report()
        self.step = time["steps"][0]
        shares = self.step["shares"].items()
        self.shares = {name: round(seconds * 1e3, 6) for name, seconds in shares if seconds > 1e-9}
        return {"ops_total": 0, "ops_offloaded": 0, "engine_runs": 0, "programs": [], "time": time}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(ledger, "native", script := Script())
    monkeypatch.setattr(ledger, "unrecorded_by", lambda: None, raising=False)
    monkeypatch.setattr(laps, "SITES", {})
    monkeypatch.setattr(laps, "whole_run", laps.WholeRun())
    return script


def test_time_that_nothing_measured_is_not_given_to_python(script):
    script.lap(100, {ENGINE: 50, fallback("erfinv"): 10}, python=15)
    script.report()
    assert script.shares == {"engine": 50, "paddle": 10, "python": 15, "waiting": 25}


def test_warming_up_and_a_rare_pause_are_left_out_and_said(script):
    script.lap(80, {fallback("matmul"): 80})
    script.lap(920, {COMPILING: 900, ENGINE: 20})
    for number in range(12):
        script.lap(500 if number == 7 else 20, {ENGINE: 20})
    text = summary(script.report())
    assert script.shares == {"engine": 20}
    assert "a step takes 20.0 ms (the mean of 11 of 15 steps)" in text
    assert "1.00 s in 2 warm-up steps" in text and "500 ms in 1 unusual" in text


def test_a_pause_does_not_make_a_read_within_the_step_pass_for_the_step(script):
    for number in range(12):
        for site in (("read", "train.py:7"), ("optimizer", "train.py:9")):
            script.lap(took := 500 if number == 7 else 20, {ENGINE: took}, site=site)
    assert [step["kind"] for step in script.report()["time"]["steps"]] == ["optimizer"]


def test_a_script_that_keeps_compiling_has_that_in_its_step(script):
    for _ in range(20):
        script.lap(100, {COMPILING: 80, ENGINE: 20})
    text = summary(script.report())
    assert script.shares == {"engine": 20, "compiling": 80}
    assert "Compiling takes longest" in text and "train.py:9" in text


def test_a_loader_that_stalls_now_and_then_counts(script):
    for number in range(20):
        stall = 200 if number == 10 else 0
        script.lap(10 + stall, {ENGINE: 10, Label(Share.DATA, "", "", "", ""): stall})
    script.report()
    assert script.shares == {"engine": 10, "data": 10}


def test_a_long_run_is_judged_by_its_latest_steps(script):
    for number in range(300):
        script.lap(took := 10 if number < 200 else 20, {ENGINE: took})
    script.report()
    assert (script.shares, script.step["measured"]) == ({"engine": 20}, laps.LATEST_LAPS)


def test_other_threads_are_not_counted_twice(script):
    wait, chunk = fallback("interpreter", reason=""), ENGINE._replace(op="chunk")
    script.lap(50, {wait: 40}, python=10, others={fallback("erfinv"): 60, ENGINE: 20, chunk: 7})
    script.report()
    assert script.shares == {"paddle": 30, "engine": 10, "python": 10}
    assert script.step["background_seconds"] == pytest.approx(0.007)


def test_an_op_is_one_cost_with_its_gradient_and_the_flush_that_it_forces(script):
    flush = Label(Share.ENGINE, "flush", "", "erfinv runs in Paddle", "model.py:1")
    calls = {fallback("erfinv"): 3, fallback("erfinv", "model.py:2"): 4}
    script.lap(20, calls | {fallback("erfinv_grad", "train.py:8"): 9, flush: 1})
    script.report()
    assert script.step["costs"] == [
        {
            "kind": "fallback",
            "reason": NO_TRANSLATOR,
            "ops": ["erfinv_grad", "erfinv"],
            "sources": ["model.py:2", "model.py:1"],
            "count": 3,
            "seconds": pytest.approx(0.017),
        }
    ]


def test_slow_code_between_calls_is_pointed_out(script):
    for _ in range(4):
        script.lap(5, {ENGINE: 5}, between=50, site=("Predictor.run", "serve.py:3"))
    assert "More time passes between the calls" in summary(script.report())


def test_any_run_fits_one_screen_with_the_costliest_first(script):
    markup = "<b>路径\n\x1b[2J" * 30
    spans = {fallback(f"op{n}", f"/{markup}.py:{n}", f"{markup}{n}"): n for n in range(1, 41)}
    spans |= {COMPILING._replace(reason=f"{markup}{n}"): 1 for n in range(3)}
    for model in range(5):
        for _ in range(8):
            script.lap(900, spans, site=("Predictor.run", f"/{markup}.py:1", f"{markup}{model}"))
    report = script.report()
    report["programs"] = [ProgramEntry("Predictor").as_dict()] * 50
    lines = summary(report).splitlines()
    assert len(lines) <= LINES == 30 and max(map(cell_len, lines)) <= COLUMNS
    assert all(line.isprintable() for line in lines)
    assert "op40" in lines[lines.index("What costs most in a call:") + 1]
    assert any(line.endswith("more in FLAGS_bridge_report=run.html") for line in lines)
    assert "<b>" not in page.render(report)


@pytest.mark.parametrize(
    ("kind", "reason", "hint"),
    [
        ("fallback", "too little work between fallbacks", "Remove the fallbacks"),
        ("fallback", "its translator failed: KeyError()", "FLAGS_bridge_strict"),
        ("fallback", "the engine or its device failed while running its trace", "nvidia-smi"),
        ("fallback", "a reason that is yet to be written", "docs/ops.md"),
        ("recompilation", "a program is new", "input_spec"),
    ],
)
def test_advice_fits_the_reason(kind, reason, hint):
    assert hint in advice.for_cost({"kind": kind, "reason": reason, "ops": []})


def test_another_thread_may_end_a_step_while_the_report_is_made(script, monkeypatch):
    def accounts():
        script.lap(10, {ENGINE: 10})
        return Script.accounts(script)

    script.lap(10, {ENGINE: 10})
    monkeypatch.setattr(script, "accounts", accounts)
    script.report()
    assert (script.shares, script.step["measured"]) == ({"engine": 10}, 1)


def test_the_whole_run_neither_grows_nor_doubles_with_each_report(script, monkeypatch):
    packed = laps._HEAD.pack(5, 2) + laps.CHANGE.pack(0, False, 1, 3)
    monkeypatch.setattr(script, "LapTimer", lambda: SimpleNamespace(lap=lambda: packed))
    run = laps.WholeRun()
    (other := threading.Thread(target=lambda: [run.so_far(), run.so_far()])).start()
    other.join()
    sums = [run.so_far().early[0] for _ in range(100)]
    assert sums[-1] == laps.Lap(500, 200, laps.CHANGE.pack(0, False, 100, 300))


def test_many_reads_before_training_do_not_hide_its_steps(script):
    for number in range(laps.MAX_SITES):
        script.lap(1, {fallback("uniform"): 1}, site=("read", f"prepare.py:{number}"))
    script.users_line = lambda: "train.py:9"
    for _ in range(5):
        laps.end_step("read")
        laps.end_step("optimizer")
    assert [site.count for site in laps.SITES.values() if site.kind == "optimizer"] == [4]


def test_calls_that_are_declined_for_any_size_share_an_account(monkeypatch):
    labels = set()
    monkeypatch.setattr(ledger, "span", lambda *label: contextlib.nullcontext(labels.add(label)))
    for size in range(3):
        with deferring_to_paddle(f"got float32[{size}]", strict=False):
            pass
    assert [reason for *_, reason in labels] == ["the call was declined: got float32[N]"]


def test_work_in_short_lived_threads_is_pointed_out(script):
    laps.whole_run._sum = laps.Lap(100 * MS, 0, b"")
    assert "The thread mostly waits" in summary(script.report())
    script.totals[ENGINE] = 30, 90 * MS
    assert "Other threads do the work" in summary(script.report())


@pytest.mark.parametrize(
    ("op", "hint"), [("uniform", "a seed"), ("arange_tensor", "range once"), ("lgamma", "ops.md")]
)
def test_only_an_op_that_others_can_replace_is_to_be_rewritten(op, hint):
    cost = {"kind": "fallback", "reason": "there is no translator for it", "ops": [op]}
    assert hint in advice.for_cost(cost)
