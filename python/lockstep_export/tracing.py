"""Records a ModelFunction as a graph of operators whose batch has symbolic sizes."""

import itertools
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes as shapes
from torch.fx.experimental.proxy_tensor import make_fx

from . import patches
from .branches import WAY_ROUND, Recorded, Replayed
from .determinism import deterministic
from .draws import Order, TracedDraws
from .errors import ExportError, at, first_line, place_of
from .function import ModelFunction, Results
from .graphs import drop_unchanged_buffers, drop_unused, relax_views
from .inputs import Input
from .rewrites import Kernels, OpenSlices
from .size_branches import RowBranches
from .watching import Operation, Operations

DEPENDS_ON_VALUES = (
    shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


@dataclass(frozen=True)
class Trace:
    """The graph returns the outputs, then the gradients and the buffers that are named here."""

    graph: fx.GraphModule
    shape_env: shapes.ShapeEnv
    batch: list[Tensor]
    outputs: list[str]
    gradients: list[str]
    buffers: list[str]
    draw_orders: list[Order]


def trace(function: ModelFunction) -> Trace:
    function.reset()
    with Recorded() as branches:
        function.plain(function.example)
    # Told that they are being compiled, libraries avoid more that cannot be traced. Some then call operators
    # that exist only in Python, so that comes last.
    ways = itertools.product((False, True), sorted({False, any(branches.full_selections.values())}))
    for as_compiler, trust_selections in ways:
        try:
            with patches.announced_compilation() if as_compiler else nullcontext():
                return record_for_any_rows(function, branches, trust_selections)
        except ExportError:
            raise
        except Exception as error:  # noqa: BLE001
            failure = error
    raise ExportError(explain(failure)) from failure


def record_for_any_rows(function: ModelFunction, branches: Recorded, trust_selections: bool) -> Trace:
    def attempt(rows: RowBranches) -> tuple[Trace, list[Operation]]:
        watcher = Operations(with_sums=False)
        return record(function, Replayed(branches, trust_selections), rows, watcher), watcher.all

    rows = RowBranches()
    while True:
        traced, operations = attempt(rows)
        idle = set()
        for place in dict.fromkeys(rows.limiting):
            # The other way may well raise.
            with suppress(Exception):
                if attempt(RowBranches(rows.open, place))[1] == operations:
                    idle.add(place)
        if not idle:
            return traced
        rows = RowBranches(rows.open | idle)


def record(function: ModelFunction, branches: Replayed, rows: RowBranches, watcher: Operations) -> Trace:
    function.reset()
    function.seed(0)
    shape_env = shapes.ShapeEnv(duck_shape=False)
    mode = fake_tensor.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    weights = [mode.from_tensor(each, static_shapes=True) for each in function.inputs([])]
    batch = [symbolic(mode, index, each) for index, each in enumerate(function.call.inputs)]
    recorded: list[Results] = []
    draws = TracedDraws()

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        with Kernels(), OpenSlices(), draws, branches, watcher:
            recorded.append(function.functional(*tensors))
        return recorded[0].flat()

    try:
        with (
            mode,
            enable_python_dispatcher(),
            # The kind of attention is chosen here, and that of cuDNN would ignore the switch later.
            deterministic(True) if function.device.type == "cuda" else nullcontext(),
            rows.deciding(batch),
            patches.symbolic_len(),
            patches.general_kernels(),
            patches.scripts_as_python(),
            patches.scans_as_loops(),
        ):
            graph = make_fx(flat)(*weights, *batch)
    finally:
        function.reset()
    branches.settle(graph, function)
    changed = drop_unchanged_buffers(graph.graph, function)
    drop_unused(graph.graph)
    relax_views(graph.graph)
    graph.recompile()
    return Trace(
        graph, shape_env, batch, list(recorded[0].outputs), list(recorded[0].gradients), changed, draws.orders
    )


def symbolic(mode: fake_tensor.FakeTensorMode, index: int, given: Input) -> Any:
    kinds = [
        shapes.DimDynamic.STATIC if axis in given.fixed else shapes.DimDynamic.DYNAMIC
        for axis in range(given.example.dim())
    ]
    context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=kinds)
    return mode.from_tensor(
        given.example.clone(), source=LocalSource(f"input{index}"), symbolic_context=context
    )


def explain(error: Exception) -> str:
    place = at(place_of(error))
    # The second is a tensor where a function wants a number.
    if isinstance(error, DEPENDS_ON_VALUES) or (isinstance(error, TypeError) and "FakeTensor" in str(error)):
        return (
            f"the model cannot be traced{place}: what it does depends on a tensor's values, and {WAY_ROUND}"
        )
    return (
        f"the model runs, but cannot be traced{place}: {first_line(error)}. Only PyTorch's operators can be "
        "traced, not NumPy or other libraries, so do that work on the data beforehand; if the trouble is a "
        "size, try fixed=True"
    )
