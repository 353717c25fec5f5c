"""Compiles a traced graph with AOTInductor, and checks it against eager PyTorch."""

import ctypes
import ctypes.util
import hashlib
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.package import package_aoti

from .checking import Checker
from .errors import ExportError
from .function import ModelFunction
from .sizes import Sizes
from .tracing import Trace, is_fixed, trace


@dataclass(frozen=True)
class CompiledGraph:
    files: Any
    description: dict[str, Any]


def compile_graph(function: ModelFunction, fixed: bool | Collection[int], threads: int) -> CompiledGraph:
    # The tracer takes a size of 1 for a constant.
    example = [
        torch.cat([each, each]) if each.shape[:1] == (1,) and not is_fixed(fixed, 0, each.dim()) else each
        for each in function.example
    ]
    checker = Checker(function, example)
    traced = trace(function, example, fixed)
    digest = hashlib.sha256(f"{traced.graph.code} {threads}".encode()).hexdigest()[:16]
    with (
        compiler_settings(function.device, threads),
        sums_of_any_length(traced),
        tempfile.NamedTemporaryFile(suffix=".pt2") as package,
    ):
        try:
            files = torch._inductor.aot_compile(traced.graph, tuple(function.inputs(example)))
        except Exception as error:
            raise ExportError(f"AOTInductor cannot compile the traced model: {error}") from error
        package_aoti(package.name, files)
        compiled = torch._C._aoti.AOTIModelPackageLoader(
            package.name, "model", True, 1, function.device_index
        )
    sizes = Sizes(traced, example)
    if (
        function.training
        and example[0].dim()
        and not is_fixed(fixed, 0, example[0].dim())
        and sizes.shapes[0][0].is_Integer
    ):
        warnings.warn(
            f"the graph takes only micro-batches of {len(example[0])}, since the code makes a plain number of that size, as int() or "
            "a loop does; change that, or name axis 0 in fixed and make all micro-batches full",
            stacklevel=4,
        )
    checker.check(compiled.run, traced, sizes)
    counts = {"outputs": traced.outputs, "gradients": traced.gradients, "buffers": traced.buffers}
    return CompiledGraph(files, {"digest": digest, **counts, **sizes.as_json()})


@contextmanager
def convolutions_of_any_batch() -> Iterator[None]:
    """PyTorch picks a kernel by the batch size, and ties the graph to it. Up to 2D, all give the same strides."""
    select = torch._C._select_conv_backend

    def select_freely(*arguments: Any, **options: Any) -> Any:
        images = arguments[0] if arguments else options["input"]
        shape_env = images.fake_mode.shape_env if hasattr(images, "fake_mode") and images.dim() <= 4 else None
        with shape_env.suppress_guards() if shape_env else nullcontext():
            return select(*arguments, **options)

    with mock.patch.object(torch._C, "_select_conv_backend", select_freely):
        yield


@contextmanager
def sums_of_any_length(traced: Trace) -> Iterator[None]:
    """Inductor picks one of two ways to sum by the example's size. Either is right, so that limits no size."""
    choose = CppKernel.need_use_acc_helper

    def choose_freely(*arguments: Any) -> bool:
        with traced.shape_env.suppress_guards():
            return bool(choose(*arguments))

    with mock.patch.object(CppKernel, "need_use_acc_helper", choose_freely):
        yield


@contextmanager
def compiler_settings(device: torch.device, threads: int) -> Iterator[None]:
    settings = {
        "aot_inductor.package": True,
        "cpp.threads": threads,
        "cpp.vec_isa_ok": torch._inductor.config.cpp.vec_isa_ok is not False,
        "deterministic": True,
        # PyTorch's own random operators in their own order and layout, so that dropout has eager mode's masks.
        "fallback_random": True,
        "layout_optimization": False,
        "reorder_for_locality": False,
        "reorder_for_peak_memory": False,
    }
    # Where Sleef is a library of its own, as in conda-forge, vector kernels cannot be loaded without this, and
    # Inductor's probe for them fails. The check of the result takes the probe's place.
    if sleef := ctypes.util.find_library("sleef"):
        ctypes.CDLL(sleef, ctypes.RTLD_GLOBAL)
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    # Or threads would add into one gradient in any order.
    torch.use_deterministic_algorithms(device.type != "cpu" or threads > 1)
    try:
        with torch._inductor.config.patch(settings):
            if device.type == "cpu" and not pick_vec_isa():
                warnings.warn(
                    "Inductor uses no vector instructions here, so the model will be slower than eager "
                    "PyTorch; unset ATEN_CPU_CAPABILITY and TORCHINDUCTOR_VEC_ISA_OK, if they are set",
                    stacklevel=2,
                )
            yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
