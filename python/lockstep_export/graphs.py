"""Questions about a traced graph, and the changes that make it ready to compile."""

import operator

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .draws import is_random
from .function import ModelFunction
from .probing import fail_on_changed_parameter

aten = torch.ops.aten
ORDERS = {
    aten.lt.Scalar: operator.lt,
    aten.le.Scalar: operator.le,
    aten.gt.Scalar: operator.gt,
    aten.ge.Scalar: operator.ge,
}
ONLY_SIZES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def storages_of(node: fx.Node) -> set[StorageWeakRef]:
    values = tree_leaves(node.meta.get("val"))
    return {
        StorageWeakRef(each.untyped_storage())
        for each in values
        if isinstance(each, Tensor) and each.layout == torch.strided
    }


def written_by(node: fx.Node) -> set[StorageWeakRef]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return set()
    formals = node.target._schema.arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    written: set[StorageWeakRef] = set()
    for formal in formals:
        # The schemas of some batch norms do not admit that they write their statistics.
        is_statistic = formal.name in ("running_mean", "running_var") and given.get("training")
        if is_statistic or (formal.alias_info and formal.alias_info.is_write):
            written = written.union(
                *(storages_of(each) for each in tree_leaves(given.get(formal.name)) if each)
            )
    return written


def written_storages(graph: fx.Graph) -> set[StorageWeakRef]:
    return set().union(*map(written_by, graph.nodes))


def is_settled_draw(node: fx.Node) -> bool:
    """True for a comparison that every uniform draw answers alike, such as `rand() < 0`."""
    if node.target not in ORDERS or getattr(node.args[0], "target", None) is not aten.rand.default:
        return False
    order, bound = ORDERS[node.target], node.args[1]
    return isinstance(bound, int | float) and bool(order(0, bound) == order(1 - 2**-53, bound))


def nodes_that_vary(graph: fx.Graph, function: ModelFunction) -> set[fx.Node]:
    """Those whose values depend on the batch's, on weights that change, or on chance."""
    placeholders = graph.find_nodes(op="placeholder")
    changed = changed_buffers(graph, function)
    constant = {
        node
        for node, (name, weight) in zip(placeholders, function.weights.items(), strict=False)
        if not weight.requires_grad and name not in changed
    }
    varying: set[fx.Node] = set()
    storages: set[StorageWeakRef] = set()
    for node in graph.nodes:
        if node in constant or node.target in ONLY_SIZES or is_settled_draw(node):
            continue
        is_source = node.op == "placeholder" or is_random(node.target)
        if is_source or any(each in varying or storages_of(each) & storages for each in node.all_input_nodes):
            varying.add(node)
            storages |= storages_of(node) | written_by(node)
    return varying


def changed_buffers(graph: fx.Graph, function: ModelFunction) -> dict[str, fx.Node]:
    """The graph must still return all buffers, after its other results."""
    written = written_storages(graph)
    placeholders = dict(zip(function.weights, graph.find_nodes(op="placeholder"), strict=False))
    for name in function.parameters:
        if storages_of(placeholders[name]) & written:
            fail_on_changed_parameter(name)
    (output,) = graph.find_nodes(op="output")
    nodes = tree_leaves(output.args)
    changed = {}
    for name, node in zip(function.buffers, nodes[len(nodes) - len(function.buffers) :], strict=True):
        (copy,) = placeholders[name].users
        if storages_of(node) != storages_of(copy) or storages_of(node) & written:
            changed[name] = node
    return changed


def drop_unchanged_buffers(graph: fx.Graph, function: ModelFunction) -> list[str]:
    """Returns the names of the others."""
    changed = changed_buffers(graph, function)
    (output,) = graph.find_nodes(op="output")
    nodes = tree_leaves(output.args)
    output.args = ((*nodes[: len(nodes) - len(function.buffers)], *changed.values()),)
    return list(changed)


def drop_unused(graph: fx.Graph) -> None:
    """Such as a cache that nothing reads, whose sizes could still limit the graph's."""
    graph.eliminate_dead_code(
        lambda node: node.is_impure() or is_random(node.target) or bool(written_by(node))
    )


def relax_views(graph: fx.Graph) -> None:
    """Inductor may choose other strides than the trace had, so a view that nothing writes through may copy."""
    pending: set[StorageWeakRef] = set()
    for node in reversed(graph.nodes):
        pending |= written_by(node)
        if node.target in (aten.view.default, aten._unsafe_view.default) and not storages_of(node) & pending:
            node.target = aten.reshape.default
