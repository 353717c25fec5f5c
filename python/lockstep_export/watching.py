"""Watches a plain run of the model, to find the line at which something happens."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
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
    arguments: list[str]
    sums: list[str]  # Of its results. A trace has none.


class Operations(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Lists the calls of PyTorch that compute tensors, and which tensors each takes."""

    def __init__(self, with_sums: bool = True) -> None:
        super().__init__()
        self.with_sums = with_sums
        self.all: list[Operation] = []
        self.labels = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, made = getattr(func, "__name__", ""), tensors_in(result)
        if name == "contiguous":
            self.labels[result] = self.label(args[0])
        elif made:
            arguments = [self.label(each) for each in tree_leaves((args, kwargs))]
            sums = [
                f"{each.detach().sum().item():.5g}" for each in made if self.with_sums and "empty" not in name
            ]
            self.all.append(Operation(current_place(), name, arguments, sums))
            self.labels.update(
                {each: f"result {index} of {len(self.all)}" for index, each in enumerate(made)}
            )
        return result

    def label(self, value: Any) -> str:
        """The same in two runs, for what stands in the same place in both."""
        if not isinstance(value, Tensor):
            return str(value)
        first = f"input of {len(self.all)}" if isinstance(value, FakeTensor) else f"tensor {id(value)}"
        return str(self.labels.setdefault(value, first))

    def first_difference(self, other: "Operations") -> Place | None:

        pairs = zip(self.all, other.all, strict=False)
        return next((one.place for one, two in pairs if (one.name, one.sums) != (two.name, two.sums)), None)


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
