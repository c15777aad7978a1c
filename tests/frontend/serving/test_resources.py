"""Memory, threads and processes."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from paddle import nn

from paddle_bridge import native
from support.memory import resident_mb
from support.programs import bridged
from support.serving import create, in_new_process, normal, run, save


@pytest.fixture(scope="module")
def onednn_files(tmp_path_factory):
    """Grouped convolutions run in oneDNN, which generates code for each size."""
    net = nn.Sequential(nn.Conv2D(8, 32, 3, padding=1, groups=2), nn.Conv2D(32, 8, 1, groups=2))
    return save(net, tmp_path_factory.mktemp("grouped"), [-1, 8, -1, -1])


def test_memory_levels_off_over_many_sizes(onednn_files):
    with bridged(cache_mb=8, threads=1) as activity:
        predictor = create(onednn_files)
        for width in range(700, 8, -1):
            run(predictor, np.ones((1, 8, 2, width), "float32"))
            if width == 650:
                early = resident_mb()
    assert resident_mb() - early < 16
    assert "onednn.conv" in activity.kernels and activity.segments[0]["variants"] == 1


def test_memory_goes_with_the_predictor(tmp_path):
    files = save(nn.Linear(1024, 2048), tmp_path, [-1, 1024])  # 8 MB of weights
    with bridged():
        for count in range(30):
            run(create(files), normal(4, 1024))
            if count == 4:
                early, cached = resident_mb(), native.load_executor().cached_bytes()
    assert resident_mb() - early < 24
    assert native.load_executor().cached_bytes() == cached


def test_weights_do_not_wait_for_the_garbage_collector(tmp_path, request):
    files = save(nn.Linear(2048, 4096), tmp_path, [-1, 2048])  # 32 MB of weights
    with bridged() as activity:
        run(create(files), normal(4, 2048))
        before = resident_mb()
        request.addfinalizer(gc.enable)
        gc.disable()
        for _ in range(4):
            run(create(files), normal(4, 2048))
        assert resident_mb(collect=False) - before < 24
    assert activity.engine_runs == 5


@pytest.mark.parametrize("asked", [False, True])
def test_a_large_pages_working_memory_is_given_up(files, asked):
    with bridged(cache_mb=8) as activity:
        predictor = create(files)
        predictor.get_input_handle("x0").copy_from_cpu(np.ones((1, 3, 700, 700), "float32"))
        predictor.run()
        peak, arena = resident_mb(), activity.segments[0]["arena_bytes"] >> 20
        if asked:
            predictor.try_shrink_memory()
        for _ in range(0 if asked else 10):
            run(predictor, normal(1, 3, 4, 4))
    assert arena > 30 and peak - resident_mb() > arena * 0.8


def test_clones_share_their_weights(tmp_path):
    files = save(nn.Linear(2048, 2048), tmp_path, [-1, 2048])  # 16 MB of weights
    with bridged():
        predictor = create(files)
        run(predictor, normal(2, 2048))
        before = resident_mb()
        clones = [predictor.clone() for _ in range(6)]
        for rows, clone in enumerate(clones, 3):
            run(clone, normal(rows, 2048))
    assert resident_mb() - before < 16


def test_eight_clones_with_a_tiny_cache(onednn_files):
    inputs = [normal(1, 8, 6, width) for width in range(10, 40)]
    stock = create(onednn_files, onednn=False)
    expected = [run(stock, x)[0] for x in inputs]

    def serve(clone, seed):
        for i in np.random.default_rng(seed).permutation(len(inputs)):
            np.testing.assert_allclose(run(clone, inputs[i])[0], expected[i], atol=1e-5)

    with bridged(cache_mb=1) as activity, ThreadPoolExecutor(8) as pool:
        predictor = create(onednn_files)
        list(pool.map(lambda seed: serve(predictor.clone(), seed), range(8)))
    assert activity.engine_runs == 8 * len(inputs)


def test_a_run_releases_the_gil(files):
    go, progress = threading.Event(), []
    other = threading.Thread(target=lambda: (go.wait(), progress.append(True)))
    interval = sys.getswitchinterval()
    with bridged():
        predictor = create(files)
        run(predictor, normal(1, 3, 200, 200))
        sys.setswitchinterval(1000)  # from now on, a thread keeps the GIL until it lets go
        try:
            other.start()
            go.set()
            assert any(predictor.run() or progress for _ in range(500))
        finally:
            sys.setswitchinterval(interval)
    other.join()


def test_threads_that_exit(onednn_files):
    def on_a_new_thread(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    x = normal(1, 8, 40, 40)
    with bridged():
        predictor = on_a_new_thread(lambda: create(onednn_files))
        results = [on_a_new_thread(lambda: run(predictor, x)) for _ in range(20)]
        np.testing.assert_array_equal(results, [run(predictor, x)] * 20)


def test_fork_and_exit_while_another_thread_serves(files):
    script = """
        import threading

        predictor, x = create(sys.argv[1:]), normal(2, 3, 64, 64)
        [expected] = run(predictor, x)

        def serve(clone):
            while True:
                run(clone, x)

        threading.Thread(target=serve, args=[predictor.clone()], daemon=True).start()
        for _ in range(3):
            if os.fork() == 0:
                same = all((run(p, x)[0] == expected).all() for p in (predictor, predictor.clone()))
                os._exit(not same or run(predictor, x[:1])[0].shape[0] != 1)
            assert os.wait()[1] == 0
        print(paddle_bridge.report()["engine_runs"])
    """
    assert int(in_new_process(script, *files).split()[-1]) > 0
