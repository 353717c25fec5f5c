"""Which parts of a model stay in eval mode while it trains."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .errors import ExportError, at, current_place


class NoWrites(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable:
            raise ExportError(
                f"train() or eval() changes a tensor{at(current_place())}, which C++ would not do; turn that "
                "off, as merge_weights=False does for an adapter"
            )
        return func(*args, **(kwargs or {}))


def switch_mode(model: nn.Module, training: bool, keep_eval: Collection[nn.Module]) -> None:
    with NoWrites():
        model.train(training)
        for part in keep_eval:
            part.eval()


def named_parts(model: nn.Module, wanted: Collection[str | nn.Module]) -> list[nn.Module]:
    parts = dict(model.named_modules(remove_duplicate=False))
    wanted = [wanted] if isinstance(wanted, str) else wanted
    for each in wanted:
        if each not in parts and each not in parts.values():
            raise ExportError(
                f"keep_eval has {each if isinstance(each, str) else type(each).__name__}, which is no part of "
                "the model; give a list of submodules, or of their names in named_modules()"
            )
    return [parts[each] if isinstance(each, str) else each for each in wanted]


def parts_in_eval(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost parts that are wholly in eval mode, inside parts that train.

    A part in eval mode that holds a part that trains was never switched as a whole: new layers, such as
    adapters, were put into a model that was loaded in eval mode. All of that trains.
    """
    if not module.training:
        return
    for name, part in module.named_children():
        if any(each.training for each in part.modules()):
            yield from parts_in_eval(part, f"{prefix}{name}.")
        else:
            yield prefix + name, part


def is_layer(part: nn.Module) -> bool:
    """Only the user puts a single layer in eval mode, while a larger part may have been loaded so."""
    return not any(part.children())
