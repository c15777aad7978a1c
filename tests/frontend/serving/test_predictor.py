"""The Predictor's interface, as clients use it."""

import ctypes
import gc
import shutil

import numpy as np
import paddle
import pytest
from paddle import inference, nn

import paddle_bridge
from paddle_bridge.runtime.limits import allowed_cores
from support.programs import Activity, bridged, static_mode
from support.serving import (
    Net,
    assert_matches,
    configured,
    create,
    in_new_process,
    normal,
    ocr_model,
    residual_net,
    run,
    save,
)

X = normal(2, 3, 9, 11)


def test_names_handles_and_shapes_are_paddles(net, files):
    stock = create(files)
    with bridged() as activity:
        predictor = create(files)
        source = predictor.get_input_handle("x0")
        result = predictor.get_output_handle(predictor.get_output_names()[0])
        for x in (X, normal(1, 3, 4, 5)):  # the handles are fetched only once
            source.reshape(x.shape)
            source.copy_from_cpu(x)
            predictor.run()
            np.testing.assert_allclose(result.copy_to_cpu(), run(stock, x)[0], atol=1e-5)
            assert result.shape() == [len(x), 16, *x.shape[2:]]
            predictor.try_shrink_memory()
            predictor.clear_intermediate_tensor()
    assert isinstance(predictor, inference.Predictor)
    assert result.type() == inference.DataType.FLOAT32
    assert predictor.get_input_names() == stock.get_input_names()
    assert predictor.get_output_names() == stock.get_output_names()
    assert [p["entry_point"] for p in activity.programs] == ["Predictor"]
    assert activity.engine_runs == 2


def test_list_style_run_and_shared_input(files):
    [expected] = run(create(files), X)
    with bridged():
        predictor = create(files)
        [first] = predictor.run([paddle.to_tensor(X)])
        predictor.run([paddle.to_tensor(-X)])
        predictor.get_input_handle("x0").share_external_data(shared := paddle.to_tensor(X))
        predictor.run()
    result = predictor.get_output_handle(predictor.get_output_names()[0])
    np.testing.assert_allclose(first.numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(result.copy_to_cpu(), expected, atol=1e-5)
    np.testing.assert_array_equal(shared.numpy(), X)


def test_several_inputs_and_outputs_keep_their_order(tmp_path):
    linear = nn.Linear(4, 4)
    net = Net(lambda a, b: (linear(a) - b, b.transpose([1, 0]), linear(a)), linear)
    files = save(net, tmp_path, [-1, 4], [-1, 4])
    with bridged():
        assert_matches(net, create(files), normal(3, 4), -normal(3, 4))


def test_settings_that_clients_make(net, files):
    config = configured(*files)
    config.disable_gpu()
    config.enable_mkldnn()
    config.set_mkldnn_cache_capacity(10)
    config.enable_memory_optim()
    config.enable_new_ir(True)
    config.enable_new_executor()
    config.set_optimization_level(3)
    config.delete_pass("matmul_transpose_reshape_fuse_pass")
    config.switch_use_feed_fetch_ops(False)
    config.switch_ir_optim(True)
    with bridged():
        assert_matches(net, inference.create_predictor(config), X)
    assert config.mkldnn_enabled() and config.prog_file() == str(files[0])


@pytest.mark.parametrize(
    ("setting", "flag", "expected"),
    [(None, None, 1000), (1, None, 1), (1000, None, 1000), (2, 1, 1)],
)
def test_threads_are_honoured_up_to_the_allowed_cores(
    net, files, setting, flag, expected, monkeypatch
):
    monkeypatch.setattr("paddle_bridge.runtime.threads._users_count", None)
    config = configured(*files)
    if setting:
        config.set_cpu_math_library_num_threads(setting)
    with bridged(threads=flag) as activity:
        assert_matches(net, inference.create_predictor(config), X)
    assert activity.programs[0]["threads"] == min(expected, allowed_cores())


def test_paddles_own_kernels_get_no_threads_that_nobody_asked_for(net, files):
    """With more than one, its `index_put` would race on repeated indices, in dygraph too."""
    with bridged():
        predictor = inference.create_predictor(configured(*files))
        assert ctypes.CDLL("libiomp5.so").omp_get_max_threads() == 1
        assert_matches(net, predictor, X)


def test_a_read_only_folder_with_an_unusual_name(net, files, tmp_path):
    folder = shutil.copytree(files[0].parent, tmp_path / "my 模型 é")
    folder.chmod(0o555)
    before = folder.stat().st_mtime_ns, sorted(folder.iterdir())
    with bridged():
        assert_matches(net, create([folder, "inference"]), X)
    assert (folder.stat().st_mtime_ns, sorted(folder.iterdir())) == before


def test_the_files_may_go_once_the_model_is_loaded(net, files, tmp_path):
    folder = shutil.copytree(files[0].parent, tmp_path / "copy")
    with bridged():
        predictor = create([folder, "inference"])
        shutil.rmtree(folder)
        clone = predictor.clone()
        del predictor
        gc.collect()
        assert_matches(net, clone, X)


def from_memory(files):
    program, parameters = (file.read_bytes() for file in files)
    config = configured()
    config.set_model_buffer(program, len(program), parameters, len(parameters))
    return inference.create_predictor(config)


def test_json_from_memory(net, files):
    with bridged():
        assert_matches(net, from_memory(files), X)
    with paddle_bridge.enable(deny=["conv2d"]):  # handed back
        assert_matches(net, from_memory(files), X)


def test_pdmodel_from_memory():
    files, x = ocr_model("cls"), normal(2, 3, 48, 192)
    [expected] = run(create(files), x)
    with bridged():
        np.testing.assert_allclose(run(from_memory(files), x)[0], expected, atol=1e-5)


def test_a_folder_with_a_file_for_each_parameter(tmp_path):
    script = """
        paddle.enable_static()
        a, b = (paddle.static.data(name, [-1, 4]) for name in ("zeta", "alpha"))
        y = paddle.static.nn.fc(a, 4) - b
        executor = paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        paddle.static.save_inference_model(sys.argv[1] + "/m", [a, b], [y], executor)
        paddle.static.io.save_vars(executor, sys.argv[1], predicate=paddle.static.io.is_persistable)
    """
    in_new_process(script, tmp_path, FLAGS_enable_pir_api="0", FLAGS_use_bridge="0")
    (tmp_path / "m.pdmodel").rename(tmp_path / "__model__")
    stock, inputs = create([tmp_path]), (normal(3, 4), normal(1, 4))
    with bridged():
        predictor = create([tmp_path])
        np.testing.assert_allclose(run(predictor, *inputs), run(stock, *inputs), atol=1e-5)
    assert predictor.get_input_names() == stock.get_input_names() == ["zeta", "alpha"]


def test_a_pool_compiles_once(net, files):
    with bridged() as activity:
        pool = inference.PredictorPool(configured(*files), 3)
        for index in range(3):
            assert_matches(net, pool.retrieve(index), X)
        with pytest.raises(ValueError, match="3 predictors"):
            pool.retrieve(3)
    assert (len(activity.programs), activity.engine_runs) == (1, 3)


def test_nothing_changes_while_the_bridge_is_off(net, files):
    activity = Activity()
    pool = inference.PredictorPool(configured(*files), 2)
    assert isinstance(pool, inference.PredictorPool)
    assert_matches(net, pool.retrieve(1), X)
    assert_matches(net, create(files).clone(), X)
    assert (activity.programs, activity.engine_runs) == ([], 0)


def test_other_sizes_than_it_was_saved_with(net, tmp_path):
    files = save(residual_net(), tmp_path, [1, 3, 8, 8])
    with bridged():
        predictor = create(files)
        for shape in [(1, 3, 8, 8), (4, 3, 8, 8), (2, 3, 5, 12)]:
            assert_matches(net, predictor, normal(*shape))


def test_models_with_the_same_names_are_independent(tmp_path):
    nets, files = [], []
    for seed in (1, 2):
        with paddle.utils.unique_name.guard():
            nets.append(residual_net(seed))
            files.append(save(nets[-1], tmp_path / str(seed), [-1, 3, -1, -1]))
    with bridged():
        predictors = list(map(create, files))
        for net, predictor in 2 * list(zip(nets, predictors, strict=True)):
            assert_matches(net, predictor, X)


def test_results_depend_on_no_history(files):
    shapes = [(1, 3, 1, 23), (1, 3, 12, 3), (2, 3, 9, 11)]
    with bridged():
        fresh = [run(create(files), normal(*shape))[0] for shape in shapes]
        predictor = create(files)
        results = [run(predictor, normal(*shape))[0] for shape in shapes * 4]
    for result, expected in zip(results, fresh * 4, strict=True):
        np.testing.assert_array_equal(result, expected)


def test_jit_load(net, files):
    [expected] = run(create(files), X)
    with bridged():
        loaded = paddle.jit.load(str(files[0].with_suffix("")))
        np.testing.assert_allclose(loaded(paddle.to_tensor(X)).numpy(), expected, atol=1e-5)


def test_load_inference_model(files):
    [expected] = run(create(files), X)
    with bridged(), static_mode(), paddle.static.scope_guard(paddle.static.Scope()):
        executor, prefix = paddle.static.Executor(), str(files[0].with_suffix(""))
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            program, [name], fetches = paddle.static.load_inference_model(prefix, executor)
        [result] = executor.run(program, {name: X}, fetches)
    np.testing.assert_allclose(result, expected, atol=1e-5)
