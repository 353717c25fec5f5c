"""The file: a PT2 archive of the graphs, with the weights, a description and checksums added."""

import json
import os
import platform
import re
import tempfile
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor.package import package_aoti

from .errors import ExportError
from .function import ModelFunction
from .sizes import Sizes
from .tracing import Trace

FORMAT = 1
# Those among Linux's CPU flags that a compiler may use under -march=native.
INSTRUCTIONS = re.compile(
    r"avx.*|amx.*|ss?se.*|fma4?|f16c|bmi.|abm|adx|popcnt|movbe|gfni|xop|apx.*|asimd.*|fphp|sve.*|bf16|i8mm|atomics"
)


@dataclass(frozen=True)
class Graph:
    function: ModelFunction
    trace: Trace
    sizes: Sizes
    rules: dict[str, Any]
    digest: str
    files: Any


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
            stacklevel=5,
        )
    return [
        {
            "names": names[id(each)],
            "dtype": dtype_name(each.dtype),
            "shape": list(each.shape),
            "parameter": name in function.parameters,
            "trainable": name in function.parameters and each.requires_grad,
            "persistent": name in function.parameters or name in exported,
        }
        for name, each in function.weights.items()
    ]


def describe_inputs(function: ModelFunction) -> dict[str, Any]:
    return {
        "inputs": [dtype_name(each.dtype) for each in function.example],
        "arguments": [each.name for each in function.call.inputs if each.is_named],
    }


def describe_graph(graph: Graph) -> dict[str, Any]:
    return {
        "digest": graph.digest,
        "outputs": len(graph.trace.outputs),
        "output_names": graph.trace.outputs,
        "gradients": graph.trace.gradients,
        "buffers": graph.trace.buffers,
        **graph.rules,
        # The graphs of the loss share the package's.
        **(describe_inputs(graph.function) if graph.function.role == "prediction" else {}),
    }


def describe(graphs: list[Graph]) -> dict[str, Any]:
    function = graphs[0].function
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
        **describe_inputs(function),
        "weights": describe_weights(function),
        "graphs": {each.function.role: describe_graph(each) for each in graphs},
    }


def write_package(path: Path, graphs: list[Graph]) -> None:
    """A failure leaves what was at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "model.pt2")
        package_aoti(str(partial), {each.function.role: each.files for each in graphs})
        with zipfile.ZipFile(partial, "a") as archive:
            archive.writestr("model/extra/lockstep.json", json.dumps(describe(graphs)))
            for index, weight in enumerate(graphs[0].function.weights.values()):
                flat = weight.detach().cpu().contiguous().view(-1)
                archive.writestr(f"model/extra/weights/{index}", flat.view(torch.uint8).numpy().tobytes())
            # LibTorch's reader ignores the checksums in the archive.
            checksums = {each.filename.removeprefix("model/"): each.CRC for each in archive.infolist()}
            archive.writestr("model/extra/checksums.json", json.dumps(checksums))
        partial.replace(path)
