"""Compiles a PyTorch model, its loss and its gradients into a file that lockstep::CompiledModel trains."""

import hashlib
import os
import warnings
from collections.abc import Callable, Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import patches
from .checking import Checker
from .compiling import compile_trace
from .determinism import choices_of_the_trace
from .errors import ExportError
from .function import ModelFunction, Role, device_of
from .inputs import Call, Example, Fixed, loss_call, prediction_call
from .package import Graph, require_writable, write_package
from .probing import choose_modes, probe
from .rewrites import no_attention_shortcuts
from .rows import save_rows
from .sizes import Sizes
from .state import Snapshot
from .tracing import Trace, trace

__all__ = ["ExportError", "export", "save_rows"]


def export(
    model: nn.Module,
    loss: Callable[..., Any],
    example: Example,
    path: str | os.PathLike[str],
    *,
    predict: Callable[..., Any] | None = None,
    fixed: Fixed = False,
    keep_eval: Collection[str | nn.Module] | None = None,
    autocast: torch.dtype | None = None,
    threads: int = 1,
) -> None:
    """Writes the graphs and the weights, for the device that the model is on, and prints the sizes they take.

    Each graph is first checked against plain PyTorch. The model and the random generators stay as they are.

    Args:
        loss: `loss(model, *batch)` returns the mean loss, the number of samples or tokens that it covers, and
            any further tensors that C++ should see, alone or in a dictionary that names them.
        example: One micro-batch, as a tuple or a dictionary. Its dtypes and numbers of dimensions are binding.
        predict: `predict(model, ...)` takes some of the loss's inputs by name, and returns tensors.
        fixed: The axes that always have the example's size, or True for all; or a dictionary of those by
            input. Other sizes may vary as far as the model allows, but for a size of 1 after the first axis.
        keep_eval: The submodules, or their names, that stay in eval mode while all others train.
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
    device = device_of(model)
    calls: dict[Role, Call] = dict.fromkeys(
        ("training", "evaluation"), loss_call(loss, example, fixed, device)
    )
    if predict:
        calls["prediction"] = prediction_call(predict, calls["training"])
    snapshot = Snapshot(model, {"loss": loss, "predict": predict})
    functions = [ModelFunction(model, call, role, autocast, snapshot) for role, call in calls.items()]
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            choices_of_the_trace() if device.type == "cuda" else nullcontext(),
            patches.convolutions_of_any_batch(),
            patches.grouped_products_in_fp32(),
            no_attention_shortcuts(),
            torch.compiler.set_stance("force_eager"),
        ):
            choose_modes(functions[0], keep_eval)
            # Compiling takes far longer than any refusal before it.
            for function in functions:
                probe(function)
            traces = [trace(function) for function in functions]
            graphs = [checked_graph(*each, threads) for each in zip(functions, traces, strict=True)]
    finally:
        snapshot.restore()
    try:
        write_package(path, graphs)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}; name another file") from error
    print_rules(path, graphs)


def checked_graph(function: ModelFunction, traced: Trace, threads: int) -> Graph:
    digest = hashlib.sha256(f"{traced.graph.code} {threads}".encode()).hexdigest()[:16]
    function.reset()
    files, compiled = compile_trace(function, traced, threads)
    sizes = Sizes(traced, function.call.inputs)
    Checker(function, traced, compiled).check(sizes)
    first = function.call.inputs[0]
    if (
        function.role == "training"
        and first.example.dim()
        and 0 not in first.fixed
        and sizes.shapes[0][0].is_Integer
    ):
        warnings.warn(
            f"the graph takes only micro-batches of {len(first.example)}, since the code makes a plain number of "
            "that size, as int() or a loop does; change that, or name axis 0 in fixed and make all micro-batches full",
            stacklevel=3,
        )
    return Graph(function, traced, sizes, sizes.as_json(), digest, files)


def print_rules(path: Path, graphs: list[Graph]) -> None:
    roles: dict[str, list[str]] = {}
    for graph in graphs:
        roles.setdefault(graph.sizes.summary(), []).append(graph.function.role)
    for summary, names in roles.items():
        print(f"{path}, for {' and '.join(names)}, takes {summary}")
