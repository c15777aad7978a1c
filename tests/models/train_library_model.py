"""Trains one of the libraries' models without and with the bridge, and prints what happened."""

import json
import sys
import tempfile

import numpy as np
import paddle
from libraries.training import WORKLOADS

import paddle_bridge

STEPS = 6


def with_trainer():
    """PaddleNLP's own loop, with dynamic padding, accumulation, clipping and a schedule."""
    from paddlenlp import trainer, transformers

    paddle.seed(0)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
    }
    model = transformers.ErnieForSequenceClassification(
        transformers.ErnieConfig(vocab_size=99, **sizes)
    )
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 99, rng.integers(9, 30)) for _ in range(120)]

    logged = []

    class Logger(trainer.TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.extend([logs["loss"]] if "loss" in logs else [])

    def collate(batch):
        longest = max(map(len, batch))
        ids = np.array([np.pad(row, (0, longest - len(row))) for row in batch])
        return {"input_ids": paddle.to_tensor(ids), "labels": paddle.to_tensor(ids[:, 0] % 2)}

    with tempfile.TemporaryDirectory() as folder:
        arguments = trainer.TrainingArguments(
            folder, device="cpu", per_device_train_batch_size=5, gradient_accumulation_steps=2,
            num_train_epochs=1, learning_rate=1e-3, warmup_steps=4, logging_steps=1,
            save_strategy="no", report_to="none", disable_tqdm=True, remove_unused_columns=False,
        )  # fmt: skip
        loop = trainer.Trainer(model, args=arguments, train_dataset=rows, data_collator=collate)
        loop.add_callback(Logger())
        loop.train()
    return logged


def losses(name):
    if name == "trainer":
        return with_trainer()
    step = WORKLOADS[name]()
    return [step() for _ in range(STEPS)]


expected = losses(sys.argv[1])
paddle_bridge.enable()
actual = losses(sys.argv[1])
print("\n" + json.dumps({"expected": expected, "actual": actual, "report": paddle_bridge.report()}))
