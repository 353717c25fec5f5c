"""The Python state that a model and its loss can reach, so that changes to it are seen and undone."""

import argparse
import functools
import inspect
import numbers
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .errors import INSTALLED, STANDARD

# Anything larger is taken for data, and is not followed.
MOST_ITEMS = 1000
MOST_ELEMENTS = 1 << 24

Contents = dict[Any, Any]


@dataclass(frozen=True)
class Holder:
    """Something that can change: an object's attributes, a container, a variable or a random generator."""

    label: str  # With {} for a key.
    read: Callable[[], Contents]
    write: Callable[[Contents], object]
    is_generator: bool = False

    def name(self, key: Any) -> str:
        return self.label.replace("{}", str(key))


def is_number(value: Any) -> bool:
    """Bytes stand for the state of a generator or an array."""
    return isinstance(value, numbers.Number | numpy.generic | bytes)


def is_same(one: Any, other: Any) -> bool:
    if is_number(one) and is_number(other):
        return repr(one) == repr(other)  # Also for NaN.
    return one is other


def have_same_values(one: Tensor, other: Tensor) -> bool:
    bits = [
        each.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8) for each in (one, other)
    ]
    return one.shape == other.shape and bool(torch.equal(*bits))


def pickled(
    label: str, read: Callable[[], Any], write: Callable[[Any], object], is_generator: bool
) -> Holder:
    return Holder(
        label, lambda: {0: pickle.dumps(read())}, lambda saved: write(pickle.loads(saved[0])), is_generator
    )


def mapping(label: str, held: Any) -> Holder:
    return Holder(label, lambda: dict(dict.items(held)), lambda saved: (held.clear(), held.update(saved)))


def attributes(label: str, owner: Any, names: list[str]) -> Holder:
    def write(saved: Contents) -> None:
        for name, value in saved.items():
            if getattr(owner, name) is not value:
                setattr(owner, name, value)

    return Holder(label, lambda: {name: getattr(owner, name) for name in names}, write)


def is_users(file: str | None) -> bool:
    return not (file or "").startswith((*INSTALLED, *STANDARD))


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and is_users(file))


def names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if inspect.iscode(each)))


def function_holders(function: types.FunctionType) -> Iterator[Holder]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield attributes(name, cell, ["cell_contents"])
    yield attributes(function.__name__ + ".{}", function, ["__defaults__", "__kwdefaults__"])
    yield mapping(function.__name__ + ".{}", vars(function))
    if is_users(code.co_filename):
        scope = function.__globals__
        names = sorted(names_in(code) & scope.keys())
        yield Holder("{}", lambda: {name: scope[name] for name in names}, scope.update)


def holders_of(name: str, value: Any) -> Iterator[Holder]:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield pickled(name, value.getstate, value.setstate, True)
    elif isinstance(value, numpy.random.RandomState):
        yield pickled(name, value.get_state, value.set_state, True)
    elif isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        yield pickled(name, lambda: bits.state, functools.partial(setattr, bits, "state"), True)
    elif isinstance(value, torch.Generator) and value is not torch.default_generator:
        yield pickled(
            name, lambda: value.get_state().numpy(), lambda state: value.set_state(torch.tensor(state)), True
        )
    elif isinstance(value, numpy.ndarray) and value.size <= MOST_ITEMS and value.flags.writeable:
        yield pickled(name, lambda: value, functools.partial(numpy.copyto, value), False)
    elif isinstance(value, Tensor) and value.is_leaf:
        yield attributes(name + ".{}", value, ["requires_grad", "grad", "_backward_hooks"])
    elif isinstance(value, dict) and len(value) <= MOST_ITEMS:
        yield mapping(name + "[{}]", value)
    elif isinstance(value, list | deque | set) and len(value) <= MOST_ITEMS:
        add = value.update if isinstance(value, set) else value.extend
        yield Holder(
            name + "[{}]", lambda: dict(enumerate(value)), lambda saved: (value.clear(), add(saved.values()))
        )
    elif isinstance(value, tuple) and len(value) <= MOST_ITEMS:
        yield Holder(name + "[{}]", lambda: dict(enumerate(value)), id)
    elif isinstance(value, types.FunctionType):
        yield from function_holders(value)
    elif isinstance(value, types.MethodType):
        yield attributes(name, value, ["__self__", "__func__"])
    elif isinstance(value, functools.partial):
        yield attributes(name + ".{}", value, ["func", "args", "keywords"])
    elif isinstance(value, type):
        if is_users_class(value):
            own = [key for key, each in vars(value).items() if is_number(each) or inspect.isfunction(each)]
            yield attributes(value.__name__ + ".{}", value, own)
    elif not isinstance(value, Tensor | types.ModuleType) and isinstance(
        getattr(value, "__dict__", None), dict
    ):
        yield mapping(name + ".{}", vars(value))


def is_foreign(value: Any) -> bool:
    """True for an object of a library, such as a configuration, a noise scheduler or a logger."""
    functions = (types.FunctionType, types.MethodType, functools.partial)
    plain = (nn.Module, Tensor, dict, type, types.SimpleNamespace, argparse.Namespace, *functions)
    return hasattr(value, "__dict__") and not isinstance(value, plain) and not is_users_class(type(value))


class Snapshot:
    """It follows the user's code and objects to any depth, but not from one foreign object to the next."""

    def __init__(self, model: nn.Module, functions: dict[str, Any]) -> None:
        self.holders = [
            pickled("Python's random", random.getstate, random.setstate, True),
            pickled("NumPy's random", numpy.random.get_state, numpy.random.set_state, True),
        ]
        self.tensors: dict[int, tuple[str, Tensor, Tensor]] = {}  # By id: a name, the tensor and its copy.
        weights = {id(each) for each in (*model.parameters(), *model.buffers())}
        waiting = deque((name, each, False) for name, each in model.named_modules(prefix="model"))
        waiting.extend((name, each, False) for name, each in functions.items())
        seen: dict[int, Any] = {}
        while waiting:
            name, value, is_inside_foreign = waiting.popleft()
            if id(value) in seen or (is_inside_foreign and is_foreign(value)):
                continue
            seen[id(value)] = value
            if isinstance(value, Tensor) and (id(value) in weights or is_small(value)):
                self.tensors[id(value)] = name, value, value.detach().to("cpu", copy=True)
            waiting.extend(
                (kind.__name__, kind, False) for kind in type(value).__mro__ if id(kind) not in seen
            )
            is_inside_foreign |= is_foreign(value)
            for holder in holders_of(name, value):
                self.holders.append(holder)
                waiting.extend(
                    (holder.name(key), each, is_inside_foreign) for key, each in holder.read().items()
                )
        self.first = self.contents()

    def contents(self) -> list[Contents]:
        return [each.read() for each in self.holders]

    def changed_numbers(self, before: list[Contents]) -> Iterator[tuple[Holder, Any]]:
        for holder, old, new in zip(self.holders, before, self.contents(), strict=True):
            for key in old.keys() & new.keys():
                if is_number(old[key]) and is_number(new[key]) and not is_same(old[key], new[key]):
                    yield holder, key

    def changed_tensors(self) -> dict[int, str]:
        """By id, the names of those that now hold other values, or were replaced by one that does."""
        changed = {
            key: name
            for key, (name, tensor, copy) in self.tensors.items()
            if not have_same_values(tensor, copy)
        }
        for holder, old, new in zip(self.holders, self.first, self.contents(), strict=True):
            for key, tensor in old.items():
                other = new.get(key)
                is_replaced = isinstance(tensor, Tensor) and isinstance(other, Tensor) and other is not tensor
                if is_replaced and not have_same_values(tensor, other):
                    changed[id(tensor)] = holder.name(key)
        return changed

    def restore(self) -> None:
        for holder, old, new in zip(self.holders, self.first, self.contents(), strict=True):
            if old.keys() != new.keys() or not all(is_same(each, new[key]) for key, each in old.items()):
                holder.write(old)
        for key in self.tensors:
            self.restore_values(key)

    def restore_values(self, key: int) -> None:
        _, tensor, copy = self.tensors[key]
        if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
            tensor.data = copy.to(tensor.device, copy=True)
        elif not have_same_values(tensor, copy):
            tensor.data.copy_(copy)


def is_small(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() <= MOST_ELEMENTS
