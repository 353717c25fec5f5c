"""Random operators, in a trace and in the plain run that it is compared with."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# A tensor's axes, from the widest stride to the narrowest.
Order = list[int]


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def draws(func: Any, args: Any, kwargs: Any) -> bool:
    """Attention counts as random even with no dropout."""
    if not is_random(func):
        return False
    given = {each.name: each.default_value for each in func._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return "backward" not in func.__name__ and given.get("dropout_p") != 0


def order_of(value: Any) -> Order:
    strides = value.stride() if isinstance(value, Tensor) else ()
    hints = [each if isinstance(each, int) else each.node.hint or 0 for each in strides]
    return sorted(range(len(hints)), key=lambda axis: -hints[axis])


class TracedDraws(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Code that rewinds the generator, as gradient checkpointing does, gets the earlier results again.

    A graph cannot rewind. Traced draws use no generator, so the CPU's seed is free to count them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[tuple[int, Any], Any] = {}
        self.orders: list[Order] = []  # Of each draw's first argument.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not draws(func, args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        self.orders.append(order_of(args[0]))
        key = torch.initial_seed(), func
        torch.default_generator.manual_seed(key[0] + 1)
        if key not in self.results:
            result = func(*args, **(kwargs or {}))
            self.results[key] = tree_map_only(Tensor, Tensor.clone, result)
            return result
        earlier = self.results[key]
        return (
            args[0].copy_(earlier)
            if func._schema.is_mutable
            else tree_map_only(Tensor, Tensor.clone, earlier)
        )


class DrawsInOrder(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Draws fill a tensor in the order of its memory. This gives a plain run the orders that a trace had."""

    def __init__(self, orders: Iterable[Order]) -> None:
        super().__init__()
        self.orders = iter(orders)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        order = next(self.orders, []) if draws(func, args, kwargs or {}) else []
        if not order or len(order) != len(order_of(args[0])):
            return func(*args, **(kwargs or {}))
        first, *rest = args
        laid_out = torch.empty_permuted(first.shape, order, dtype=first.dtype, device=first.device).copy_(
            first
        )
        result = func(laid_out, *rest, **(kwargs or {}))
        return first.copy_(laid_out) if result is laid_out else result
