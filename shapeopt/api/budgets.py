"""The limits that a pipeline sets on the result."""

from collections.abc import Iterator
from itertools import chain

from shapeopt.api.options import Options
from shapeopt.formats.domains import operator_name
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_graphs, all_nodes
from shapeopt.report.data import Report


def exceeded(options: Options, report: Report, result: Model) -> Iterator[str]:
    """One phrase for each budget that the result is over."""
    assert report.before and report.after
    if options.fail_if_changed and report.status != "unchanged":
        yield f"it can still be optimized ({report.before.nodes:,} nodes to {report.after.nodes:,})"
    if options.max_nodes is not None and report.after.nodes > options.max_nodes:
        yield f"the result has {report.after.nodes:,} nodes, over --max-nodes {options.max_nodes}"
    if options.max_rank is not None:
        rank, name = max(_ranks(result), default=(0, ""))
        if rank > options.max_rank:
            yield f"tensor {name!r} has rank {rank}, over --max-rank {options.max_rank}"
    if options.forbid_ops and (found := _operators(result).intersection(options.forbid_ops)):
        yield f"the result still has {', '.join(sorted(found))}, which --forbid-op forbids"
    for benchmark in report.benchmarks:
        assert benchmark.speedup
        # The whole interval must be over it, so that noise fails no build.
        if options.max_slowdown and 1 / benchmark.speedup.high > options.max_slowdown:
            yield (
                f"the result takes {1 / benchmark.speedup.value:.2f} times as long on {benchmark.provider}, "
                f"over --max-slowdown {options.max_slowdown:g}"
            )


def _ranks(model: Model) -> Iterator[tuple[int, str]]:
    for graph in all_graphs(model.proto.graph):
        yield from (
            (len(v.type.tensor_type.shape.dim), v.name) for v in (*graph.input, *graph.value_info, *graph.output)
        )
        yield from ((len(tensor.dims), tensor.name) for tensor in graph.initializer)


def _operators(model: Model) -> set[str]:
    """Each with and without its domain."""
    nodes = chain(all_nodes(model.proto.graph), *map(all_nodes, model.proto.functions))
    return {name for node in nodes for name in (node.op_type, operator_name(node))}
