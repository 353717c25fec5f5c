"""Checks that the reference names every public header and name, each member beside its type, and that tests use them."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cxxheaderparser.simple import parse_string

TOP = Path(__file__).resolve().parents[2]
INCLUDE = TOP / "include/lockstep"
# What every saveable struct and every range has.
CONVENTIONAL = {"fields", "version", "begin", "end"}


def name_of(declaration: Any) -> str:
    return str(declaration.segments[-1].name)


def types_in(scope: Any, outer: str = "") -> Iterator[tuple[str, set[str]]]:
    """Each public class and enum, under its outermost name, with its public members."""
    for enum in scope.enums:
        if enum.access in (None, "public"):
            yield outer or name_of(enum.typename), {value.name for value in enum.values}
    for each in scope.classes:
        if each.class_decl.access not in (None, "public"):
            continue
        name = outer or name_of(each.class_decl.typename)
        members = {field.name for field in each.fields if field.access == "public"}
        members |= {
            name_of(method.name)
            for method in each.methods
            if method.access == "public" and not (method.constructor or method.destructor or method.operator)
        }
        yield name, members - CONVENTIONAL
        # A State's fields are a stored format, and an Iterator's members are the language's.
        nested = [inner for inner in each.classes if name_of(inner.class_decl.typename) in ("Step", "Place")]
        each.classes = nested
        yield from types_in(each, name)


def public_names(header: Path) -> Iterator[tuple[str, set[str]]]:
    code = re.sub(r"^#.*", "", header.read_text(), flags=re.MULTILINE)
    scope = parse_string(code, filename=str(header)).namespace.namespaces.get("lockstep")
    if scope is None:
        return
    yield from types_in(scope)
    named = [each.name for each in scope.functions] + [each.name for each in scope.variables]
    for name in (
        *(name_of(each) for each in named if len(each.segments) == 1),
        *(each.name for each in scope.concepts),
        *(each.alias for each in scope.using_alias),
    ):
        yield name, set()


def quoted_words(text: str) -> set[str]:
    return {word for code in re.findall("`([^`\n]+)`", text) for word in re.findall(r"\w+", code)}


def passages(reference: str) -> Iterator[tuple[set[str], set[str]]]:
    """The names that a piece of the reference is about, and all that it quotes.

    A section is about the names in its heading. A paragraph or a table is about all that it quotes, and so is a table
    that follows a paragraph.
    """
    for section in re.split("^#+ ", reference, flags=re.MULTILINE):
        yield set(re.findall(r"\w+", section.partition("\n")[0])), quoted_words(section)
        blocks = section.split("\n\n")
        for block, following in zip(blocks, [*blocks[1:], ""], strict=True):
            introduced = following if following.startswith("|") and not block.startswith("|") else ""
            yield quoted_words(block), quoted_words(block + introduced)


def faults() -> Iterator[str]:
    reference = "\n".join(page.read_text() for page in sorted(TOP.glob("docs/reference/*.md")))
    pieces = list(passages(reference))
    tests = "\n".join(path.read_text() for path in TOP.glob("tests/**/*.[ch]pp"))
    tested = set(re.findall(r'"[^"\n]*"|//.*|#include.*|(\w+)', tests))
    for header in sorted(INCLUDE.glob("*/*.hpp")):
        if header.name.endswith("_inl.hpp"):
            continue
        path = str(header.relative_to(INCLUDE))
        is_unique = len(list(INCLUDE.glob(f"*/{header.name}"))) == 1
        if path not in reference and not (is_unique and f"`{header.name}`" in reference):
            yield f"the reference does not name {path}"
        for name, members in public_names(header):
            beside = {word for subjects, words in pieces if name in subjects for word in (name, *words)}
            if missing := sorted({name, *members} - beside):
                yield f"{path}: the reference lacks {', '.join(missing)} beside {name}"
            if name not in tested:
                yield f"{path}: no test uses {name}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
