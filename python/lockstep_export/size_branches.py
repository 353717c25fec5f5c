"""Branches on the number of rows. One whose two ways compute the same need not limit that number."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .errors import Place, is_model_code


class RowBranches:
    """Decides the model's own comparisons of sizes in one trace.

    At the places in `open`, it takes the example's way and records no condition; at `turned`, the other way.
    """

    def __init__(self, open: frozenset[Place] = frozenset(), turned: Place | None = None) -> None:
        self.open = open
        self.turned = turned
        self.limiting: list[Place] = []  # Those that have put a bound on the rows.

    @contextmanager
    def deciding(self, batch: list[Tensor]) -> Iterator[None]:
        sizes = [each.size(0) for each in batch if each.dim()]
        rows = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
        guard = torch.SymBool.__bool__

        def decide(condition: Any) -> bool:
            frame = sys._getframe(1)
            place, node = Place(frame.f_code.co_filename, frame.f_lineno), condition.node
            is_bound = (
                getattr(node.expr, "rel_op", "") in ("<", "<=", ">", ">=") and node.expr.free_symbols <= rows
            )
            if not is_bound or not is_model_code(place.file):
                return bool(guard(condition))
            if place in self.open or place == self.turned:
                return bool(node.hint) != (place == self.turned)
            count = len(node.shape_env.guards)
            outcome = bool(guard(condition))
            self.limiting += [place] * (len(node.shape_env.guards) > count)
            return outcome

        with mock.patch.object(torch.SymBool, "__bool__", decide):
            yield
