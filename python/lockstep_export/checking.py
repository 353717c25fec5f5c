"""Compares a compiled graph with plain PyTorch on the real model, over several seeds, weights and sizes."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .comparing import difference, tolerances
from .draws import DrawsInOrder
from .errors import ExportError, first_line
from .function import ModelFunction, Results
from .rewrites import Kernels
from .sizes import Sizes
from .tracing import Trace

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
SEEDS = 3


class Checker:
    def __init__(self, function: ModelFunction, trace: Trace, compiled: Compiled) -> None:
        self.function = function
        self.trace = trace
        self.compiled = compiled
        self.calls = 0

    def check(self, sizes: Sizes) -> None:
        """Narrows `sizes` where the graph is wrong for the smallest sizes."""
        function = self.function
        function.reset()
        for _ in range(SEEDS):
            self.require_match(function.example, *self.plain(function.example))
            function.move_weights()
        for symbols, size, batch in sizes.other_batches():
            is_traced = all(size >= sizes.least_traced[each] for each in symbols)
            try:
                inputs, expected = self.plain(batch)
            except ExportError:
                # Such as BatchNorm on one value, or labels that point past a cut.
                if not is_traced:
                    sizes.require_more_than(symbols, size)
                continue
            if is_traced:
                self.require_match(batch, inputs, expected)
                continue
            # One sample may have no labels. Along another axis, no loss means that something became empty.
            first = next(iter(expected.outputs.values()))
            usable = sizes.axes[symbols[0]][1] == 0 or not first.isnan().any()
            if not usable or self.difference(inputs, expected):
                sizes.require_more_than(symbols, size)

    def plain(self, batch: list[Tensor]) -> tuple[list[Tensor], Results]:
        """Also returns the graph's inputs for that call. Each call has a seed of its own."""
        self.calls += 1
        inputs = self.function.inputs(batch)
        return inputs, self.function.plain(batch, seed=self.calls)

    def require_match(self, batch: list[Tensor], inputs: list[Tensor], expected: Results) -> None:
        if found := self.difference(inputs, expected):
            shapes = {
                each.name: list(one.shape) for each, one in zip(self.function.call.inputs, batch, strict=True)
            }
            raise ExportError(
                f"the compiled {self.function.role} graph differs from plain PyTorch in {found}, for {shapes}; "
                "look for Python state, for seeds that the code sets, and for sizes that need to be in fixed"
            )

    def difference(self, inputs: list[Tensor], expected: Results) -> str:
        function = self.function
        before = dict(zip(function.weights, inputs, strict=False))
        function.seed(self.calls)
        try:
            flat = iter(self.compiled(list(inputs)))
        except (RuntimeError, IndexError) as error:
            return f"that it fails ({first_line(error)})"
        names = self.trace.outputs, self.trace.gradients, self.trace.buffers
        outputs, gradients, changed = ({name: next(flat) for name in each} for each in names)
        found = Results(
            outputs, gradients, {name: changed.get(name, before[name]) for name in function.buffers}
        )
        first = difference(expected, found, tolerances(function))
        if not first or not self.trace.draw_orders:
            return first
        # Where PyTorch picks another layout or kernel than the trace has, its masks differ, and neither is wrong.
        for name in function.buffers:
            function.model.get_buffer(name).data.copy_(before[name])
        with Kernels(), DrawsInOrder(self.trace.draw_orders):
            expected = function.plain(inputs[len(before) :], seed=self.calls)
        return difference(expected, found, tolerances(function)) and first
