"""Prepares DistilBERT with LoRA, and labelled texts, for python_model: `export_distilbert.py CSV FOLDER`."""

import argparse
import csv
import random
from pathlib import Path
from typing import Any

import lockstep_export
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", type=Path, help="CSV in UTF-8, with the columns text and label")
parser.add_argument("folder", type=Path)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

with arguments.texts.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
if len(rows) < 4 or not all(row.get("text") and row.get("label") and None not in row for row in rows):
    parser.error(
        f"{arguments.texts} needs the header text,label and 4 or more rows of both; quote texts with commas"
    )
random.Random(0).shuffle(rows)
classes = sorted({row["label"].strip() for row in rows})
if len(classes) < 2:
    parser.error(f"{arguments.texts} has only the label {classes[0]}; give 2 or more")
texts, labels = [row["text"] for row in rows], [classes.index(row["label"].strip()) for row in rows]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
dropout = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), arguments.dropout)
base = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(classes), **dropout)
lora = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"], lora_dropout=arguments.dropout)
model = get_peft_model(base, lora).to(arguments.device)


def loss(model: torch.nn.Module, **batch: torch.Tensor) -> tuple[torch.Tensor, int, dict[str, torch.Tensor]]:
    output = model(**batch)
    accuracy = (output.logits.argmax(-1) == batch["labels"]).float().mean()
    return output.loss, len(batch["labels"]), {"accuracy": accuracy}


def predict(model: torch.nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
    return model(input_ids=input_ids, attention_mask=attention_mask)


options = {"truncation": True, "return_token_type_ids": False}
example = tokenizer(texts[:2], padding=True, return_tensors="pt", **options)
example["labels"] = torch.tensor(labels[:2])
lockstep_export.export(model, loss, example, arguments.folder / "model.pt2", predict=predict)

held_out = max(len(rows) // 10, 2)
for name, part in (("data", slice(held_out, None)), ("validation", slice(held_out))):
    lockstep_export.save_rows(
        {**tokenizer(texts[part], **options), "labels": labels[part]},
        arguments.folder / f"{name}.safetensors",
        padding={"input_ids": tokenizer.pad_token_id},
    )
# With this beside the trained weights, PEFT takes the folder.
model.save_pretrained(arguments.folder / "adapter")
print("the classes, by number:", *classes)
