"""Watches a plain run of the model, to find the line at which something happens."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .errors import Place, current_place, is_model_code


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


class Reads(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Finds the tensors whose values a run takes from outside, and where it first does."""

    def __init__(self) -> None:
        super().__init__()
        self.places = WeakIdKeyDictionary()  # None for a tensor that the run has made.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := tensors_in(result):
            for each in tensors_in((args, kwargs)):
                if each not in self.places:
                    self.places[each] = current_place()
            for each in made:
                self.places.setdefault(each, None)
        return result

    def found(self) -> list[tuple[Tensor, Place]]:
        return [(tensor, place) for tensor, place in self.places.items() if place]


class Operation(NamedTuple):
    place: Place | None
    name: str
    numbers: list[Any]  # Those among its arguments, and the sums of its results.


class Operations(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Lists the calls of PyTorch that compute tensors. A trace has no values to add up."""

    def __init__(self, with_sums: bool = True) -> None:
        super().__init__()
        self.with_sums = with_sums
        self.all: list[Operation] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if (made := tensors_in(result)) and "empty" not in name and name != "contiguous":
            numbers = [each for each in tree_leaves((args, kwargs)) if isinstance(each, int | float)]
            with torch.no_grad():
                numbers += [each.sum().item() for each in made if self.with_sums]
            self.all.append(Operation(current_place(), name, [f"{each:.5g}" for each in numbers]))
        return result

    def first_difference(self, other: "Operations") -> Place | None:
        return next((one.place for one, two in zip(self.all, other.all, strict=False) if one != two), None)


@contextmanager
def fresh_seeds() -> Iterator[list[Place | None]]:
    """Lists where Python or NumPy asks the system for entropy, as a generator that is made with no seed does."""
    places = []

    def on_event(frame: FrameType, event: str, callee: Any) -> None:
        is_seed = event == "call" and frame.f_code is random.Random.seed.__code__
        if (is_seed and frame.f_locals["a"] is None) or (event == "c_call" and callee is os.urandom):
            places.append(current_place())

    before = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield places
    finally:
        sys.setprofile(before)


def line_that_changes(has_changed: Callable[[], bool], run: Callable[[], object]) -> Place | None:
    """The last line of model code that began before `has_changed` became true."""
    last: Place | None = None
    is_found = False

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal last, is_found
        if is_found or not is_model_code(frame.f_code.co_filename):
            return None
        is_found = has_changed()
        if not is_found:
            # After a return, the caller's line goes on.
            owner = frame.f_back if event == "return" and frame.f_back else frame
            if is_model_code(owner.f_code.co_filename):
                last = Place(owner.f_code.co_filename, owner.f_lineno)
        return on_event

    before = sys.gettrace()
    sys.settrace(on_event)
    try:
        run()
    finally:
        sys.settrace(before)
    return last if is_found else None
