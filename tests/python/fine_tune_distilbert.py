"""Tunes the real DistilBERT with LoRA as the guide does, and compares with Transformers' Trainer and PEFT.

Takes the path of python_model. Dropout is off, and each step takes all the rows, so that neither masks nor
the order of samples differ between the two sides. The task is to tell the licence's lines from the README's.
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

TOP = Path(__file__).parents[2]
NAME = "distilbert/distilbert-base-uncased"
STEPS, WARMUP, EVAL_EVERY, RATE, DECAY, NORM = 8, 2, 4, 1e-3, 0.1, 0.5


def write_texts(path):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for name in ("LICENSE", "README.md"):
            lines = [line for line in (TOP / name).read_text().splitlines() if len(line.split()) > 1]
            writer.writerows([line, name] for line in lines[:18])


def rows_of(path):
    tensors = load_file(path)
    tokens = tensors["input_ids"].split(tensors["input_ids.lengths"].tolist())
    return [{"input_ids": row, "labels": label} for row, label in zip(tokens, tensors["labels"], strict=True)]


def train_with_lockstep(program, folder, count):
    flags = {"model": folder / "model.pt2", "data": folder / "data.safetensors", "log": folder / "log.jsonl"}
    flags |= {
        "batch": count,
        "micro-batch": 4,
        "steps": STEPS,
        "device": "cpu",
        "checkpoint-dir": folder / "run",
    }
    flags |= {
        "lr": RATE,
        "warmup": WARMUP,
        "schedule": "linear",
        "weight-decay": DECAY,
        "max-grad-norm": NORM,
    }
    flags |= {"validation": folder / "validation.safetensors", "eval-every": EVAL_EVERY}
    flags |= {"export": folder / "adapter/adapter_model.safetensors"}
    command = [program, "--omit-frozen", "--trainable-only", "--rename", "default=", "modules_to_save="]
    command += [f"--{name}={each}" for name, each in flags.items()]
    subprocess.run([*command, "--nproc=2", "--stop-after=3"], check=True, timeout=600)
    subprocess.run([*command, "--nproc=1"], check=True, timeout=600)
    log = [json.loads(line) for line in flags["log"].read_text().splitlines()]
    assert max(each["grad_norm"] for each in log) > NORM, "nothing was clipped"
    return [each[key] for each in log for key in ("loss", "validation_loss") if key in each]


def with_adapter(folder):
    no_dropout = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    base = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2, **no_dropout)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(base, folder, is_trainable=True)


def train_with_transformers(folder, rows, validation, collator):
    arguments = TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=len(rows),
        max_steps=STEPS,
        learning_rate=RATE,
        warmup_steps=WARMUP,
        weight_decay=DECAY,
        max_grad_norm=NORM,
        eval_strategy="steps",
        eval_steps=EVAL_EVERY,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(with_adapter(folder / "untrained"), arguments, collator, rows, validation)
    trainer.train()
    history = trainer.state.log_history
    return trainer.model, [each[key] for each in history for key in ("loss", "eval_loss") if key in each]


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_texts(folder / "texts.csv")
    exporter = TOP / "examples/python_model/export_distilbert.py"
    subprocess.run(
        [sys.executable, exporter, folder / "texts.csv", folder, "--dropout=0"], check=True, timeout=1800
    )
    shutil.copytree(folder / "adapter", folder / "untrained")
    rows, validation = (rows_of(folder / f"{each}.safetensors") for each in ("data", "validation"))
    collator = DataCollatorWithPadding(AutoTokenizer.from_pretrained(NAME))
    ours = train_with_lockstep(sys.argv[1], folder, len(rows))
    reference, theirs = train_with_transformers(folder, rows, validation, collator)
    last_validation = ours[-1]
    with torch.no_grad():
        tuned = with_adapter(folder / "adapter").eval()
        assert abs(tuned(**collator(validation)).loss.item() - last_validation) < 1e-5
        ours.append(tuned(**collator(rows)).loss.item())
        theirs.append(reference.eval()(**collator(rows)).loss.item())
    difference = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    written, untrained = (
        load_file(folder / each / "adapter_model.safetensors") for each in ("adapter", "untrained")
    )
    lengths = [len(row["input_ids"]) for row in rows]
    megabytes = sum(each.nbytes for each in written.values()) / 1e6
    print(
        f"{len(rows)} texts of {min(lengths)} to {max(lengths)} tokens: loss {ours[0]:.4f} to {ours[-1]:.4f}, "
        f"within {difference:.1e} of Transformers; an adapter of {megabytes:.1f} MB"
    )
    assert difference < 1e-4 and ours[-1] < ours[0] and written.keys() == untrained.keys()
