"""The sizes for which a compiled graph is right. Nothing in the graph checks them, so C++ must."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor

from .errors import ExportError
from .inputs import Input
from .rules import distinct, excludes_only_tiny, text_of
from .tracing import Trace

# The operators that C++ evaluates, by the names of their classes in SymPy and PyTorch.
OPERATORS = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Min": "min",
    "Max": "max",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "And": "min",
    "Or": "max",
}


class Sizes:
    """Made after compiling, since the compiler adds assumptions of its own."""

    def __init__(self, trace: Trace, inputs: list[Input]) -> None:
        env = trace.shape_env
        self.inputs = inputs
        self.shapes = [
            [
                sympy.Integer(size) if isinstance(size, int) else env.replace(size.node.expr)
                for size in each.shape
            ]
            for each in trace.batch
        ]
        self.find_symbols()
        assumed = [guard.expr for guard in (*env.guards, *env.deferred_runtime_asserts.get(None, []))]
        for symbol in self.axes:
            bounds = env.var_to_range[symbol]
            assumed += [
                symbol >= bounds.lower,
                *([symbol <= bounds.upper] if bounds.upper.is_Integer else []),
            ]
        conditions = distinct([env.replace(each) for each in assumed])

        equal = self.equal_symbols(conditions)
        self.shapes = [[size.xreplace(equal) for size in shape] for shape in self.shapes]
        self.find_symbols()
        conditions = distinct([each.xreplace(equal) for each in conditions])
        # Whether the smallest sizes work is found by trying them.
        self.conditions = [each for each in conditions if not excludes_only_tiny(each)]
        self.least_traced = {
            symbol: 3 if {symbol >= 3, sympy.Ne(symbol, 2)} & set(conditions) else 2 for symbol in self.axes
        }

    def find_symbols(self) -> None:
        self.axes: dict[Any, tuple[int, int]] = {}  # Where each symbol first stands alone.
        for index, shape in enumerate(self.shapes):
            for axis, size in enumerate(shape):
                if size.is_Symbol:
                    self.axes.setdefault(size, (index, axis))
        self.example_values = {
            symbol: self.inputs[index].example.size(axis) for symbol, (index, axis) in self.axes.items()
        }
        # Sizes that are equal on one axis are tried together: a trace need not know that a mask fits its tokens.
        groups: dict[tuple[int, int], list[Any]] = {}
        for symbol, size in self.example_values.items():
            groups.setdefault((self.axes[symbol][1], size), []).append(symbol)
        self.groups = list(groups.values())

    def equal_symbols(self, conditions: list[Any]) -> dict[Any, Any]:
        """Maps those of a group to its first, where the conditions say in some other way that they are equal."""

        def is_bound(symbol: Any, group: list[Any]) -> bool:
            relating = [
                each
                for each in conditions
                if symbol in each.free_symbols and each.free_symbols & {*group} - {symbol}
            ]
            if self.axes[symbol][1] == 0:
                return bool(relating)
            neighbours = [
                self.example_values | {symbol: self.example_values[symbol] + step} for step in (-1, 1)
            ]
            return not any(all(each.subs(values) for each in relating) for values in neighbours)

        bound = [[symbol for symbol in group if is_bound(symbol, group)] for group in self.groups]
        return {symbol: members[0] for members in bound for symbol in members}

    def require_more_than(self, symbols: list[Any], size: int) -> None:
        self.conditions += [each >= size + 1 for each in symbols]

    def other_batches(self) -> Iterator[tuple[list[Any], int, list[Tensor]]]:
        """The example cut or repeated to sizes that the conditions allow, with the symbols that differ."""
        for symbols in self.groups:
            size = self.example_values[symbols[0]]
            # On a GPU, attention pads a mask unless 8 divides its length.
            aligned = {max(size // 8, 1) * 8} - {size} if self.inputs[0].example.is_cuda else set()
            for candidates in (
                range(size + 1, 2 * size + 1),
                range(size - 1, 2, -1),
                aligned,
                {2} - {size},
                [1],
            ):
                for other in candidates:
                    values = self.example_values | dict.fromkeys(symbols, other)
                    if all(each.subs(values) for each in self.conditions):
                        yield symbols, other, self.resized(values)
                        break

    def resized(self, values: dict[Any, int]) -> list[Tensor]:
        batch = []
        for each, shape in zip(self.inputs, self.shapes, strict=True):
            tensor = each.example
            for axis, size in enumerate(shape):
                positions = torch.arange(int(size.subs(values)), device=tensor.device)
                tensor = tensor.index_select(axis, positions % max(tensor.size(axis), 1))
            batch.append(tensor)
        return batch

    def summary(self) -> str:
        """The shapes, with a letter for each size that varies, and the conditions on those."""
        letters = {symbol: sympy.Symbol(chr(ord("a") + index)) for index, symbol in enumerate(self.axes)}
        shapes = [
            f"{each.name} {[size.xreplace(letters) for size in shape]}"
            for each, shape in zip(self.inputs, self.shapes, strict=True)
        ]
        rules = [text_of(each, letters) for each in self.conditions]
        return ", ".join(shapes) + (f", where {' and '.join(rules)}" if rules else "")

    def as_json(self) -> dict[str, Any]:
        """A size that varies is null. A condition is a tree of lists, each with its operator first."""
        conditions = [{"text": self.text(each), "test": self.tree(each)} for each in self.conditions]
        conditions[:0] = [
            {
                "text": f"{self.name_of(index, axis)} == {self.text(size)}",
                "test": ["==", ["size", index, axis], self.tree(size)],
            }
            for index, shape in enumerate(self.shapes)
            for axis, size in enumerate(shape)
            if not size.is_Integer and self.axes.get(size) != (index, axis)
        ]
        conditions[:0] = [
            {"text": f"{self.name_of(*place)} >= 1", "test": [">=", ["size", *place], 1]}
            for place in self.axes.values()
        ]
        shapes = [[int(size) if size.is_Integer else None for size in shape] for shape in self.shapes]
        return {"shapes": shapes, "conditions": conditions}

    def name_of(self, index: int, axis: int) -> str:
        return f"{self.inputs[index].name}.size({axis})"

    def text(self, expression: Any) -> str:
        return text_of(expression, {each: sympy.Symbol(self.name_of(*at)) for each, at in self.axes.items()})

    def tree(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self.axes:
            return ["size", *self.axes[expression]]
        kind = type(expression).__name__
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            return ["*", *[self.tree(expression.args[0])] * int(expression.args[1])]
        if kind not in OPERATORS:
            raise ExportError(
                f"the graph depends on {self.text(expression)}, which C++ cannot check; name that axis in fixed"
            )
        return [OPERATORS[kind], *map(self.tree, expression.args)]
