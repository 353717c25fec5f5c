"""Says where the results of two runs differ by more than rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from .function import ModelFunction, Results


class Tolerances(NamedTuple):
    values: float
    gradients: float


def tolerances(function: ModelFunction, same_kernels: bool = False) -> Tolerances:
    if function.autocast or any(each.itemsize == 2 for each in function.parameters.values()):
        return Tolerances(0.01, 0.05) if same_kernels else Tolerances(0.05, 0.25)
    return Tolerances(1e-5, 1e-4) if same_kernels else Tolerances(1e-3, 0.02)


def norm(tensor: Tensor) -> float:
    """Of the finite elements."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=wide))


def difference(expected: Results, found: Results, tolerance: Tolerances) -> str:
    """Empty if there is none."""
    if any(one.keys() != other.keys() for one, other in zip(expected, found, strict=True)):
        return "which parameters it uses, or what it returns"
    # A gradient that is 0 in theory is all rounding.
    floor = 0.01 * max(map(norm, expected.gradients.values()), default=0)
    kinds = [
        ("the output", tolerance.values, 1e-2),
        ("the gradient of", tolerance.gradients, floor),
        ("the buffer", tolerance.values, 1e-2),
    ]
    for (kind, allowed, least), rights, others in zip(kinds, expected, found, strict=True):
        for name, right in rights.items():
            other = others[name]
            if other.shape != right.shape or other.dtype != right.dtype:
                return f"the shape or dtype of {kind} {name}"
            # A tie may fall either way in an argmax.
            if not right.is_floating_point() and not right.is_complex():
                continue
            error = norm(other - right)
            if error > allowed * max(norm(right), least) or not other.isfinite().equal(right.isfinite()):
                return f"{kind} {name}, by {error:.3g} of {norm(right):.3g}"
    return ""
