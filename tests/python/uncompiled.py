"""The public export, with each traced graph in the place of its compiled code, which takes far longer to make."""

from unittest import mock

import lockstep_export
from lockstep_export.checking import Checker


def interpret(function, trace, threads):
    return None, lambda inputs: trace.graph(*inputs)


def export_uncompiled(model, loss, example, compile=interpret, **options):
    """Returns the graphs by role."""
    with (
        mock.patch.object(lockstep_export, "compile_trace", compile),
        mock.patch.object(lockstep_export, "write_package") as write,
    ):
        lockstep_export.export(model, loss, example, "model.pt2", **options)
    return {graph.function.role: graph for graph in write.call_args.args[1]}


def takes(graph, batch):
    sizes = graph.sizes
    values = {symbol: batch[index].size(axis) for symbol, (index, axis) in sizes.axes.items()}
    shapes = [[size.subs(values) for size in shape] for shape in sizes.shapes]
    return shapes == [list(each.shape) for each in batch] and all(
        each.subs(values) for each in sizes.conditions
    )


def require_right(graph, batch):
    assert takes(graph, batch), f"{[list(each.shape) for each in batch]} does not fit {graph.sizes.summary()}"
    checker = Checker(graph.function, graph.trace, interpret(None, graph.trace, 1)[1])
    graph.function.reset()
    checker.require_match(batch, *checker.plain(batch))
    graph.function.snapshot.restore()
