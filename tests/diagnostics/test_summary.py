"""The summary of real runs: which step it finds at each entry point, and what it blames."""

import inspect
import itertools
import json
import threading
import time

import numpy as np
import paddle
import pytest
from paddle.pir_utils import OldIrGuard

import paddle_bridge
from paddle_bridge.diagnostics import ledger, page
from paddle_bridge.diagnostics.entries import PROGRAMS
from paddle_bridge.diagnostics.summary import LINES, summary
from paddle_bridge.frontend.eager import host
from support import serving
from support.dygraph import mlp, tensor
from support.programs import Program, bridged

STEPS = 12


@pytest.fixture(autouse=True)
def only_dygraphs_entry(empty_report):
    """Puts back that entry, which a process makes once, and which has the reasons for declining."""
    kept = [host._callbacks._entry] if "_entry" in vars(host._callbacks) else []
    PROGRAMS.extend(kept)
    yield
    del PROGRAMS[: len(kept)]


def line_of(function, text):
    """Returns `file:line` for the line of a function that has this text."""
    lines, first = inspect.getsourcelines(function)
    return next(f"{__file__}:{n}" for n, line in enumerate(lines, first) if text in line)


def reported(step, count=STEPS, **options):
    """Repeats a step, and returns the report and its chief kind of step."""
    with bridged(strict=False, report=True, **options):
        for _ in range(count):
            step()
        report = json.loads(json.dumps(paddle_bridge.report()))
    assert len(summary(report).splitlines()) <= LINES and page.render(report)
    return report, report["time"]["steps"][0]


def cost_of(step, op):
    [cost] = (cost for cost in step["costs"] if op in cost["ops"])
    return cost


def trainer(forward, parameters):
    optimizer, x = paddle.optimizer.SGD(1e-3, parameters), tensor(128, 256)

    def step():
        forward(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def with_tanh(first, second):
    def forward(x):
        hidden = first(x)
        hidden = paddle.tanh(hidden)
        return second(hidden)

    return forward


def two_layers():
    layers = paddle.nn.Linear(256, 256), paddle.nn.Linear(256, 256)
    return with_tanh(*layers), [p for layer in layers for p in layer.parameters()]


def assert_blames_tanh(report, step, source):
    cost = cost_of(step, "tanh")
    assert (cost["kind"], cost["reason"]) == ("fallback", "denied by FLAGS_bridge_deny")
    assert cost["sources"] == [source] and cost["seconds"] > 0
    assert min(step["shares"]["engine"], step["shares"]["paddle"]) > 0
    assert not step["shares"]["compiling"] and report["time"]["shares"]["compiling"] > 0
    assert step["count"] == STEPS


def test_a_dygraph_step_ends_at_the_optimizer():
    report, step = reported(trainer(*two_layers()), deny="tanh")
    assert (step["kind"], step["source"]) == ("optimizer", line_of(trainer, "optimizer.step"))
    assert_blames_tanh(report, step, line_of(with_tanh, "paddle.tanh"))
    text = summary(report)
    assert text.startswith("Paddle Bridge: a step takes ")
    assert "hidden = paddle.tanh(hidden)" in text and "Take it out of FLAGS_bridge_deny" in text


def test_to_static_has_its_fallbacks_timed():
    forward, parameters = two_layers()
    static = paddle.jit.to_static(forward, full_graph=True)
    report, step = reported(trainer(static, parameters), deny="tanh")
    assert step["kind"] == "optimizer"
    assert_blames_tanh(report, step, line_of(with_tanh, "paddle.tanh"))


def test_a_to_static_call_is_a_step_where_nothing_is_trained_or_read():
    static, x = paddle.jit.to_static(mlp(), full_graph=True), tensor(128, 256)
    _, step = reported(lambda: static(x))
    assert (step["kind"], step["count"], step["paddle_ops"]) == ("to_static", STEPS, [])
    assert step["shares"]["engine"] > 0


def test_an_executors_call_is_a_step():
    feed = {"x": np.ones((128, 256), "float32")}
    session = Program(lambda x: two_layers()[0](x), feed).start()
    report, step = reported(session.run, deny="tanh")
    assert step["kind"] == "Executor.run"
    assert_blames_tanh(report, step, line_of(with_tanh, "paddle.tanh"))


def test_an_old_op_is_matched_with_its_fallback():
    with OldIrGuard():
        feed = {"x": np.ones((128, 256), "float32")}
        session = Program(lambda x: paddle.static.nn.fc(x, 256), feed).start()
        _, step = reported(session.run, deny="add")
    assert cost_of(step, "add")["reason"] == "denied by FLAGS_bridge_deny"


def test_control_flow_is_blamed_and_startup_programs_are_no_steps():
    def build(x):
        hidden = mlp()(x)
        return paddle.static.nn.cond(hidden.mean() > 0, lambda: hidden * 2, lambda: hidden - 1)

    program = Program(build, {"x": np.ones((128, 256), "float32")})
    session = program.start()
    report, step = reported(lambda: (program.start(), session.run()), count=4)
    assert report["time"]["steps"] == [step] and step["shares"]["engine"] > 0
    assert "control flow" in cost_of(step, "if")["reason"]


def test_an_old_model_that_is_handed_back_has_its_ops_timed(tmp_path):
    config = serving.configured(*serving.ocr_model("cls"), onednn=False)
    config.collect_shape_range_info(str(tmp_path / "shapes.txt"))  # which only Paddle can do
    with paddle_bridge.enable(report=True):
        serving.run(paddle.inference.create_predictor(config), serving.normal(1, 3, 48, 192))
        [step] = paddle_bridge.report()["time"]["steps"]
    assert "depthwise_conv2d" in {op["op"] for op in step["paddle_ops"] if op["seconds"]}


def predictor_step(folder, configure=lambda config: None):
    net = paddle.nn.Sequential(paddle.nn.Linear(256, 256), paddle.nn.Tanh(), mlp()[0])
    config = serving.configured(*serving.save(net, folder, [128, 256]), onednn=False)
    configure(config)
    with paddle_bridge.enable(deny="tanh"):
        predictor = paddle.inference.create_predictor(config).clone()
    return lambda: serving.run(predictor, serving.normal(128, 256))


def test_a_predictors_call_is_a_step(tmp_path):
    _, step = reported(predictor_step(tmp_path))
    assert (step["kind"], step["model"]) == ("Predictor.run", str(tmp_path / "inference.json"))
    assert cost_of(step, "tanh")["reason"] == "denied by FLAGS_bridge_deny"
    assert cost_of(step, "tanh")["sources"] == [step["source"]], "a saved op has no line"
    assert step["shares"]["engine"] > 0 and step["between_seconds"] > 0


def test_a_model_that_is_handed_back_is_one_cost(tmp_path):
    run = predictor_step(tmp_path, lambda config: config.enable_save_optim_model(True))
    with paddle_bridge.enable(report=True):
        for _ in range(3):
            run()
        report = paddle_bridge.report()
    [step] = report["time"]["steps"]
    [cost] = step["costs"]
    assert "handed back" in cost["reason"] and "tanh" in cost["ops"]
    assert step["shares"]["engine"] == 0 < step["shares"]["paddle"]
    assert "Take that out of the config" in summary(report)


def test_a_read_within_a_step_is_a_flush_with_its_line():
    model = mlp()

    def forward(x):
        hidden = model[0](x)
        assert float(hidden.sum()) < 1e9
        return model[2](hidden)

    report, _ = reported(trainer(forward, model.parameters()))
    [step] = (step for step in report["time"]["steps"] if step["kind"] == "optimizer")
    [flush] = (cost for cost in step["costs"] if cost["kind"] == "flush")
    assert (flush["count"], flush["sources"]) == (1, [line_of(forward, "float(")])
    assert "float(hidden.sum())" in summary(report)


def test_the_line_is_not_that_of_paddlenlps_wrapper():
    wrapper = compile("lambda x: x.numpy()", "/lib/paddlenlp/utils/paddle_patch.py", "eval")
    model, x, read = mlp(), tensor(128, 256), eval(wrapper)

    def infer():
        read(model(x))

    assert reported(infer)[1]["source"] == line_of(infer, "read(")


def test_a_new_size_is_a_recompilation_with_its_line():
    model, sizes = mlp(), itertools.chain([128] * 5, itertools.count(129))

    def infer():
        with paddle.no_grad():
            model(tensor(next(sizes), 256)).numpy()

    report, step = reported(infer, count=16)
    assert (step["kind"], step["source"]) == ("read", line_of(infer, "numpy"))
    [cost] = (c for c in report["time"]["recompilations"] if "varies in" in c["reason"])
    assert cost["sources"] == [step["source"]]
    assert "compiled: 1 x a size or a number varies" in summary(report)


def test_sleeping_is_not_taken_for_python_and_loading_is_apart():
    loader = paddle.io.DataLoader(paddle.io.TensorDataset([tensor(STEPS, 4)]))
    train, batches = trainer(*two_layers()), iter(loader)
    _, step = reported(lambda: (next(batches), train(), time.sleep(0.03)))
    assert step["shares"]["waiting"] > 0.02 and step["shares"]["data"] > 0


def test_calls_on_any_thread_count(tmp_path):
    run = predictor_step(tmp_path)

    def in_a_thread():
        (thread := threading.Thread(target=run)).start()
        thread.join()

    _, step = reported(in_a_thread)
    assert (step["kind"], step["count"]) == ("Predictor.run", STEPS) and step["shares"]["engine"]


def test_the_report_changes_nothing_that_is_compiled():
    def counts(report):
        host._settings_ids.clear()
        model, x = mlp(), tensor(128, 256)
        with bridged(report=report) as activity, paddle.no_grad():
            for _ in range(6):
                model(x).numpy()
        return activity.eager_ops, activity.counted("flushes", "cause")

    assert counts(True) == counts(False)


def test_nothing_is_charged_while_no_report_is_asked_for():
    reported(step := trainer(*two_layers()), count=4)
    before = ledger.totals()
    with bridged():
        for _ in range(4):
            step()
    assert ledger.totals() == before


def test_a_run_in_which_nothing_repeats_is_shown_whole():
    with paddle_bridge.enable(report=True):
        mlp()(tensor(128, 256)).numpy()
        report = paddle_bridge.report()
    [step] = report["time"]["steps"]
    assert step["kind"] == "run" and step["shares"]["paddle"] > 0
    assert "no step repeats" in summary(report)
