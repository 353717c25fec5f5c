"""The private names of Inductor's by which tuning.py's choices take effect. Each change lasts for its `with`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx, config, ir, lowering, mkldnn_ir
from torch._inductor.graph import GraphLowering

from .draws import is_random

aten = torch.ops.aten
# Each with its number of images and weights, which come first.
CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
# Inductor's own code for these is not vectorised.
POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default)


def contiguous(value: Any) -> Any:
    return ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(value))


@contextmanager
def channels_last_where(is_chosen: Callable[[fx.Node], bool]) -> Iterator[None]:
    """The other convolutions keep the trace's layout, and so do draws, which fill a tensor in its memory's order."""
    lower = GraphLowering.call_function
    decompositions = {key: each for key, each in compile_fx.select_decomp_table().items() if key not in POOLS}

    def constrain(node: Any, *arguments: Any, **options: Any) -> Any:
        count = CONVOLUTIONS[node.target]
        for each in arguments[:count]:
            each.realize()
        if not is_chosen(node):
            return lowering.constrain_to_fx_strides(node, *arguments, **options)
        return (*map(ir.ExternKernel.require_channels_last, arguments[:count]), *arguments[count:]), options

    def lower_draws_in_order(graph: Any, target: Any, arguments: Any, options: Any) -> Any:
        if is_random(target):
            arguments, options = lowering.constrain_to_fx_strides(graph.current_node, *arguments, **options)
        return lower(graph, target, arguments, options)

    kernels = {
        each: lowering.fallback_handler(each, add_to_fallback_set=False) for each in (*CONVOLUTIONS, *POOLS)
    }
    with (
        config.patch(layout_optimization=True),
        mock.patch.dict(lowering._maybe_layout_constraints, dict.fromkeys(CONVOLUTIONS, constrain)),
        mock.patch.dict(lowering.lowerings, kernels),
        # Inductor gives the inputs of these the trace's layout first, which would cost a copy of each.
        mock.patch(
            "torch._inductor.graph.needs_realized_inputs",
            set(lowering.needs_realized_inputs) - {*CONVOLUTIONS},
        ),
        mock.patch.object(compile_fx, "select_decomp_table", lambda: decompositions),
        mock.patch.object(GraphLowering, "call_function", lower_draws_in_order),
    ):
        yield


@contextmanager
def onednn_products_where(is_chosen: Callable[[Tensor, Tensor], bool]) -> Iterator[None]:
    """Inductor itself calls oneDNN only with weights that are constants."""
    lower = GraphLowering.call_function

    def lower_product(graph: Any, target: Any, arguments: Any, options: Any) -> Any:
        if target in (aten.mm.default, aten.addmm.default) and not options:
            *bias, left, right = (each.meta["val"] for each in graph.current_node.args)
            is_a_row = all(each.dim() == 1 and str(each.size(0)) == str(right.size(1)) for each in bias)
            if is_a_row and is_chosen(left, right):
                return onednn_product(*arguments)
        return lower(graph, target, arguments, options)

    with mock.patch.object(GraphLowering, "call_function", lower_product):
        yield


def onednn_product(*operands: Any) -> Any:
    *bias, left, right = operands
    # The kernel takes the right operand transposed, and dense in either order.
    if (right.maybe_get_stride() or [0])[0] == 1:
        weight = contiguous(lowering.permute(right, [1, 0]))
    else:
        weight = ir.PermuteView.create(contiguous(right), [1, 0])
    layout = ir.FixedLayout(left.get_device(), left.get_dtype(), [left.get_size()[0], right.get_size()[1]])
    no_activation = ["none", [-1], ""]
    kernel = mkldnn_ir.LinearUnary(
        layout,
        [contiguous(left), weight, *map(contiguous, bias)],
        no_activation if bias else [None, *no_activation],
    )
    return ir.TensorBox.create(mkldnn_ir._create_output_node(kernel))
