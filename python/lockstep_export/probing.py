"""Runs the real model a few times, and refuses what it does that a graph cannot carry."""

import inspect
from collections.abc import Collection

import torch
from torch import Tensor, nn

from .comparing import difference, tolerances
from .errors import ExportError, Place, at
from .function import ModelFunction, Results
from .modes import is_layer, named_parts, parts_in_eval
from .state import Contents, is_same
from .watching import Operations, Reads, fresh_seeds, line_that_changes


def choose_modes(function: ModelFunction, keep_eval: Collection[str | nn.Module] | None) -> None:
    """Sets `function.keep_eval`. Refuses if a part may be in eval mode by accident, and that matters."""
    if keep_eval is not None:
        function.keep_eval = named_parts(function.model, keep_eval)
        return
    parts = dict(parts_in_eval(function.model))
    layers = [part for part in parts.values() if is_layer(part)]
    unclear = [name for name, part in parts.items() if not is_layer(part)]

    def run_with(kept: list[nn.Module]) -> tuple[Results, list[float]]:
        function.keep_eval = kept
        function.reset()
        results = function.plain(function.example)
        return results, [float(torch.rand((), device=each)) for each in ("cpu", function.device)]

    if unclear:
        (off, next_off), (on, next_on) = run_with(list(parts.values())), run_with(layers)
        if next_off != next_on or is_different(function, off, on):
            raise ExportError(
                f"{', '.join(unclear)} is in eval mode inside a model that trains, as from_pretrained leaves "
                "it, so its dropout or BatchNorm is off; call model.train() first to turn them on, or pass "
                f"keep_eval={list(parts)} to keep them off"
            )
    function.keep_eval = layers


def is_different(function: ModelFunction, one: Results, other: Results) -> bool:
    return bool(difference(one, other, tolerances(function, same_kernels=True)))


def probe(function: ModelFunction) -> None:
    require_no_accumulation_hooks(function)
    function.reset()
    values = {name: each.data for name, each in function.parameters.items()}
    with Reads() as reads:
        function.plain(function.example)
    for name, parameter in function.parameters.items():
        if parameter.data_ptr() != values[name].data_ptr():
            fail_on_changed_parameter(name)
    require_own_tensors(function, reads.found())

    function.reset()
    with fresh_seeds() as seeded:
        first = function.plain(function.example)
    if seeded:
        fail_on_draw("a generator with no seed", seeded[0])
    loss = first.outputs.get("loss")
    if function.role != "prediction" and loss is not None and not loss.isfinite():
        raise ExportError(f"the example's loss is {loss}; give one whose loss is finite")
    state = function.snapshot.contents()
    # With the same weights, batch and seed, only what earlier calls have left can make a difference.
    call_with_other_values(function)
    for _ in range(2):
        function.reset_weights()
        again = function.plain(function.example)
        require_same_numbers(function, state)
        if is_different(function, first, again):
            fail_on_changing_result(function)


def call_with_other_values(function: ModelFunction) -> None:
    function.move_weights()
    function.plain(function.example, seed=1)
    function.reset_weights()


def require_no_accumulation_hooks(function: ModelFunction) -> None:
    for name, parameter in function.parameters.items():
        for hook in (parameter._post_accumulate_grad_hooks or {}).values():
            code = getattr(inspect.unwrap(hook), "__code__", None)
            raise ExportError(
                f"{name} has a hook{at(code and Place(code.co_filename, code.co_firstlineno))} that runs after "
                "accumulation, which happens in C++; use register_hook, or change the gradient in C++"
            )


def require_own_tensors(function: ModelFunction, reads: list[tuple[Tensor, Place]]) -> None:
    """Any tensor that is not the model's becomes a constant of the graph."""
    weights = {id(each): name for name, each in function.weights.items()}
    memory = {
        each.untyped_storage().data_ptr(): name for name, each in function.weights.items() if each.numel()
    }
    changed = function.snapshot.changed_tensors()
    for name, parameter in function.parameters.items():
        if id(parameter) in changed:
            fail_on_changed_parameter(name)
    for tensor, place in reads:
        if id(tensor) in weights or tensor.layout != torch.strided:
            continue
        if owner := memory.get(tensor.untyped_storage().data_ptr()):
            raise ExportError(
                f"the tensor{at(place)} is a view of {owner} that was made beforehand, and would keep "
                "today's values; take it from the model in each call"
            )
        if tensor.is_leaf and tensor.grad is not None:
            raise ExportError(
                f"a tensor of the shape {list(tensor.shape)} gets a gradient{at(place)}, but is not the model's, "
                "so it would be neither trained nor saved; put it or its module into the model, as with "
                "nn.ModuleDict, or freeze it with requires_grad_(False)"
            )
        if id(tensor) in changed:
            raise ExportError(
                f"{changed[id(tensor)]} is read{at(place)} and changes in each call, but is no buffer of the "
                "model, so it would keep today's values; make it one with register_buffer"
            )


def fail_on_changed_parameter(name: str) -> None:
    raise ExportError(
        f"forward changes the parameter {name}, as Embedding's max_norm does, so ranks would drift apart; "
        "change it in C++, after the update"
    )


def require_same_numbers(function: ModelFunction, before: list[Contents]) -> None:
    for holder, key in function.snapshot.changed_numbers(before):
        value = holder.read()[key]
        place = line_that_changes(
            lambda: not is_same(holder.read().get(key), value),  # noqa: B023
            lambda: function.plain(function.example),
        )
        if holder.is_generator:
            fail_on_draw(holder.name(key), place)
        raise ExportError(
            f"{holder.name(key)} changes in each call{at(place)}, and a graph would keep today's value; pass it "
            "to the loss as a tensor, make it a buffer, or remove it"
        )


def fail_on_draw(generator: str, place: Place | None) -> None:
    raise ExportError(
        f"the model draws from {generator}{at(place)}, and a graph would repeat one draw for ever; use "
        "PyTorch's default generator, as torch.rand does, with torch.where for a choice, or turn that off in "
        "the model's configuration"
    )


def fail_on_changing_result(function: ModelFunction) -> None:
    function.reset()
    with Operations() as first:
        function.plain(function.example)
    call_with_other_values(function)
    with Operations() as again:
        function.plain(function.example)
    raise ExportError(
        f"two calls with the same weights, inputs and seed differ{at(again.first_difference(first))}; keep "
        "what a call remembers in buffers, and draw only from PyTorch's default generator"
    )
