"""The example's tensors, their names and fixed axes, and how a function of the user's takes them."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .errors import ExportError

Example = Sequence[Tensor] | Mapping[str, Tensor]
Axes = bool | Collection[int]
Fixed = Axes | Mapping[str, Axes] | Mapping[int, Axes]


@dataclass(frozen=True)
class Input:
    name: str
    is_named: bool  # False for one that goes to a `*batch`.
    example: Tensor
    fixed: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    inputs: list[Input]
    form: Literal["positions", "keywords", "dictionary"]

    def __call__(self, model: nn.Module, batch: Sequence[Tensor]) -> Any:
        if self.form == "positions":
            return self.function(model, *batch)
        named = {each.name: tensor for each, tensor in zip(self.inputs, batch, strict=True)}
        return self.function(model, **named) if self.form == "keywords" else self.function(model, named)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function)


def argument_names(function: Callable[..., Any]) -> list[str]:
    """Those after the model, up to any `*batch` or `**batch`."""
    names = []
    for each in signature_of(function).parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            break
        names.append(each.name)
    return names[1:]


def takes(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> bool:
    try:
        signature_of(function).bind(None, *arguments, **keywords)
    except TypeError:
        return False
    return True


def loss_call(loss: Callable[..., Any], example: Example, fixed: Fixed, device: torch.device) -> Call:
    arguments = argument_names(loss)
    form: Literal["positions", "keywords", "dictionary"]
    if isinstance(example, Mapping):
        form = "keywords" if takes(loss, **example) else "dictionary"
        fits = form == "keywords" or (takes(loss, example) and not example.keys() & arguments[:1])
        names = [each for each in dict.fromkeys((*arguments, *example)) if each in example]
        inputs = [Input(name, True, example[name]) for name in names]
    elif isinstance(example, tuple | list):
        form, fits = "positions", takes(loss, *example)
        names = [*arguments, *(f"input{index}" for index in range(len(arguments), len(example)))]
        inputs = [Input(names[index], index < len(arguments), each) for index, each in enumerate(example)]
    else:
        raise ExportError(f"example is a {type(example).__name__}; give a tuple or a dictionary of tensors")
    if not fits or not inputs:
        raise ExportError(
            f"loss takes {signature_of(loss)}, which does not fit the model and the example's "
            f"{[each.name for each in inputs]}; give it an argument for each, or **batch for a dictionary"
        )
    for each in inputs:
        if not isinstance(each.example, Tensor):
            raise ExportError(
                f"the example's {each.name} is a {type(each.example).__name__}; give only tensors, as a "
                'tokenizer does with return_tensors="pt"'
            )
    axes = fixed_axes(fixed, inputs)
    return Call(loss, [prepared(*each, device) for each in zip(inputs, axes, strict=True)], form)


def prediction_call(predict: Callable[..., Any], loss: Call) -> Call:
    known = {each.name: each for each in loss.inputs}
    names = [each for each in argument_names(predict) if each in known]
    if not names or not takes(predict, **dict.fromkeys(names)):
        raise ExportError(
            f"predict takes {signature_of(predict)}; after the model, give it an argument for each of "
            f"{list(known)} that it needs, under that name"
        )
    return Call(predict, [replace(known[name], is_named=True) for name in names], "keywords")


def fixed_axes(fixed: Fixed, inputs: list[Input]) -> list[Axes]:
    if not isinstance(fixed, Mapping):
        return [fixed] * len(inputs)
    names = [each.name for each in inputs]
    positions: dict[str | int, int] = {key: at for at, name in enumerate(names) for key in (at, name)}
    axes: list[Axes] = [False] * len(inputs)
    for key, own in fixed.items():
        if key not in positions:
            raise ExportError(f"fixed names {key!r}, which is no input; choose from {names}")
        axes[positions[key]] = own
    return axes


def prepared(given: Input, axes: Axes, device: torch.device) -> Input:
    is_list = isinstance(axes, Collection) and all(
        isinstance(each, Integral) and not isinstance(each, bool) for each in axes
    )
    if not is_list and not isinstance(axes, bool):
        raise ExportError(
            f"fixed is {axes!r} for {given.name}; give a list of axes, True for all, or a dictionary of those by input"
        )
    tensor = given.example.detach().to(device).contiguous()
    every = range(tensor.dim())
    if isinstance(axes, bool):
        fixed = frozenset(every if axes else ())
    else:
        fixed = frozenset(axis for axis in every if axis in axes or axis - tensor.dim() in axes)
    # The tracer takes a size of 1 for a constant.
    if tensor.shape[:1] == (1,) and 0 not in fixed:
        tensor = torch.cat([tensor, tensor])
    return replace(given, example=tensor, fixed=fixed)
