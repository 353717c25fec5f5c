"""Brings the tracer's conditions on sizes into a plain form."""

import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv

BEYOND_ANY_SIZE = 2**60


def is_named(expression: Any, name: str) -> bool:
    """PyTorch has classes of its own for some of SymPy's functions."""
    return type(expression).__name__ == name


def in_integers(expression: Any) -> Any:
    """Rewrites a size that was rounded from a float, as `math.ceil(n / 2)` and `interpolate` do."""
    exact: dict[str, Callable[..., Any]] = {
        "ToFloat": lambda value: value,
        "FloatTrueDiv": operator.truediv,
        "IntTrueDiv": operator.truediv,
    }

    def rewritten(rounded: Any) -> Any:
        value = rounded.args[0].replace(
            lambda each: type(each).__name__ in exact, lambda each: exact[type(each).__name__](*each.args)
        )
        value = value.xreplace({each: sympy.Rational(each) for each in value.atoms(sympy.Float)})
        above, below = sympy.fraction(sympy.together(value))
        # A factor such as 0.1 is itself rounded, so integers could give another result.
        if not above.is_integer or not below.is_Integer or below > 2**20:
            return rounded
        return FloorDiv(above + (below - 1 if is_named(rounded, "CeilToInt") else 0), below)

    roundings = ("CeilToInt", "FloorToInt", "TruncToInt")
    return expression.replace(lambda each: type(each).__name__ in roundings, rewritten)


def plain(condition: Any) -> Any:
    """`x == min(x, y)` becomes `x <= y`, and a linear condition on one size becomes a bound on it."""
    condition = in_integers(condition)
    if isinstance(condition, sympy.Or | sympy.And):
        return type(condition)(*map(plain, condition.args))
    if not condition.is_Relational:
        return condition
    for one, other in (condition.args, condition.args[::-1]):
        if condition.rel_op == "==" and is_named(other, "Min") and one in other.args:
            return sympy.And(*(plain(one <= each) for each in other.args))
    gap = condition.lhs - condition.rhs
    if len(gap.free_symbols) == 1:
        (size,) = gap.free_symbols
        offset, term = gap.as_coeff_Add()
        slope, rest = term.as_coeff_Mul()
        if rest == size:
            return bound(size, condition.rel_op if slope > 0 else condition.reversed.rel_op, -offset / slope)
    return condition.canonical


def bound(size: Any, relation: str, limit: Any) -> Any:
    if relation in ("<", "<=") and limit > BEYOND_ANY_SIZE:
        return sympy.true
    if relation in ("<", "<="):
        return size <= (sympy.ceiling(limit) - 1 if relation == "<" else sympy.floor(limit))
    if relation in (">", ">="):
        return size >= (sympy.floor(limit) + 1 if relation == ">" else sympy.ceiling(limit))
    return sympy.Rel(size, limit, relation)


def distinct(conditions: list[Any]) -> list[Any]:
    """In plain form, without those that always hold or that repeat another."""
    parts = dict.fromkeys(
        part for each in conditions for part in sympy.And.make_args(plain(sympy.sympify(each)))
    )
    return [
        each
        for each in parts
        if each.free_symbols and not (isinstance(each, sympy.Or) and parts.keys() & each.args)
    ]


def excludes_only_tiny(condition: Any) -> bool:
    """True if it rules out only 1 or 2 for one size. The tracer does that to keep any axis from being 1."""
    if not condition.is_Relational or not condition.lhs.is_Symbol or not condition.rhs.is_Integer:
        return False
    return bool(condition.rhs <= {">=": 3, "!=": 2}.get(condition.rel_op, 0))


def text_of(expression: Any, names: dict[Any, Any]) -> str:
    if expression.is_Relational:
        return f"{text_of(expression.lhs, names)} {expression.rel_op} {text_of(expression.rhs, names)}"
    if isinstance(expression, sympy.Or):
        return f"({' or '.join(text_of(each, names) for each in expression.args)})"
    return str(expression.xreplace(names))
