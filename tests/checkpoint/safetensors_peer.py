"""Checks the files that weights_test.cpp wrote in a directory, and writes others for it to check."""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def exchange_tensors(directory: Path) -> None:
    grid = torch.arange(6.0).view(2, 3).t().contiguous()
    expected = {name: grid.to(dtype, copy=True) for name, dtype in DTYPES.items()}
    expected |= {"scalar": torch.tensor(2.5), "empty/é": torch.empty(0, 3)}
    ours = load_file(directory / "ours.safetensors")
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert ours[name].tolist() == tensor.tolist(), name
    with safe_open(directory / "ours.safetensors", "pt") as file:
        assert file.metadata() == {"from": "c++"}
    save_file(expected, directory / "theirs.safetensors", {"from": "python"})


def exchange_model(directory: Path) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    model.load_state_dict(load_file(directory / "model.safetensors"))

    checkpoint = directory / "run/step-0000000001"
    tensors = load_file(checkpoint / "tensors.safetensors")
    weights = json.loads((checkpoint / "manifest.json").read_text())["objects"]["model"]["weights"]
    state = {name: tensors[entry["tensor"]] for name, entry in weights.items()}
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)

    save_file(state | {"0.weight": state["0.weight"] * 2}, directory / "doubled.safetensors")


if __name__ == "__main__":
    exchange_tensors(Path(sys.argv[1]))
    exchange_model(Path(sys.argv[1]))
