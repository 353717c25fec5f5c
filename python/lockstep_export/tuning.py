"""Which of PyTorch's kernels a graph calls on a CPU, and in which layout. Shapes decide, never a timing."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from . import lowerings
from .graphs import storages_of, written_storages

aten = torch.ops.aten

# The least that a size which may vary is expected to be. Examples are mostly smaller than real batches.
USUAL_SIZE = 32
# Multiplications in a product that is worth a call of oneDNN's.
LARGE_PRODUCT = 2**21
# Weights of a convolution for each value that it reads or writes, from which it spends its time on reordering them.
HEAVY_FOR_LAYOUT = 1
HEAVY_FOR_GRADIENT = 3


@contextmanager
def tuned(module: fx.GraphModule) -> Iterator[None]:
    """Rewrites the graph, and sets Inductor up for it."""
    graph = module.graph
    add_embedding_gradients_in_place(graph)
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        if is_plain_convolution(node) and heaviness(node) > HEAVY_FOR_GRADIENT:
            node.target = convolution_backward_by_product
    module.recompile()
    has_images = any(
        wants_channels_last(node)
        for node in graph.find_nodes(op="call_function", target=aten.convolution.default)
    )
    with (
        lowerings.channels_last_where(wants_channels_last) if has_images else nullcontext(),
        lowerings.onednn_products_where(is_large_product) if onednn_is_faster() else nullcontext(),
    ):
        yield


def usual_count(sizes: Iterable[Any]) -> int:
    return math.prod(
        each if isinstance(each, int) else max(each.node.hint or 0, USUAL_SIZE) for each in sizes
    )


def onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )


def is_large_product(left: Tensor, right: Tensor) -> bool:
    sizes = (*left.shape, right.size(1))
    # A size with no example comes from the data, and may be 0.
    has_examples = all(isinstance(each, int) or each.node.hint for each in sizes)
    return left.dtype == torch.float32 and has_examples and usual_count(sizes) >= LARGE_PRODUCT


def operands_of(convolution: fx.Node) -> tuple[Tensor, Tensor, Tensor]:
    """The images, the weight and the result, also of a backward."""
    arguments: Any = convolution.args
    is_forward = convolution.target is aten.convolution.default
    result, images, weight = (convolution, *arguments[:2]) if is_forward else arguments[:3]
    return images.meta["val"], weight.meta["val"], result.meta["val"]


def heaviness(convolution: fx.Node) -> float:
    images, weight, result = operands_of(convolution)
    return usual_count(weight.shape) / max(usual_count(images.shape) + usual_count(result.shape), 1)


def has_fixed_images(convolution: fx.Node) -> bool:
    """Another layout could otherwise tie the graph to the example's sizes."""
    images = operands_of(convolution)[0]
    return images.dim() == 4 and all(isinstance(each, int) for each in images.shape[1:])


def wants_channels_last(convolution: fx.Node) -> bool:
    return has_fixed_images(convolution) and heaviness(convolution) < HEAVY_FOR_LAYOUT


def is_plain_convolution(backward: fx.Node) -> bool:
    """True for a backward of two dimensions and one group, in fp32, that gives the weight's gradient."""
    arguments: Any = backward.args
    *_, is_transposed, _, groups, wanted = arguments
    is_single = operands_of(backward)[1].dtype == torch.float32
    return has_fixed_images(backward) and is_single and not is_transposed and groups == 1 and wanted[1]


def convolution_backward_by_product(gradient: Tensor, images: Tensor, weight: Tensor, *rest: Any) -> Any:
    """A matrix product writes the weight's gradient in the weight's own layout."""
    *options, wanted = rest
    _, stride, padding, dilation, *_ = options
    of_images = of_bias = None
    if wanted[0]:
        of_images = aten.convolution_backward(gradient, images, weight, *options, [True, False, False])[0]
    if wanted[2]:
        of_bias = gradient.sum((0, 2, 3))
    patches = (
        functional.unfold(images, weight.shape[2:], dilation, padding, stride).transpose(1, 2).flatten(0, 1)
    )
    return of_images, (gradient.transpose(0, 1).flatten(1) @ patches).view(weight.shape), of_bias


def add_embedding_gradients_in_place(graph: fx.Graph) -> None:
    """A table that is tied to the output layer would get a second whole gradient, nearly all zeros."""
    written = written_storages(graph)
    for table in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        gradient, indices, _, padding, by_frequency = table.args
        total, *more = table.users
        if more or by_frequency or total.target is not aten.add.Tensor or total.kwargs:
            continue
        others = [each for each in total.all_input_nodes if each is not table]
        if [form_of(each) for each in others] != [form_of(table)]:
            continue
        if storages_of(gradient) & written or storages_of(indices) & written:
            continue
        total.target, total.args = add_rows, (others[0], gradient, indices, padding)
        graph.erase_node(table)


def form_of(node: fx.Node) -> tuple[Any, ...]:
    return node.meta["val"].shape, node.meta["val"].dtype


def add_rows(table: Tensor, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    rows = rows.masked_fill((indices == padding).unsqueeze(-1), 0)
    return table.index_put((indices,), rows, accumulate=True)
