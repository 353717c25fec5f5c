"""The changes to PyTorch's private names that a correct export needs. Each lasts only for its `with`."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, _meta_registrations
from torch._inductor import lowering
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.graph import GraphLowering
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves


@contextmanager
def symbolic_len() -> Iterator[None]:
    """Python's `len` would make a constant of the batch size."""

    def length(value: Any, plain: Callable[[Any], int] = len) -> Any:
        return value.size(0) if isinstance(value, Tensor) and value.dim() > 0 else plain(value)

    with mock.patch("builtins.len", length):
        yield


@contextmanager
def convolutions_of_any_batch() -> Iterator[None]:
    """PyTorch picks a kernel by the batch size, and ties the graph to it.

    All give the same strides, but for volumes whose channels are last.
    """
    select = torch._C._select_conv_backend

    def select_freely(*arguments: Any, **options: Any) -> Any:
        images = arguments[0] if arguments else options["input"]
        is_free = hasattr(images, "fake_mode") and (images.dim() <= 4 or images.is_contiguous())
        shape_env = images.fake_mode.shape_env if is_free else None
        with shape_env.suppress_guards() if shape_env else nullcontext():
            return select(*arguments, **options)

    with mock.patch.object(torch._C, "_select_conv_backend", select_freely):
        yield


@contextmanager
def grouped_products_in_fp32() -> Iterator[None]:
    """The kernel behind a mixture of experts takes fp32, but the rule for its shape refuses that."""
    shape_of = _meta_registrations._meta_grouped_mm_common

    def any_shape_of(left: Tensor, right: Tensor, *arguments: Any, **options: Any) -> Any:
        if left.dtype != torch.float32:
            return shape_of(left, right, *arguments, **options)
        return _meta_registrations._create_grouped_mm_output_tensor(left, right, options.get("offs"), None)

    with mock.patch.object(_meta_registrations, "_meta_grouped_mm_common", any_shape_of):
        yield


@contextmanager
def scripts_as_python() -> Iterator[None]:
    """TorchScript makes a constant of every size that it sees, so a scripted function runs from its source."""
    run = torch._C.ScriptFunction.__call__

    def run_source(script: Any, *arguments: Any, **options: Any) -> Any:
        if hasattr(script, "_torchdynamo_inline"):
            return script._torchdynamo_inline(*arguments, **options)
        return run(script, *arguments, **options)

    with mock.patch.object(torch._C.ScriptFunction, "__call__", run_source):
        yield


@contextmanager
def scans_as_loops() -> Iterator[None]:
    """`associative_scan` maps over pairs with vmap, which makes a constant of every size. A loop fixes one."""

    def unmapped(mapped: Any) -> Any:
        return inspect.getclosurevars(mapped).nonlocals["func"]

    def scan(paired: Any, leaves: list[Tensor], **_: Any) -> list[Tensor]:
        combine = functools.partial(paired, combine_fn=unmapped(paired.keywords["combine_fn"]))
        steps = zip(*(each.unbind() for each in leaves), strict=True)
        totals = itertools.accumulate(steps, lambda total, step: tuple(tree_leaves(combine(*total, *step))))
        return [torch.stack(each) for each in zip(*totals, strict=True)]

    module = importlib.import_module("torch._higher_order_ops.associative_scan")
    with mock.patch.object(module, "generic_associative_scan", scan):
        yield


@contextmanager
def announced_compilation() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, as it is under `torch.export`."""
    with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
        yield


@contextmanager
def general_kernels() -> Iterator[None]:
    """Where an operator has a shortcut for some sizes, it takes the way that is right for all."""
    with shape_config.patch(backed_size_oblivious=True):
        yield


@contextmanager
def slices_by_example() -> Iterator[None]:
    """Under `general_kernels`, Inductor cannot tell which of a slice's end and its axis is the smaller."""
    lower = GraphLowering.call_function

    def lower_by_example(graph: Any, target: Any, *arguments: Any) -> Any:
        is_slice = target in (torch.ops.aten.slice.Tensor, torch.ops.aten.slice_scatter.default)
        with shape_config.patch(backed_size_oblivious=False) if is_slice else nullcontext():
            return lower(graph, target, *arguments)

    with mock.patch.object(GraphLowering, "call_function", lower_by_example):
        yield


@contextmanager
def sums_of_any_length(shape_env: ShapeEnv) -> Iterator[None]:
    """Inductor picks one of two ways to sum by the example's size. Either is right, so that limits no size."""
    choose = CppKernel.need_use_acc_helper

    def choose_freely(*arguments: Any) -> bool:
        with shape_config.patch(backed_size_oblivious=False), shape_env.suppress_guards():
            return bool(choose(*arguments))

    with mock.patch.object(CppKernel, "need_use_acc_helper", choose_freely):
        yield


@contextmanager
def masks_of_any_length() -> Iterator[None]:
    """Attention on a GPU needs a mask whose rows begin at multiples of 8.

    Inductor pads them for the forward pass. For the backward it goes by the example's length, or forgets to.
    """
    forward = torch.ops.aten._scaled_dot_product_efficient_attention.default
    backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default

    def constrain(*arguments: Any, **options: Any) -> Any:
        with general_kernels():
            return lowering.sdpa_constraint(*arguments, **options)

    def constrain_backward(node: Any, *arguments: Any, **options: Any) -> Any:
        # The backward takes a gradient, and then the forward's query, key, value and mask.
        as_forward = SimpleNamespace(target=forward, args=node.args[1:5])
        (*_, mask), _ = constrain(as_forward, None, None, None, arguments[4])
        others, options = constrain(node, *arguments[:4], None, *arguments[5:], **options)
        return (*others[:4], mask, *others[5:]), options

    with mock.patch.dict(
        lowering._maybe_layout_constraints, {forward: constrain, backward: constrain_backward}
    ):
        yield


@contextmanager
def device_of_the_loader() -> Iterator[None]:
    """Inductor writes the number of the export's GPU into calls such as `randn`, and every rank would draw there."""
    describe = CppWrapperCpu.codegen_device

    def describe_loaded(wrapper: Any, device: torch.device) -> str:
        text = str(describe(wrapper, device))
        return f"{text.partition(',')[0]}, this->device_idx_" if device.type == "cuda" else text

    with mock.patch.object(CppWrapperCpu, "codegen_device", describe_loaded):
        yield
