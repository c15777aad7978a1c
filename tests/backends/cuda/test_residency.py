"""Tensors stay on the GPU, and the host still sees their current values."""

import contextlib
import gc

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.pir_utils import OldIrGuard

import paddle_bridge
from paddle_bridge import flags
from paddle_bridge.backends.cuda.backend import GpuBackend
from paddle_bridge.flags import Settings
from support import dygraph, models, serving
from support.graphs import assert_close
from support.programs import Program, bridged

ROWS, WIDTH, CLASSES, WARM = 8, 32, 10, 6
BATCH = ROWS * WIDTH * 4 + ROWS * 8  # bytes, like the next two
WEIGHT, LOSS = WIDTH * WIDTH * 4, 4
MEMORY_ERROR = 2  # CUDA's code


def layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES))


class Trainer:
    def __init__(self, static=False):
        self.model, self.losses = layers(), []
        self.call = paddle.jit.to_static(self.model, full_graph=True) if static else self.model
        self.optimizer = paddle.optimizer.Adam(0.01, parameters=self.model.parameters())
        self.weight = self.model[0].weight

    def step(self, count=1, bad_label=False):
        for _ in range(count):
            feed = models.batch(ROWS, WIDTH, seed=len(self.losses))
            feed["y"][3] += 100 * bad_label
            x, y = map(paddle.to_tensor, feed.values())
            with dygraph.ignoring_costs():
                labels = y.abs()  # which is pending, so only the GPU can check it
            loss = nn.functional.cross_entropy(self.call(x), labels)
            loss.backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.losses.append(loss)  # which gives each a new address
            float(loss)
        return self

    def state(self):
        return [*self.losses, *self.model.parameters(), *self.optimizer.state_dict().values()]


@pytest.fixture
def traffic(gpu):
    """Gives a function that calls another, and returns the bytes up, those down and the replays."""
    device = GpuBackend(Settings(), 1).device

    def counts():
        return np.array([gpu.bytes_uploaded, gpu.counter("bytes_downloaded"), device.replays])

    def measure(work):
        before = counts()
        work()
        return tuple(counts() - before)

    return measure


def same_as_paddle(scenario, **options):
    """Calls `scenario(is_on)` both ways."""
    is_on = iter((False, True))
    return dygraph.assert_same_as_paddle(lambda: scenario(next(is_on)), device="gpu", **options)


def test_a_warm_step_copies_its_batch_and_its_loss(traffic):
    def scenario(is_on):
        trainer = Trainer().step(WARM)
        for _ in range(3):
            assert traffic(trainer.step) == (BATCH, LOSS, 1) or not is_on
        if is_on:  # a read leaves the GPU's copy current, and a write does not
            assert [traffic(trainer.weight.numpy)[1] for _ in range(2)] == [WEIGHT, 0]
            trainer.weight.set_value(trainer.weight.numpy())
            assert traffic(trainer.step) == (BATCH + WEIGHT, LOSS, 1)
        else:
            trainer.step()
        return trainer.state()

    same_as_paddle(scenario)


def test_the_host_sees_and_changes_current_values(gpu, tmp_path):
    def saved(trainer):
        state = [trainer.model.state_dict(), trainer.optimizer.state_dict()]
        paddle.save(state, str(tmp_path / "state"))
        return [list(each.values()) for each in paddle.load(str(tmp_path / "state"))]

    def shared(trainer, share):
        view = share(trainer.weight)
        trainer.step()
        seen = view.copy()
        if view.flags.writeable:
            view *= 0.5
        trainer.step()
        return seen, view.copy()

    def switched_off(trainer):
        settings = flags.current()
        paddle_bridge.disable()
        trainer.step()
        flags.use(settings)

    def in_place(trainer):
        with paddle.no_grad():
            trainer.weight[2, :3] = 1.0
            trainer.weight.uniform_(-0.2, 0.2, seed=1)[1].scale_(2.0)

    events = [
        saved,
        lambda t: t.weight.set_value(np.full((WIDTH, WIDTH), 0.01, "float32")),
        in_place,
        lambda t: paddle.linalg.svdvals(t.weight.detach()).numpy(),  # which has no translator
        lambda t: shared(t, lambda x: np.asarray(x.get_tensor())),
        lambda t: shared(t, lambda x: np.from_dlpack(x.detach())),
        switched_off,
    ]

    def scenario(_):
        trainer = Trainer().step(WARM)
        return [event(trainer.step(2)) for event in events], trainer.step(2).state()

    assert same_as_paddle(scenario, strict=False).engine_runs >= 2 * len(events)


def test_a_bad_label_updates_nothing_and_loses_nothing(gpu):
    def scenario(_):
        trainer = Trainer().step(WARM)
        with pytest.raises(IndexError, match="label value"):
            trainer.step(bad_label=True)
        trainer.optimizer.clear_grad()
        return trainer.step(2).state()

    same_as_paddle(scenario)


def test_the_least_recently_used_tensors_make_room(gpu, traffic):
    def scenario(is_on):
        trainers = old, recent, third = [Trainer().step(WARM) for _ in range(3)]
        with gpu.setting("capacity", 0):
            new = Trainer().step(3)  # Paddle takes over, after every tensor has left the GPU
        for trainer in [old, recent] * 2:
            trainer.step()
        with gpu.setting("capacity", gpu.counter("bytes_allocated") + 2 * WEIGHT):
            up, down, _ = traffic(third.step)
            assert min(up, down) > WEIGHT or not is_on
            fetched = [traffic(each.weight.numpy)[1] for each in (old, recent)]
            assert fetched == [0, WEIGHT * is_on]
            for trainer in trainers * 2:
                trainer.step()
        return [trainer.state() for trainer in (*trainers, new)]

    gc.collect()
    reasons = set(dygraph.refusals(same_as_paddle(scenario)).values())
    assert "the engine lacks the memory for its trace" in reasons


@contextlib.contextmanager
def failing_last_launch(gpu, error):
    """Gives a trainer whose next step fails. Its steps are launched one by one."""
    with gpu.setting("capture_fails", True):
        trainer = Trainer().step(WARM + 2)
    with gpu.setting("failing_launch", 1000):
        trainer.step()
        launches = 1000 - gpu.counter("failing_launch")
    with gpu.setting("failing_launch", launches), gpu.setting("launch_error", error):
        yield trainer


def test_a_launch_that_lacks_memory_is_repeated(gpu):
    def scenario(_):
        with failing_last_launch(gpu, MEMORY_ERROR) as trainer:
            trainer.step()
            assert gpu.counter("failing_launch") == 0
        return trainer.step().state()

    same_as_paddle(scenario)


def test_updates_that_a_fault_has_cut_short_are_not_made_again(gpu):
    with (
        bridged(device="gpu"),
        failing_last_launch(gpu, 1) as trainer,
        pytest.raises(RuntimeError, match="Only some of the step's updates"),
    ):
        trainer.step()


def test_a_fault_before_the_updates_is_named_and_paddle_runs_the_step(gpu, capfd):
    def scenario(_):
        with failing_last_launch(gpu, 1) as trainer, gpu.setting("failing_launch", 1):
            trainer.step()
        return trainer.step().state()

    reasons = set(dygraph.refusals(same_as_paddle(scenario)).values())
    assert "the engine or its device failed while running its trace" in reasons
    assert "an index or a value is out of range" not in reasons
    assert "CUDA failed while launching a generated kernel" in capfd.readouterr().err


def test_a_forked_loader_reads_current_values(gpu):
    class Rows(paddle.io.Dataset):
        def __init__(self, table):
            self.table = table

        def __len__(self):
            return 2

        def __getitem__(self, i):
            return self.table.numpy()[i]

    def scenario(_):
        trainer = Trainer().step(WARM)
        loader = paddle.io.DataLoader(Rows(trainer.weight), num_workers=1, use_shared_memory=False)
        return list(loader), trainer.step().state()

    same_as_paddle(scenario)


@pytest.fixture(params=["PIR", "old IR"])
def either_ir(request):
    with OldIrGuard() if request.param == "old IR" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("eager", [True, False])
def test_the_executor_keeps_its_state_on_the_gpu(traffic, either_ir, eager):
    def build(x, y):
        loss = nn.functional.cross_entropy(layers()(x), y.unsqueeze(1))
        paddle.optimizer.Adam().minimize(loss)
        return loss

    program = Program(build, models.batch(ROWS, WIDTH))

    def train(session, is_on):
        losses = [session.run() for _ in range(WARM)]
        assert traffic(session.run) == (BATCH, LOSS, 1) or not is_on
        if is_on:  # Paddle's own run would leave the state in no defined condition
            with pytest.raises(ValueError, match="but got 77"):
                session.run(y=np.full(ROWS, 77))
        weight = session.scope.find_var(program.main.global_block().all_parameters()[0].name)
        weight = weight.get_tensor()
        weight.set(np.array(weight) * 0.5, paddle.CPUPlace())
        return [*np.ravel(losses), *session.run(), np.array(weight)]

    expected = train(program.start(), False)
    with bridged(device="gpu", eager=eager):
        actual = train(program.start(), True)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("eager", [True, False])
def test_to_static_keeps_its_saved_activations_on_the_gpu(traffic, eager):
    def scenario(is_on):
        trainer = Trainer(static=True).step(WARM + 2)
        up, down, replays = traffic(trainer.step)
        # Without the recorder, Paddle computes the loss and the updates on the host.
        logits, weights = ROWS * CLASSES * 4, (WIDTH + 1) * (WIDTH + CLASSES) * 4
        split = 8  # the number of the backward graph
        if is_on and eager:
            assert (up, down, replays) == (BATCH, LOSS + split, 4)
        elif is_on:
            assert (up, down) == (ROWS * WIDTH * 4 + logits + weights, logits + weights + split)
        return trainer.state()

    same_as_paddle(scenario, eager=eager)


@pytest.mark.parametrize("grows", [True, False], ids=["concat", "slice assignment"])
def test_a_decoding_step_copies_a_token_and_its_logits(traffic, grows):
    def scenario(is_on):
        table, head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        cache, scores = dygraph.tensor(1, 40 if grows else 64, WIDTH), [np.ones((1, 1, 1))]

        def step():
            nonlocal cache
            row, length = table(paddle.to_tensor(scores[-1].argmax(-1))), 40 + len(scores)
            if grows:
                cache = paddle.concat([cache, row], 1)
            else:
                cache[:, length - 1 : length] = row
            seen = cache[:, :length]
            weights = nn.functional.softmax(paddle.matmul(row, seen, transpose_y=True))
            scores.append(head((weights @ seen + row).tanh() * 2 + 1).exp().log1p().numpy())

        with paddle.no_grad():
            counts = [traffic(step) for _ in range(WARM + 3)]
        for up, down, _ in counts[WARM:] * is_on:  # a token that repeats is there already
            assert up in (0, 8) and down == CLASSES * 4
        return scores, cache

    same_as_paddle(scenario)


def test_positions_are_made_on_the_gpu(traffic):
    def scenario(is_on):
        rows, sums = dygraph.tensor(4096, 1), []

        def step():
            n = 20 + len(sums)
            positions = paddle.arange(n) + paddle.arange(n - 3, 2 * n - 3, dtype="int32").astype(
                "int64"
            )
            sums.append((rows * positions.astype("float32")).sum(0).numpy())

        uploads = [traffic(step)[0] for _ in range(WARM + 2)]
        assert uploads[WARM:] == [0, 0]
        others = (5, 5, 1), (9, 0, 1), (-20, 0, 1), (0, 40, 3), (0.5, 20.5, 1), (3, 40, 1)
        return sums, [paddle.arange(*bounds, dtype="int32") for bounds in others * 3]

    assert "arange" in same_as_paddle(scenario).ran


def test_a_tensor_that_is_only_used_through_views_is_uploaded_once(traffic):
    def scenario(is_on):
        table, sums = dygraph.tensor(WIDTH * WIDTH), []

        def step():
            sums.append(table.reshape([WIDTH, WIDTH]).sum(0).numpy())

        with dygraph.ignoring_costs():
            assert sum(traffic(step)[0] for _ in range(WARM)) == WEIGHT * is_on
        return sums

    same_as_paddle(scenario)


def test_a_predictors_output_can_be_fed_back(traffic, tmp_path):
    layer, x = nn.Linear(WIDTH, WIDTH), dygraph.tensor(ROWS, WIDTH)
    files, expected = serving.save(layer, tmp_path, [ROWS, WIDTH]), layer(layer(layer(x))).numpy()
    with bridged(device="gpu"):
        predictor = serving.create(files)
        state = predictor.run([x])
        for _ in range(2):
            assert traffic(lambda: state.extend(predictor.run([state.pop()])))[:2] == (0, 0)
        assert_close(state[0].numpy(), expected)
