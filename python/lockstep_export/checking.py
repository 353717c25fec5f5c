"""Compares a compiled graph with eager PyTorch, on the example and on smaller parts of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .errors import ExportError
from .function import ModelFunction, Results
from .sizes import Sizes
from .tracing import Trace

Compiled = Callable[[list[Tensor]], list[Tensor]]


def norm(tensor: Tensor) -> float:
    """Of the finite elements."""
    return float(
        torch.linalg.vector_norm(
            tensor.nan_to_num(0, 0, 0), dtype=torch.promote_types(tensor.dtype, torch.float32)
        )
    )


class Checker:
    def __init__(self, function: ModelFunction, example: list[Tensor]) -> None:
        """Runs the model first, so that its own errors come as they are."""
        self.function = function
        self.example = example
        self.expected = self.eager(example)
        if not self.expected.outputs[0].isfinite():
            raise ExportError(
                f"the example's loss is {self.expected.outputs[0]}; give one whose loss is finite"
            )
        # They are to catch a wrong graph, not rounding.
        is_16_bit = function.autocast or any(each.itemsize == 2 for each in function.parameters.values())
        self.tolerance, self.gradient_tolerance = (0.05, 0.25) if is_16_bit else (1e-3, 0.02)

    def eager(self, batch: Sequence[Tensor]) -> Results:
        self.seed()
        return self.function(*self.function.inputs(batch))

    def seed(self) -> None:
        torch.default_generator.manual_seed(0)
        if self.function.device.type == "cuda":
            torch.cuda.default_generators[self.function.device_index].manual_seed(0)

    def check(self, compiled: Compiled, trace: Trace, sizes: Sizes) -> None:
        """Narrows `sizes` where the graph is wrong for a size of 1."""
        self.require_match(compiled, trace, self.example, self.expected)
        for symbol, size, batch in sizes.smaller_batches():
            try:
                expected = self.eager(batch)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                # Such as BatchNorm on one value, or labels that point past a cut.
                expected = None
            if size > 1:
                if expected is not None:
                    self.require_match(compiled, trace, batch, expected)
                continue
            # One sample may have no labels. Along another axis, no loss means that something became empty.
            usable = expected is not None and (sizes.axes[symbol][1] == 0 or expected.outputs[0].isfinite())
            if expected is None or not usable or self.difference(compiled, trace, batch, expected):
                sizes.forbid_one(symbol)

    def require_match(self, compiled: Compiled, trace: Trace, batch: list[Tensor], expected: Results) -> None:
        if difference := self.difference(compiled, trace, batch, expected):
            raise ExportError(
                f"the compiled {'training' if self.function.training else 'evaluation'} graph differs from eager "
                f"PyTorch in {difference}, for inputs of {[list(each.shape) for each in batch]}; look for Python "
                "state that changes between calls, or random numbers that are not PyTorch's"
            )

    def difference(self, compiled: Compiled, trace: Trace, batch: list[Tensor], expected: Results) -> str:
        """Empty if there is none."""
        if list(expected.gradients) != trace.gradients or len(expected.outputs) != trace.outputs:
            return "which parameters it uses, or what it returns"
        # A gradient that is 0 in theory is all rounding.
        floor = 0.01 * max(map(norm, expected.gradients.values()), default=0)
        labels = ["the loss", "the weight", *(f"output {index}" for index in range(2, trace.outputs))]
        wanted = [
            (label, each, self.tolerance, 1e-2) for label, each in zip(labels, expected.outputs, strict=True)
        ]
        wanted += [
            (f"the gradient of {name}", each, self.gradient_tolerance, floor)
            for name, each in expected.gradients.items()
        ]
        wanted += [
            (f"the buffer {name}", expected.buffers[name], self.tolerance, 1e-2) for name in trace.buffers
        ]
        self.seed()
        for (label, right, tolerance, least), found in zip(
            wanted, compiled(self.function.inputs(batch)), strict=True
        ):
            if found.shape != right.shape or found.dtype != right.dtype:
                return f"the shape or dtype of {label}"
            # A tie may fall either way in an argmax.
            if not right.is_floating_point():
                continue
            error = norm(found - right)
            if error > tolerance * max(norm(right), least) or not found.isfinite().equal(right.isfinite()):
                return f"{label}, by {error:.3g} of {norm(right):.3g}"
        return ""
