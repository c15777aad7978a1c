"""Fine-tunes a model such as ERNIE or BERT to classify texts, with PaddleNLP's Trainer.

Other options go to the Trainer, such as --learning_rate 3e-5 or --num_train_epochs 5.
"""

import argparse
from pathlib import Path

import toy_data
from paddlenlp import transformers
from paddlenlp.data import DataCollatorWithPadding
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed

DEFAULTS = """--output_dir output/classifier --device cpu --num_train_epochs 3 --learning_rate 3e-4
    --warmup_ratio 0.1 --weight_decay 0.01 --per_device_train_batch_size 16 --logging_steps 10
    --evaluation_strategy epoch --save_strategy epoch --save_total_limit 1
    --disable_tqdm true --report_to none"""

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--model", help="a pretrained model's name or folder (default: a new one)")
parser.add_argument("--data", type=Path, help="has train.tsv and test.tsv: label, tab, text")
args, others = parser.parse_known_args()
[training] = PdArgumentParser(TrainingArguments).parse_args_into_dataclasses(
    DEFAULTS.split() + others
)
set_seed(training.seed)
output = Path(training.output_dir)
output.mkdir(parents=True, exist_ok=True)


def read(file: Path) -> list[list[str]]:
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        parser.error(f"{file} is not UTF-8. Convert it, as with iconv -f gbk -t utf-8")
    rows = [line.split("\t", 1) for line in lines if line.strip()]
    if not rows or any(len(row) != 2 for row in rows):
        parser.error(f"{file} must have a label, a tab and a text on each line")
    return rows


data = args.data or toy_data.write_reviews(output / "reviews")
train, test = read(data / "train.tsv"), read(data / "test.tsv")
labels = sorted({label for label, _ in train + test})
classes = {"num_labels": len(labels), "id2label": dict(enumerate(labels))}

if args.model:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, **classes)
else:  # A small ERNIE with random weights, whose vocabulary is the words of the data.
    split = transformers.BasicTokenizer().tokenize
    words = sorted({word for _, text in train for word in split(text)})
    vocabulary = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *words]
    (output / "vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
    tokenizer = transformers.ErnieTokenizer(str(output / "vocab.txt"))
    sizes = {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 768}
    config = transformers.ErnieConfig(vocab_size=len(vocabulary), **classes, **sizes)
    model = transformers.ErnieForSequenceClassification(config)


def encode(rows: list[list[str]]) -> list[dict]:
    return [
        {**tokenizer(text, max_length=128, truncation=True), "labels": labels.index(label)}
        for label, text in rows
    ]


trainer = Trainer(
    model,
    args=training,
    tokenizer=tokenizer,
    data_collator=DataCollatorWithPadding(tokenizer),
    train_dataset=encode(train),
    eval_dataset=encode(test),
    compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(-1) == p.label_ids).mean()},
)
trainer.train(training.resume_from_checkpoint)
trainer.save_model()
