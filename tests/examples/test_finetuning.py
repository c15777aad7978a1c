"""The fine-tuning examples give stock Paddle's losses, with the libraries' own Trainers."""

import json
import re

import numpy as np

from support.examples import ROOT, needs, run_bridged, run_example

pytestmark = needs("paddle")


def losses(run):
    """Returns all the losses that a Trainer has logged, with their terms and the evaluation's."""
    logged = re.findall(r" (?:eval_)?loss(?:_cls|_iou|_dfl)?: ([^\s,]+)", run.stdout + run.stderr)
    return list(map(float, logged))


def assert_engine_trained(report, ops, steps):
    """Asserts that the engine ran each op in so many steps. The first few precede compiling."""
    [recording] = report["programs"]
    for op in ops:
        runs = sum(trace["runs"] for trace in recording["segments"] if op in trace["ops"])
        assert runs >= steps, op
    assert recording["ops_offloaded"] > 0.5 * recording["ops_total"]


def test_paddlenlp_fine_tunes_a_saved_model(tmp_path):
    stock, ours, pretrained = tmp_path / "stock", tmp_path / "ours", tmp_path / "pretrained"
    script = ["finetune_classifier.py", "--logging_steps", 1, "--per_device_train_batch_size", 4]
    pretraining = ["--max_steps", 1, "--evaluation_strategy", "no", "--output_dir", pretrained]
    run_example(*script, *pretraining, folder=tmp_path)

    command = [*script, "--max_steps", 16, "--model", pretrained, "--data", pretrained / "reviews"]
    expected = run_example(*command, folder=stock)
    actual, report = run_bridged(*command, folder=ours)

    assert len(losses(expected)) == 16 + 1
    np.testing.assert_allclose(losses(actual), losses(expected), rtol=1e-4)
    assert_engine_trained(report, ["layer_norm_grad", "dropout_grad", "adamw"], steps=10)
    config = json.loads((ours / "output" / "classifier" / "config.json").read_text())
    assert config["id2label"] == {"0": "negative", "1": "positive"}


def test_data_in_another_encoding_is_named(tmp_path):
    (data := tmp_path / "我的 数据").mkdir()
    (data / "train.tsv").write_text("好\t很好\n\n", encoding="utf-8-sig", newline="\r\n")
    (data / "test.tsv").write_text("差\t很差\n", encoding="gbk")
    done = run_example("finetune_classifier.py", "--data", data, folder=tmp_path, status=2)
    assert f"{data}/test.tsv is not UTF-8" in done.stderr


# One size of image needs one compilation. The rate is low because this model amplifies
# rounding: at the example's own, stock Paddle's losses move by 15% after a change in its 7th digit.
SHORT_RUN = f"""
_BASE_: [{json.dumps(str(ROOT / "examples" / "detector.yml"))}]
epoch: 1
log_iter: 1
LearningRate: {{base_lr: 0.0001}}
TrainReader:
  batch_size: 12
  batch_transforms:
    - BatchRandomResize: {{target_size: [96], keep_ratio: false}}
    - NormalizeImage: {{mean: [0, 0, 0], std: [1, 1, 1]}}
    - Permute: {{}}
    - PadGT: {{}}
EvalReader: {{batch_size: 24}}
PPYOLOEHead: {{nms: {{score_threshold: 0.001}}}}
"""


def test_paddledetection_trains_and_evaluates(tmp_path):
    stock, ours, config = tmp_path / "stock", tmp_path / "ours", tmp_path / "short.yml"
    config.write_text(SHORT_RUN)
    command = ["finetune_detector.py", "--config", config]
    expected = run_example(*command, folder=stock)
    actual, report = run_bridged(*command, folder=ours)

    def best_scores(folder):
        boxes = json.loads((folder / "output" / "bbox.json").read_text())
        return sorted(box["score"] for box in boxes)[-20:]

    assert len(losses(expected)) == 8 * 4
    np.testing.assert_allclose(losses(actual), losses(expected), rtol=2e-4)
    assert len(best_scores(stock)) == 20
    np.testing.assert_allclose(best_scores(ours), best_scores(stock), rtol=2e-4)
    assert_engine_trained(report, ["conv2d_grad", "batch_norm_grad", "adamw"], steps=5)
