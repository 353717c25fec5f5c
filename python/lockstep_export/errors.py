"""The exporter's one exception, and the places in the user's code that its messages name."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import numpy
import torch

INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
FRAMEWORKS = tuple(f"{Path(file).parent}/" for file in (torch.__file__, numpy.__file__, __file__))


class ExportError(Exception):
    """The model cannot be exported. The message gives the cause and the fix."""


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f", `{text}`" if text else "")


def is_model_code(file: str) -> bool:
    """True for the user's files and for model libraries; false for PyTorch, NumPy, Python and the exporter."""
    return not file.startswith(FRAMEWORKS) and (file.startswith(INSTALLED) or not file.startswith(STANDARD))


def innermost(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    places = (Place(frame.f_code.co_filename, line) for frame, line in frames)
    return next((each for each in places if is_model_code(each.file)), None)


def current_place() -> Place | None:
    return innermost(traceback.walk_stack(sys._getframe()))


def place_of(error: BaseException) -> Place | None:
    return innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def at(place: Place | None) -> str:
    return f" at {place}" if place else ""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
