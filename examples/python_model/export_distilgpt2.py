"""Prepares distilgpt2 and a text for python_model: `export_distilgpt2.py TEXT FOLDER`."""

import argparse
from pathlib import Path

import lockstep_export
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
LENGTH = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="A file in UTF-8")
parser.add_argument("folder", type=Path)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = torch.tensor(tokenizer(arguments.text.read_text("utf-8-sig"), verbose=False)["input_ids"])
if len(tokens) < LENGTH:
    parser.error(f"{arguments.text} has {len(tokens)} tokens; give {LENGTH} or more")
rows = tokens.unfold(0, LENGTH, LENGTH).contiguous()

dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), arguments.dropout)
model = AutoModelForCausalLM.from_pretrained(NAME, **dropout).to(arguments.device)


def loss(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[torch.Tensor, int]:
    return model(tokens, labels=tokens).loss, tokens[:, 1:].numel()


lockstep_export.export(model, loss, (rows[:2],), arguments.folder / "model.pt2", fixed=[1])
save_file({"tokens": rows}, arguments.folder / "data.safetensors")
# With these beside the trained weights, from_pretrained takes the folder.
model.config.save_pretrained(arguments.folder / "tuned")
tokenizer.save_pretrained(arguments.folder / "tuned")
