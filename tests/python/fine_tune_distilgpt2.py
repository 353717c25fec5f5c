"""Fine-tunes the real distilgpt2 as the guide does, and compares with Transformers' Trainer.

Takes the path of python_model. Dropout is off, and each step takes all the rows, so that neither masks nor
the order of samples differ between the two sides.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

TOP = Path(__file__).parents[2]
STEPS, RATE = 6, 5e-5


def train_with_lockstep(program, folder, rows):
    flags = {"model": folder / "model.pt2", "data": folder / "data.safetensors", "log": folder / "log.jsonl"}
    flags |= {"batch": len(rows), "micro-batch": 2, "steps": STEPS, "lr": RATE, "device": "cpu"}
    flags |= {"checkpoint-dir": folder / "run", "export": folder / "tuned/model.safetensors"}
    command = [
        program,
        "--full-determinism",
        "--tied-once",
        *(f"--{name}={each}" for name, each in flags.items()),
    ]
    subprocess.run([*command, "--nproc=2", "--stop-after=3"], check=True, timeout=600)
    subprocess.run([*command, "--nproc=1"], check=True, timeout=600)
    return [json.loads(line)["loss"] for line in flags["log"].read_text().splitlines()]


def train_with_transformers(folder, rows):
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout)
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=len(rows),
        max_steps=STEPS,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    losses = []

    def loss_of(outputs, labels, num_items_in_batch):
        losses.append(
            torch.nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        )
        return losses[-1]

    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), compute_loss_func=loss_of
    ).train()
    return model.eval(), [each.item() for each in losses]


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    exporter = TOP / "examples/python_model/export_distilgpt2.py"
    subprocess.run(
        [sys.executable, exporter, TOP / "LICENSE", folder, "--dropout=0"], check=True, timeout=900
    )
    rows = load_file(folder / "data.safetensors")["tokens"]
    ours = train_with_lockstep(sys.argv[1], folder, rows)
    reference, theirs = train_with_transformers(folder, rows)
    tuned, problems = AutoModelForCausalLM.from_pretrained(folder / "tuned", output_loading_info=True)
    assert not any(problems.values()), problems
    with torch.no_grad():
        ours.append(tuned(rows, labels=rows).loss.item())
        theirs.append(reference(rows, labels=rows).loss.item())
    difference = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    megabytes = (folder / "tuned/model.safetensors").stat().st_size / 1e6
    print(
        f"loss {ours[0]:.4f} to {ours[-1]:.4f}, within {difference:.1e} of Transformers; {megabytes:.0f} MB"
    )
    assert difference < 1e-4 and ours[-1] < ours[0] and megabytes < 330
