"""Writes samples whose lengths may differ, as lockstep::PaddedRows reads them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .errors import ExportError

# What Transformers pads these with, whatever the tokenizer.
USUAL_PADDING = {"attention_mask": 0, "token_type_ids": 0, "labels": -100}


def save_rows(
    columns: Mapping[str, Sequence[Any]],
    path: str | os.PathLike[str],
    *,
    padding: Mapping[str, float] | None = None,
) -> None:
    """Writes a safetensors file for python_model.

    Args:
        columns: For each input of the loss, its rows: a tensor, or a list of numbers, lists or tensors.
        padding: What C++ fills each input with whose rows differ in length.
    """
    if unknown := sorted((padding or {}).keys() - columns.keys()):
        raise ExportError(f"padding names {unknown[0]}, which is no column; choose from {list(columns)}")
    counts = {name: len(rows) for name, rows in columns.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise ExportError(f"the columns have {counts} rows; give all the same number, 1 or more")
    fills = {**USUAL_PADDING, **(padding or {})}
    tensors = {}
    for name, given in columns.items():
        if isinstance(given, torch.Tensor):
            tensors[name] = given.detach().cpu().clone(memory_format=torch.contiguous_format)
            continue
        rows = [torch.as_tensor(row, device="cpu") for row in given]
        if len({row.shape for row in rows}) == 1:
            tensors[name] = torch.stack(rows)
            continue
        # An empty list has no type or further axes of its own.
        filled = [row for row in rows if row.numel()]
        if len({row.shape[1:] for row in filled}) != 1 or any(row.dim() == 0 for row in rows):
            raise ExportError(
                f"the rows of {name} differ in more than their first size; pad or crop the others"
            )
        if fills.get(name) is None:
            raise ExportError(
                f"the rows of {name} differ in length; give a value in padding={{{name!r}: ...}}"
            )
        tensors[name] = torch.cat(filled)
        tensors[f"{name}.lengths"] = torch.tensor([len(row) for row in rows])
        tensors[f"{name}.padding"] = torch.tensor(fills[name]).to(tensors[name].dtype)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
