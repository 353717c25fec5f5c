"""The file: a PT2 archive of the two graphs, with the weights, a description and checksums added."""

import inspect
import json
import os
import platform
import re
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._inductor.package import package_aoti

from .compiling import CompiledGraph
from .errors import ExportError
from .function import ModelFunction

FORMAT = 1
# Those among Linux's CPU flags that a compiler may use under -march=native.
INSTRUCTIONS = re.compile(
    r"avx.*|amx.*|ss?se.*|fma4?|f16c|bmi.|abm|adx|popcnt|movbe|gfni|xop|apx.*|asimd.*|fphp|sve.*|bf16|i8mm|atomics"
)


def require_writable(path: Path) -> None:
    if path.is_dir() or not os.access(
        next(each for each in path.absolute().parents if each.exists()), os.W_OK
    ):
        raise ExportError(f"cannot write {path}; name a file in a folder that you may write to")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_weights(function: ModelFunction) -> list[dict[str, Any]]:
    model = function.model
    exported = model.state_dict().keys()
    names: dict[int, list[str]] = {}
    for name, each in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        names.setdefault(id(each), []).append(name)
    if others := sorted(exported - {name for each in names.values() for name in each}):
        warnings.warn(
            f"the model's state_dict has {others[0]}, which is no parameter or buffer, so weights that C++ "
            "exports will lack it; load them with strict=False",
            stacklevel=4,
        )
    return [
        {
            "names": names[id(each)],
            "dtype": dtype_name(each.dtype),
            "shape": list(each.shape),
            "parameter": name in function.parameters,
            "trainable": name in function.trainable,
            "persistent": name in function.parameters or name in exported,
        }
        for name, each in function.weights.items()
    ]


def argument_names(function: ModelFunction) -> list[str]:
    """Those that the loss has for the inputs, up to any `*batch`."""
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(function.with_loss.loss[0]).parameters.values()
    return [each.name for each in parameters if each.kind in positional][1 : 1 + len(function.example)]


def describe(function: ModelFunction, graphs: dict[str, CompiledGraph]) -> dict[str, Any]:
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    is_cuda = function.device.type == "cuda"
    return {
        "format": FORMAT,
        "torch": ".".join(torch.__version__.split(".")[:2]),
        "machine": platform.machine(),
        "instructions": list(filter(INSTRUCTIONS.fullmatch, flags[1].split() if flags else [])),
        "device": function.device.type,
        "capability": "{}.{}".format(*torch.cuda.get_device_capability(function.device)) if is_cuda else "",
        "autocast": dtype_name(function.autocast) if function.autocast else "",
        "inputs": [dtype_name(each.dtype) for each in function.example],
        "arguments": argument_names(function),
        "weights": describe_weights(function),
        "graphs": {name: graph.description for name, graph in graphs.items()},
    }


def write_package(path: Path, function: ModelFunction, graphs: dict[str, CompiledGraph]) -> None:
    """A failure leaves what was at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "model.pt2")
        package_aoti(str(partial), {name: graph.files for name, graph in graphs.items()})
        with zipfile.ZipFile(partial, "a") as archive:
            archive.writestr("model/extra/lockstep.json", json.dumps(describe(function, graphs)))
            for index, weight in enumerate(function.weights.values()):
                flat = weight.detach().cpu().contiguous().view(-1)
                archive.writestr(f"model/extra/weights/{index}", flat.view(torch.uint8).numpy().tobytes())
            # LibTorch's reader ignores the checksums in the archive.
            checksums = {each.filename.removeprefix("model/"): each.CRC for each in archive.infolist()}
            archive.writestr("model/extra/checksums.json", json.dumps(checksums))
        partial.replace(path)
