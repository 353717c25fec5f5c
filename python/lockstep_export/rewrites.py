"""Modes that change how a model's calls are traced, but not what they compute."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

aten = torch.ops.aten


@contextmanager
def no_attention_shortcuts() -> Iterator[None]:
    """In eval mode, `nn.Transformer` looks at the mask's values to see whether it can skip the padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class Kernels(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    LONGEST_PLAIN_ATTENTION = 128
    RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.choice_for(func, args):
            # The other form of these takes a packed sequence.
            if func in self.RECURRENT and isinstance(args[3], bool):
                return layer_by_layer(func, *args)
            return func(*args, **(kwargs or {}))

    def choice_for(self, func: Any, args: Any) -> Any:
        # The fused recurrent kernels hand their backward a workspace whose size no trace knows.
        if func in self.RECURRENT:
            backend = torch.backends.mkldnn if args[0].is_cpu else torch.backends.cudnn
            return backend.flags(enabled=False, allow_tf32=None, fp32_precision=None)
        # On a CPU, batched products and a fused softmax beat the flash kernel while the scores fit in the cache.
        if func is functional.scaled_dot_product_attention and len(args) > 1 and args[1].is_cpu:
            length = args[1].size(-2)
            if isinstance(length, int) and length <= self.LONGEST_PLAIN_ATTENTION:
                return sdpa_kernel(SDPBackend.MATH)
        return nullcontext()


def layer_by_layer(
    func: Any, values: Tensor, state: Any, weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """PyTorch's own trace of a recurrent network loses the dropout between its layers."""
    has_biases, layers, dropout, training, both_ways, batch_first = options
    values = values.transpose(0, 1) if batch_first else values
    count, finals = len(weights) // layers, []
    for layer in range(layers):
        values = torch.dropout(values, dropout, training) if layer else values
        first = tree_map(lambda each, layer=layer: each.chunk(layers)[layer], state)
        own = weights[layer * count : (layer + 1) * count]
        values, *final = func(values, first, own, has_biases, 1, 0.0, training, both_ways, False)
        finals.append(final)
    return values.transpose(0, 1) if batch_first else values, *map(torch.cat, zip(*finals, strict=True))


class OpenSlices(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """`x[-n:]`, as a sliding cache has it, would tie the graph to lengths on the example's side of n."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.slice.Tensor and len(args) > 2:
            tensor, axis, start, *rest = args
            if isinstance(start, int) and start < -2 and isinstance(tensor.size(axis), torch.SymInt):
                args = tensor, axis, torch.sym_max(tensor.size(axis) + start, 0), *rest
        return func(*args, **(kwargs or {}))
