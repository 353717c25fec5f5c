"""The Python side of the tests of CompiledModel and ScriptModel.

`models.py export NAME FOLDER` writes NAME's model, data and reference results into FOLDER.
`models.py evaluate NAME WEIGHTS` loads exported weights strictly, and prints their loss.
"""

import json
import os
import sys
import warnings
import zipfile
import zlib
from pathlib import Path

import lockstep_export
import torch
from plain_step import step_loss
from safetensors.torch import load_file, save_file
from torch import nn
from torch.jit._script import script  # PyTorch 2.16 has no public name for these two.
from torch.jit._trace import trace
from torch.nn import functional

DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE", "cpu")
SAMPLES, BATCH, MICRO_BATCH, STEPS, RATE = 23, 10, 2, 6, 0.05


def transformer():
    """Has tied weights, dropout, padding and ignored labels."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    tokens = torch.randint(50, (SAMPLES, 12))
    mask = (torch.arange(12) < torch.randint(5, 13, (SAMPLES, 1))).long()

    def loss(model, mask, tokens):
        assert (mask <= 1).all()
        labels = tokens.masked_fill(mask == 0, -100)
        output = model(input_ids=tokens, attention_mask=mask, labels=labels)
        weight = mask[:, 1:].sum()
        accuracy = (output.logits[:, :-1].argmax(-1) == labels[:, 1:]).sum() / weight
        return output.loss, weight, {"logits": output.logits, "accuracy": accuracy}

    options = {"predict": lambda model, tokens: model(tokens)}
    return GPT2LMHeadModel(config), loss, {"mask": mask, "tokens": tokens}, options


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 3, 3).requires_grad_(False)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(4, 3)
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, images):
        return self.head(self.body(self.stem(images * self.scale)).mean((2, 3)))


def convnet():
    def loss(model, images, labels):
        logits = model(images)
        return functional.cross_entropy(logits, labels), len(labels), logits

    data = {"images": torch.randn(SAMPLES, 1, 8, 8), "labels": torch.randint(3, (SAMPLES,))}
    return ConvNet(), loss, data, {"fixed": (1, 2, 3)}


def regression(model, x, y):
    return functional.mse_loss(model(x).float(), y), len(x)


def points():
    return {"x": torch.randn(SAMPLES, 4), "y": torch.randn(SAMPLES, 4)}


def mixed():
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
    return model, regression, points(), {"autocast": torch.bfloat16, "threads": 2}


class Line(nn.Module):
    """The model of the random programs in tests/run."""

    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(0.5))
        self.bias = nn.Parameter(torch.tensor(-0.25))
        for name in ("seen", "first", "by_hand"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, inputs):
        gain = 1 if self.training else 0.5
        error = self.slope * inputs * gain + self.bias + 0.01 * self.first - (1 - inputs)
        self.seen.add_(inputs.sum())
        self.first.div_(2).add_(inputs[0])
        return error.square().mean()


def line():
    def loss(model, inputs):
        return model(inputs), len(inputs)

    return Line().double(), loss, {"inputs": torch.rand(SAMPLES).double()}, {}


class Gated(nn.Module):
    """Has chains of pointwise operators, which the graph executor fuses, and assigns to a buffer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 32)
        self.norm = nn.LayerNorm(32)
        self.dropout = nn.Dropout(0.2)
        self.last = nn.Linear(32, 4)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        x = self.norm(self.first(x))
        x = 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x * x * x))) * torch.sigmoid(x) + x / 3
        if self.training:
            self.level = 0.9 * self.level + 0.1 * x.detach().mean()
        return self.last(self.dropout(x - self.level))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def scripted():
    return Gated(), regression, points(), {}


def mean_loss(model, loss, batch, autocast, step=0):
    sizes = [len(each) for each in batch[0].split(MICRO_BATCH)]
    if step and sizes[-1] == 1 and any(name.endswith("running_mean") for name, _ in model.named_buffers()):
        sizes[-2:] = [MICRO_BATCH + 1]  # BatchNorm gets no single sample.
    with torch.autocast(DEVICE, autocast, bool(autocast)):
        total = step_loss(model, loss, zip(*(each.split(sizes) for each in batch), strict=True), step)
    if step:
        total.backward()
    return total.item()


def save_uneven(rows, path):
    columns = {"tokens": rows, "mask": [[1] * len(row) for row in rows]}
    lockstep_export.save_rows(columns, path, padding={"tokens": 0, "mask": 0})


def describe_as_released(source, target):
    """Compiled code runs only where it was made, so the release's description gets this machine's code."""
    released = json.loads((Path(__file__).parents[1] / "release/0.2.0/package/lockstep.json").read_text())
    with zipfile.ZipFile(source) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    own = json.loads(files["model/extra/lockstep.json"])
    released |= {key: own[key] for key in ("torch", "machine", "instructions", "device", "capability")}
    files["model/extra/lockstep.json"] = json.dumps(released).encode()
    checksums = {name.removeprefix("model/"): zlib.crc32(each) for name, each in files.items()}
    files["model/extra/checksums.json"] = json.dumps(checksums).encode()
    with zipfile.ZipFile(target, "w") as archive:
        for name, each in files.items():
            archive.writestr(name, each)


def export(name, folder):
    model, loss, data, options = make(name)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(data, folder / "data.safetensors")
    inputs = [each.to(DEVICE) for each in data.values()]
    if name == "scripted":
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        script(model).save(folder / "model.pt")
        script(Counting()).save(folder / "counting.pt")
        trace(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval(), data["x"]).save(folder / "traced.pt")
    else:
        lockstep_export.export(model, loss, [each[:3] for each in inputs], folder / "model.pt2", **options)
    if name == "transformer":
        model.save_pretrained(folder / "hub", max_shard_size="8KB")
        rows = [(row[mask == 1] % 10).tolist() for mask, row in zip(*data.values(), strict=True)]
        save_uneven([[49] * 3, [49] * 5], folder / "unlike.safetensors")
        save_uneven(rows, folder / "uneven.safetensors")
        save_uneven([*rows, [1] * 17], folder / "too_long.safetensors")
    if name == "convnet":
        describe_as_released(folder / "model.pt2", folder / "model-0.2.pt2")

    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    starts = list(range(0, SAMPLES, BATCH))
    losses = []
    for step in range(1, STEPS + 1):
        batch = [each[starts[(step - 1) % len(starts)] :][:BATCH] for each in inputs]
        losses.append(mean_loss(model, loss, batch, options.get("autocast"), step))
        optimizer.step()
        optimizer.zero_grad()
    losses.append(mean_loss(model.eval(), loss, inputs, options.get("autocast")))
    (folder / "losses.json").write_text(json.dumps(losses))


def evaluate(name, weights):
    model, loss, data, options = make(name)
    model.load_state_dict(load_file(weights))
    inputs = [each.to(DEVICE) for each in data.values()]
    print("loss", mean_loss(model.eval(), loss, inputs, options.get("autocast")))


def make(name):
    torch.manual_seed(0)
    model, *rest = {each.__name__: each for each in (transformer, convnet, mixed, line, scripted)}[name]()
    return model.to(DEVICE), *rest


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    command, name, path = sys.argv[1:]
    {"export": export, "evaluate": evaluate}[command](name, Path(path))
