"""Compiles a PyTorch model, its loss and its gradients into a file that lockstep::CompiledModel trains."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import nn

from .compiling import compile_graph, convolutions_of_any_batch
from .errors import ExportError
from .function import Loss, ModelFunction
from .package import require_writable, write_package

__all__ = ["ExportError", "export"]


def export(
    model: nn.Module,
    loss: Loss,
    example: Sequence[torch.Tensor],
    path: str | os.PathLike[str],
    *,
    fixed: bool | Collection[int] = False,
    autocast: torch.dtype | None = None,
    threads: int = 1,
) -> None:
    """Writes the training graph, the evaluation graph and the weights, for the device that the model is on.

    Both graphs are checked against eager PyTorch first. The model and the random generators stay as they are.

    Args:
        loss: `loss(model, *batch)` returns the mean loss, the number of samples or tokens that it covers, and
            any further tensors that C++ should see.
        example: One micro-batch. Its dtypes and numbers of dimensions are binding.
        fixed: The axes that always have the example's size, in every input; or True for all. Other sizes
            may vary as far as the model allows, but for a size of 1 after the first axis.
        autocast: `torch.bfloat16` for mixed precision.
        threads: How many the fused CPU kernels use. Matrix products use those of the C++ program.
    """
    path = Path(path)
    require_writable(path)
    if autocast not in (None, torch.bfloat16):
        raise ExportError(
            f"autocast is {autocast}; give torch.bfloat16, which needs no loss scaling, or None"
        )
    if threads < 1:
        raise ExportError(f"threads is {threads}; give 1 or more")
    functions = [ModelFunction(model, loss, example, autocast, training) for training in (True, False)]
    device = functions[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), convolutions_of_any_batch():
        training, evaluation = (compile_graph(function, fixed, threads) for function in functions)
    write_package(path, functions[0], {"training": training, "evaluation": evaluation})
