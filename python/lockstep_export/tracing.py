"""Records a ModelFunction as a graph of operators whose batch has symbolic sizes."""

import traceback
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes as shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .errors import ExportError
from .function import ModelFunction, Results

DEPENDS_ON_VALUES = (
    shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


@dataclass(frozen=True)
class Trace:
    """The graph returns `outputs` tensors, then the gradients and the buffers that are named here."""

    graph: fx.GraphModule
    shape_env: shapes.ShapeEnv
    batch: list[Tensor]
    outputs: int
    gradients: list[str]
    buffers: list[str]


class PlainShortAttention(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """On a CPU, batched products and a fused softmax beat the flash kernel while the scores fit in the cache."""

    LONGEST = 128

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = args[1] if func is functional.scaled_dot_product_attention and len(args) > 1 else None
        length = key.size(-2) if key is not None and key.is_cpu else None
        with (
            sdpa_kernel(SDPBackend.MATH)
            if isinstance(length, int) and length <= self.LONGEST
            else nullcontext()
        ):
            return func(*args, **(kwargs or {}))


def symbolic_len(value: Any, plain_len: Callable[[Any], int] = len) -> Any:
    """Python's own would make a constant of the batch size."""
    return value.size(0) if isinstance(value, Tensor) and value.dim() > 0 else plain_len(value)


def is_fixed(fixed: bool | Collection[int], axis: int, dimensions: int) -> bool:
    return fixed if isinstance(fixed, bool) else axis in fixed or axis - dimensions in fixed


def trace(function: ModelFunction, example: list[Tensor], fixed: bool | Collection[int]) -> Trace:
    shape_env = shapes.ShapeEnv(duck_shape=False)
    mode = fake_tensor.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    inputs = [mode.from_tensor(each, static_shapes=True) for each in function.inputs([])]
    batch: list[Tensor] = []
    for index, each in enumerate(example):
        kinds = [
            shapes.DimDynamic.STATIC if is_fixed(fixed, axis, each.dim()) else shapes.DimDynamic.DYNAMIC
            for axis in range(each.dim())
        ]
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=kinds)
        batch.append(
            mode.from_tensor(each.clone(), source=LocalSource(f"input{index}"), symbolic_context=context)
        )

    recorded: list[Results] = []

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        with PlainShortAttention():
            recorded.append(function(*tensors))
        return recorded[0].flat()

    try:
        with mode, enable_python_dispatcher(), mock.patch("builtins.len", symbolic_len):
            graph = make_fx(flat)(*inputs, *batch)
    except Exception as error:
        raise ExportError(explain(error)) from error
    results = recorded[0]
    changed = drop_unchanged_buffers(graph, function)
    return Trace(graph, shape_env, batch, len(results.outputs), list(results.gradients), changed)


def explain(error: Exception) -> str:
    libraries = [Path(torch.__file__).parent, Path(__file__).parent]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries)
    ]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""
    if isinstance(error, DEPENDS_ON_VALUES):
        return (
            f"the model cannot be traced{place}: what it does depends on a tensor's values, and a graph has one "
            "path for all; use torch.where or a mask instead"
        )
    return (
        f"the model runs, but cannot be traced{place}: {str(error).partition(chr(10))[0]}. Only PyTorch's "
        "operators can be traced, not NumPy or other libraries; if the trouble is a size, try fixed=True"
    )


def storage_of(node: fx.Node) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())


def written_storages(graph: fx.Graph) -> set[StorageWeakRef]:
    written = set()
    for node in graph.nodes:
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        formals = node.target._schema.arguments
        given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
        for formal in formals:
            # The schemas of some batch norms do not admit that they write their statistics.
            is_statistic = formal.name in ("running_mean", "running_var") and given.get("training")
            if is_statistic or (formal.alias_info and formal.alias_info.is_write):
                written |= {storage_of(each) for each in tree_leaves(given.get(formal.name)) if each}
    return written


def drop_unchanged_buffers(graph: fx.GraphModule, function: ModelFunction) -> list[str]:
    """Returns the names of the others."""
    written = written_storages(graph.graph)
    placeholders = dict(zip(function.weights, graph.graph.find_nodes(op="placeholder"), strict=False))
    for name in function.parameters:
        if storage_of(placeholders[name]) in written:
            raise ExportError(
                f"forward changes the parameter {name}, as Embedding's max_norm does, so ranks would drift "
                "apart; change it in C++, after the update"
            )
    (output,) = graph.graph.find_nodes(op="output")
    nodes = list(tree_leaves(output.args))
    first = len(nodes) - len(function.buffers)
    changed = {}
    for name, node in zip(function.buffers, nodes[first:], strict=True):
        (copy,) = placeholders[name].users
        if storage_of(node) != storage_of(copy) or storage_of(node) in written:
            changed[name] = node
    output.args = ((*nodes[:first], *changed.values()),)
    graph.recompile()
    return list(changed)
