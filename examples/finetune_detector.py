"""Trains and evaluates a PP-YOLOE+ detector, with PaddleDetection's Trainer.

-o overrides the config, as in -o epoch=20 pretrain_weights=model.pdparams.
"""

from pathlib import Path

import paddle
import toy_data
from ppdet.core.workspace import load_config, merge_config
from ppdet.engine import Trainer, set_random_seed
from ppdet.utils.cli import ArgsParser


def widen_labels(model: paddle.nn.Layer, inputs: tuple[dict]) -> None:
    """PaddleDetection 2.6 adds its int32 labels to int64 indices, which Paddle 3 refuses."""
    if model.training:
        inputs[0]["gt_class"] = inputs[0]["gt_class"].astype("int64")


parser = ArgsParser()
parser.description = __doc__
parser.add_argument("--data", type=Path, help="has images/, and COCO's train.json and val.json")
parser.set_defaults(config=str(Path(__file__).with_name("detector.yml")))
args = parser.parse_args()

config = load_config(args.config)
merge_config(args.opt)
data = args.data or toy_data.write_shapes(Path(config.save_dir, "shapes"))
merge_config({name: {"dataset_dir": str(data)} for name in ["TrainDataset", "EvalDataset"]})

paddle.set_device("cpu")
set_random_seed(0)
trainer = Trainer(config, mode="train")
trainer.model.register_forward_pre_hook(widen_labels)
if config.pretrain_weights:
    trainer.load_weights(config.pretrain_weights)
trainer.train(validate=True)
