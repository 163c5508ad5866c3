"""The passes, in order, and again on their result until it stays as it is."""

from __future__ import annotations

from bisect import bisect_left
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, takewhile

from onnx import ModelProto

from shapeopt.emit.spell import spell
from shapeopt.formats.edits.functions import inline_functions
from shapeopt.formats.exporting.export import NodeOrigins, emit
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.formats.wiring import gains_nothing, same_model
from shapeopt.ir.graph import Graph
from shapeopt.pipeline.configure import READ_SIZES, lift_model
from shapeopt.pipeline.older_opset import at_opset
from shapeopt.rewrite import stages
from shapeopt.rewrite.choices import Choice
from shapeopt.rewrite.driver import Rewriter
from shapeopt.rewrite.growth import allowance
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.trace import Site, Trace

MOST_ROUNDS = 32  # of the stages, within a run
MOST_RUNS = 16

Picks = Mapping[str, str] | None


@dataclass(frozen=True)
class Rewritten:
    model: Model
    before: Graph  # as it was lifted, with only its size computations folded
    after: Graph  # just before it was spelled out as ONNX nodes
    trace: Trace
    choices: dict[str, Choice]  # by their keys
    is_unchanged: bool  # it has the operators, attributes, wiring and weights of the model that was given
    node_origins: NodeOrigins  # in the last run; empty if `model` is the one that was given
    interim_origins: NodeOrigins  # of what the last run read, in the model that was given


@dataclass(frozen=True)
class _Run:
    """One lift, rewrite and emit."""

    given: Model
    options: RewriteOptions
    model: Model
    before: Graph
    after: Graph
    rewriter: Rewriter
    origins: NodeOrigins


def rewrite(
    model: Model,
    options: RewriteOptions,
    limit: int | None = None,
    left_out: frozenset[Site] = frozenset(),
    picks: Picks = None,
) -> Rewritten:
    """Optimize a prepared model until that changes it no more.

    With a `limit`, only the first so many rewrites are made. None of `left_out` is made.
    `picks` names the alternative to take at the choices that have these keys. Unless it is None, the choices
    include those that rules expect to lose.
    """
    runs = _within_allowance(model, options, left_out, picks)
    if limit is not None:
        fired = [0, *accumulate(len(run.rewriter.trace.firings) for run in runs[:-1])]
        last = max(bisect_left(fired, limit) - 1, 0)
        runs[last:] = [_run(runs[last].given, runs[last].options, limit - fired[last], left_out, picks)]
    traces, result = [run.rewriter.trace for run in runs], runs[-1].model
    return Rewritten(
        result,
        runs[0].before,
        runs[-1].after,
        Trace([f for t in traces for f in t.firings], traces[-1].refusals, [cap for t in traces for cap in t.caps]),
        dict(ChainMap(*(run.rewriter.chooser.choices for run in runs))),
        result is model or same_model(model, result),
        runs[-1].origins,
        reduce(_traced_back, (run.origins for run in runs[:-1]), {}),
    )


def _traced_back(earlier: NodeOrigins, later: NodeOrigins) -> NodeOrigins:
    return {
        name: tuple(dict.fromkeys(first for origin in origins for first in earlier.get(origin.name, (origin,))))
        for name, origins in later.items()
    }


def _within_allowance(model: Model, options: RewriteOptions, left_out: frozenset[Site], picks: Picks) -> list[_Run]:
    """Each run has room of its own to grow the constants, as the user's next one would. If together they take too
    much, none gets any: whatever they left for lack of room, that next run would do.
    """
    runs = _until_repeated(model, options, left_out, picks)
    allowed = model.weight_bytes + allowance(model.weight_bytes, options.max_fold_size, runs=2)
    most = max(allowed, runs[0].model.weight_bytes)  # the first may have added small constants, which are free
    if runs[-1].model.weight_bytes <= most:
        return runs
    if picks:  # they may need the room, and matter more than a next run
        return list(takewhile(lambda run: run.model.weight_bytes <= most, runs))
    runs = _until_repeated(model, replace(options, max_fold_size=0), left_out, picks)
    if (lean := runs[-1].model) is not model and len(runs) < MOST_RUNS:  # what is left to fold may fit after all
        runs += [run for run in _within_allowance(lean, options, left_out, picks) if run.model is not lean]
    return runs


def _until_repeated(model: Model, options: RewriteOptions, left_out: frozenset[Site], picks: Picks) -> list[_Run]:
    """The runs that lead to the first model that comes back, be it at once or after a cycle of others.

    Starting from that model, it is again the first to come back, so optimizing the result leaves it as it is.
    """
    runs: list[_Run] = []
    for _ in range(MOST_RUNS):
        runs.append(run := _allowed_run(runs[-1].model if runs else model, options, left_out, picks))
        for index, earlier in enumerate(runs):
            if gains_nothing(earlier.given, run.model):
                return runs[:index] or [replace(run, model=model, origins={})]
        # A site has other names in the next run, where only its rule can be told.
        options = replace(options, skip=[*options.skip, *(site.rule for site in left_out)])
    run.rewriter.trace.note_cap(f"{MOST_RUNS} runs on its own result")
    return runs


def _allowed_run(given: Model, options: RewriteOptions, left_out: frozenset[Site], picks: Picks) -> _Run:
    run = _run(given, options, None, left_out, picks)
    if options.forbid_ops and (_op_types(run.model) - _op_types(given)).intersection(options.forbid_ops):
        # It is there to build a size. Then the sizes stay as they are, and no rewrite may need a new one.
        return _run(given, replace(options, skip=[*options.skip, READ_SIZES]), None, left_out, picks)
    return run


def _op_types(model: Model) -> set[str]:
    return {node.op_type for node in all_nodes(inline_functions(model).proto.graph)}


def _run(given: Model, options: RewriteOptions, limit: int | None, left_out: frozenset[Site], picks: Picks) -> _Run:
    model = inline_functions(given)
    if options.opset is not None:
        model = at_opset(model, options.opset, options.keep_tensors)
    lifted, rewriter = lift_model(model, options, limit, left_out, picks)
    graph = _for_target(rewriter, _portable(rewriter, rewriter.run(stages.share, lifted)))
    graph = rewriter.run(stages.share, graph)
    origins: NodeOrigins = {}
    written = emit(spell(graph, rewriter.arena, rewriter.claim), model, options.keep_tensors, origins)
    if options.contrib:
        _import_contrib(written.proto)
    return _Run(given, options, written, lifted, graph, rewriter, origins)


def _portable(rewriter: Rewriter, graph: Graph) -> Graph:
    """What is good for every target, to its fixed point."""
    for _ in range(MOST_ROUNDS):
        before = graph
        for stage in (stages.recognize, stages.algebra, stages.layout):
            graph = rewriter.run(stage, rewriter.exhaust((stages.fold, stages.simplify), graph))
        if graph is before:
            return graph
    rewriter.trace.note_cap(f"{MOST_ROUNDS} rounds of the portable stages")
    return graph


def _for_target(rewriter: Rewriter, graph: Graph) -> Graph:
    """`specialize` leaves constants to fold and views to cancel. Nothing follows the later stages."""
    for _ in range(MOST_ROUNDS):
        if (specialized := rewriter.run(stages.specialize, graph)) is graph:
            break
        graph = rewriter.exhaust((stages.fold, stages.simplify, stages.layout), specialized)
    else:
        rewriter.trace.note_cap(f"{MOST_ROUNDS} rounds of specialize")
    return rewriter.exhaust((stages.fuse,), rewriter.run(stages.tile, rewriter.run(stages.lower, graph)))


def _import_contrib(model: ModelProto) -> None:
    is_used = any(node.domain == "com.microsoft" for node in all_nodes(model.graph))
    if is_used and all(entry.domain != "com.microsoft" for entry in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
