"""Branches on a tensor's values. The graph takes the example's, where no sound batch can take the other."""

import dis
import operator
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from .errors import ExportError, Place, at, current_place
from .function import ModelFunction
from .graphs import nodes_that_vary
from .watching import Operations

aten = torch.ops.aten
Outcomes = dict[Place | None, list[bool]]
WAY_ROUND = "a graph has one path for all; use torch.where or a mask, or do that work on the data beforehand"


def is_branch(func: Any, args: Any) -> bool:
    if func in (aten._local_scalar_dense.default, aten.is_nonzero.default):
        return bool(args[0].dtype == torch.bool)
    return func in (aten.equal.default, aten.allclose.default)


class Recorded(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Notes the branches of a plain run. With `turned`, it takes the other ones at those places."""

    def __init__(self, turned: Outcomes | None = None) -> None:
        super().__init__()
        self.turned = turned or {}
        self.outcomes: Outcomes = defaultdict(list)
        self.full_selections: dict[Place | None, bool] = {}  # True where nonzero() always took all.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is aten.nonzero.default:
            place = current_place()
            self.full_selections[place] = (
                self.full_selections.get(place, True) and len(result) == args[0].numel()
            )
        if not is_branch(func, args):
            return result
        place = current_place()
        self.outcomes[place].append(result)
        return result != (len(self.outcomes[place]) <= len(self.turned.get(place, ())))


class Replayed(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Gives a trace the recorded branches, and asserts each in the graph."""

    def __init__(self, recorded: Recorded, trust_selections: bool) -> None:
        super().__init__()
        self.recorded = recorded
        self.trust_selections = trust_selections
        self.taken: Counter[Place | None] = Counter()
        self.places: dict[str, Place | None] = {}  # By the assertion's message.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.nonzero.default and self.trust_selections:
            return self.select(args[0])
        place = current_place() if is_branch(func, args) else None
        outcomes = self.recorded.outcomes.get(place, []) if place else []
        if self.taken[place] >= len(outcomes):
            return func(*args, **kwargs)
        outcome = outcomes[self.taken[place]]
        self.taken[place] += 1
        if func is aten.equal.default and args[0].shape != args[1].shape:
            return False
        compare = {aten.equal.default: operator.eq, aten.allclose.default: torch.isclose}.get(
            func, torch.clone
        )
        message = f"{short(place)} takes another branch than it did for the example"
        self.places[message] = place
        aten._assert_async.msg(compare(*args, **kwargs).all() == outcome, message)
        return outcome

    def select(self, mask: Tensor) -> Any:
        """A selection that takes all of the example only guards against bad data, and so is never empty."""
        indices = aten.nonzero.default(mask)
        place = current_place()
        if self.recorded.full_selections.get(place):
            aten._assert_async.msg(
                mask.bool().any(), f"{short(place)} selects nothing, unlike for the example"
            )
            torch._check(indices.size(0) > 0)
        return indices

    def settle(self, graph: fx.GraphModule, function: ModelFunction) -> None:
        """Refuses a branch that data, weights or chance can turn, unless the other way raises or does nothing."""
        if not self.places:
            return
        varying = nodes_that_vary(graph.graph, function)
        assertions = defaultdict(list)
        for node in graph.graph.find_nodes(op="call_function", target=aten._assert_async.msg):
            if node.args[1] in self.places and node.args[0] in varying:
                assertions[self.places[node.args[1]]].append(node)
        for place, nodes in assertions.items():
            other = operations_of(function, {place: self.recorded.outcomes[place]})
            if other is None:
                continue
            taken = operations_of(function, {})
            if taken is None or taken.all != other.all:
                raise ExportError(f"the branch{at(place)} can go either way, and {WAY_ROUND}")
            for node in nodes:
                graph.graph.erase_node(node)


def short(place: Place | None) -> str:
    """Without the folder, which would make the graph's digest depend on the machine."""
    return f"{Path(place.file).name}:{place.line}" if place else "the model"


def operations_of(function: ModelFunction, turned: Outcomes) -> Operations | None:
    """None if the code meets a `raise` or an `assert`, as a check of its arguments does."""
    function.reset()
    operations = Operations()
    try:
        with Recorded(turned), operations:
            function.plain(function.example)
    except ExportError as error:
        frame, _ = list(traceback.walk_tb((error.__cause__ or error).__traceback__))[-1]
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS":
            return None
    return operations
