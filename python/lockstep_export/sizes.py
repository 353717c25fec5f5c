"""The sizes for which a compiled graph is right. Nothing in the graph checks them, so C++ must."""

from collections.abc import Iterator
from typing import Any

import sympy
from torch import Tensor

from .errors import ExportError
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

    def __init__(self, trace: Trace, example: list[Tensor]) -> None:
        env = trace.shape_env
        self.example = example
        self.shapes = [
            [
                sympy.Integer(size) if isinstance(size, int) else env.replace(size.node.expr)
                for size in each.shape
            ]
            for each in trace.batch
        ]
        self.axes: dict[Any, tuple[int, int]] = {}  # Where each symbol first stands alone.
        for index, shape in enumerate(self.shapes):
            for axis, size in enumerate(shape):
                if size.is_Symbol:
                    self.axes.setdefault(size, (index, axis))
        self.example_values = {
            symbol: example[index].size(axis) for symbol, (index, axis) in self.axes.items()
        }

        assumed = [guard.expr for guard in (*env.guards, *env.deferred_runtime_asserts.get(None, []))]
        for symbol in self.axes:
            bounds = env.var_to_range[symbol]
            # The tracer takes 2 as every size's minimum. Whether 1 works is found by trying it.
            if bounds.lower > 2:
                assumed.append(symbol >= bounds.lower)
            if bounds.upper.is_Integer:
                assumed.append(symbol <= bounds.upper)
        self.conditions = [each for each in dict.fromkeys(map(env.replace, assumed)) if each.free_symbols]

    def forbid_one(self, symbol: Any) -> None:
        self.conditions.append(symbol >= 2)

    def smaller_batches(self) -> Iterator[tuple[Any, int, list[Tensor]]]:
        """Parts of the example that the conditions allow, each with the symbol that differs and its value."""
        for symbol, size in self.example_values.items():
            for smaller in dict.fromkeys((size - 1, 1)):
                values = self.example_values | {symbol: smaller}
                if all(each.subs(values) for each in self.conditions):
                    cuts = [tuple(slice(int(size.subs(values))) for size in shape) for shape in self.shapes]
                    yield symbol, smaller, [each[cut] for each, cut in zip(self.example, cuts, strict=True)]

    def as_json(self) -> dict[str, Any]:
        """A size that varies is null. A condition is a tree of lists, each with its operator first."""
        conditions = [{"text": self.text(each), "test": self.tree(each)} for each in self.conditions]
        conditions[:0] = [
            {
                "text": f"{name_of(index, axis)} == {self.text(size)}",
                "test": ["==", ["size", index, axis], self.tree(size)],
            }
            for index, shape in enumerate(self.shapes)
            for axis, size in enumerate(shape)
            if not size.is_Integer and self.axes.get(size) != (index, axis)
        ]
        conditions[:0] = [
            {"text": f"{name_of(*place)} >= 1", "test": [">=", ["size", *place], 1]}
            for place in self.axes.values()
        ]
        shapes = [[int(size) if size.is_Integer else None for size in shape] for shape in self.shapes]
        return {"shapes": shapes, "conditions": conditions}

    def text(self, expression: Any) -> str:
        if expression.is_Relational:
            return f"{self.text(expression.lhs)} {expression.rel_op} {self.text(expression.rhs)}"
        return str(expression.xreplace({each: sympy.Symbol(name_of(*at)) for each, at in self.axes.items()}))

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


def name_of(index: int, axis: int) -> str:
    return f"input{index}.size({axis})"
