"""Compiles a traced graph with AOTInductor."""

import ctypes
import ctypes.util
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch._inductor.config
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.package import package_aoti

from . import patches
from .checking import Compiled
from .determinism import deterministic
from .errors import ExportError, first_line
from .function import ModelFunction
from .tracing import Trace
from .tuning import tuned


def compile_trace(function: ModelFunction, trace: Trace, threads: int) -> tuple[Any, Compiled]:
    """Returns the files for a package, and their code as a function."""
    with (
        compiler_settings(function.device, threads),
        tuned(trace.graph) if function.device.type == "cpu" else nullcontext(),
        patches.slices_by_example(),
        patches.sums_of_any_length(trace.shape_env),
        patches.masks_of_any_length(),
        patches.device_of_the_loader(),
        tempfile.NamedTemporaryFile(suffix=".pt2") as package,
    ):
        try:
            files = aot_compile(trace, tuple(function.inputs(function.example)))
            package_aoti(package.name, files)
            loaded = torch._C._aoti.AOTIModelPackageLoader(
                package.name, "model", True, 1, function.device_index
            )
        except Exception as error:
            raise ExportError(
                f"AOTInductor cannot compile the {function.role} graph: {first_line(error)}. It needs a C++ "
                "compiler; if that works, try fixed=True, or replace the operator that it names"
            ) from error
    return files, loaded.run


def aot_compile(trace: Trace, inputs: tuple[torch.Tensor, ...]) -> Any:
    """Where Inductor cannot do without the example's sizes, what it assumes of them joins the graph's rules."""
    with suppress(Exception), patches.general_kernels():
        return torch._inductor.aot_compile(trace.graph, inputs)
    return torch._inductor.aot_compile(trace.graph, inputs)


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
    # Without the switch, threads would add into one gradient in any order.
    with deterministic(device.type != "cpu" or threads > 1), torch._inductor.config.patch(settings):
        if device.type == "cpu" and not pick_vec_isa():
            warnings.warn(
                "Inductor uses no vector instructions here, so the model will be slower than eager "
                "PyTorch; unset ATEN_CPU_CAPABILITY and TORCHINDUCTOR_VEC_ISA_OK, if they are set",
                stacklevel=2,
            )
        yield
