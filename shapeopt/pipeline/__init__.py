"""The passes, in order, and again on their result until it stays as it is."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import ChainMap, Counter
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
from shapeopt.pipeline.memory import loaded_bytes, room_for
from shapeopt.pipeline.older_opset import at_opset
from shapeopt.pipeline.seal import is_sealed, sealed
from shapeopt.report.data import Deployment
from shapeopt.rewrite import stages
from shapeopt.rewrite.choices import UNCHANGED, Choice, Gain, Pick, affordable
from shapeopt.rewrite.driver import Rewriter
from shapeopt.rewrite.growth import allowance
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.registry import RULES
from shapeopt.rewrite.trace import Site, Trace

MOST_ROUNDS = 32  # of the stages, within a run
MOST_RUNS = 16
WORTH_MORE_MEMORY = 1.1  # how much more `--deploy` must be able to gain, to ask for it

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
    picks: Picks  # those that were given, or that `--deploy` chose
    deployment: Deployment | None
    was_final: bool  # the model that was given is a result of `--deploy` or `--tune`, and is left as it is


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
    include those that rules expect to lose, and `options.deploy` chooses none.
    """
    deployment = None
    if was_final := is_sealed(model, options):
        runs = [replace(_run(model, options, 0, left_out, None), model=model, origins={})]
    elif options.deploy and picks is None:
        runs, picks, deployment = _deployed(model, options, left_out)
    else:
        runs = _tiled(_within_allowance(model, replace(options, deploy=False), left_out, picks), left_out, picks)
    if limit is not None:
        fired = [0, *accumulate(len(run.rewriter.trace.firings) for run in runs[:-1])]
        last = max(bisect_left(fired, limit) - 1, 0)
        run, context = runs[last], runs[last].rewriter.context
        runs[last:] = [_run(run.given, run.options, limit - fired[last], left_out, context.picks, tiles=context.tiles)]
    traces, result = [run.rewriter.trace for run in runs], runs[-1].model
    return Rewritten(
        sealed(result, options) if _changed(runs) else result,
        runs[0].before,
        runs[-1].after,
        Trace([f for t in traces for f in t.firings], traces[-1].refusals, [cap for t in traces for cap in t.caps]),
        _choices(runs),
        result is model or same_model(model, result),
        runs[-1].origins,
        reduce(_traced_back, (run.origins for run in runs[:-1]), {}),
        picks,
        deployment,
        was_final,
    )


def _choices(runs: list[_Run]) -> dict[str, Choice]:
    """Each as it was first met. Those of the `tile` stage count only on the last graph."""
    met, last = ChainMap(*(run.rewriter.chooser.choices for run in runs)), runs[-1].rewriter.chooser.choices
    early = {key: choice for key, choice in met.items() if not _waits(choice.rule)}
    return early | {key: choice for key, choice in last.items() if _waits(choice.rule)}


def _changed(runs: list[_Run]) -> dict[str, Choice]:
    met = (item for run in runs for item in run.rewriter.chooser.choices.items())
    return {key: choice for key, choice in met if choice.picked != choice.default}


def _waits(rule: str) -> bool:
    return RULES[rule].stage == stages.tile.name


def _tiled(runs: list[_Run], left_out: frozenset[Site], picks: Picks) -> list[_Run]:
    """The last run again, if its `tile` stage has work. No run follows that: it would only respell its many nodes."""
    waiting = ((key, choice) for key, choice in runs[-1].rewriter.chooser.choices.items() if _waits(choice.rule))
    if all((picks or {}).get(key, choice.default) == UNCHANGED for key, choice in waiting):
        return runs
    return [*runs[:-1], _allowed_run(runs[-1].given, runs[-1].options, left_out, picks, tiles=True)]


def _deployed(model: Model, options: RewriteOptions, left_out: frozenset[Site]) -> tuple[list[_Run], Picks, Deployment]:
    """The runs with the alternatives that gain most by their estimates, within the room for constants."""
    lean = _within_allowance(model, options, left_out, None)  # with those that need no room
    most = room = room_for(model, options)
    while True:
        runs, taken = _by_estimate(model, options, left_out, lean, room)
        extra = loaded_bytes(runs[-1].after) - loaded_bytes(lean[-1].after)
        if extra <= most:
            break
        room = math.floor(_total(taken).extra_bytes) - (extra - most)  # the estimates leave out small constants
    unlimited = _total(affordable(_gains(lean), math.inf))
    is_short = unlimited.extra_bytes > most and unlimited.time > WORTH_MORE_MEMORY * _total(taken).time
    changed = _changed(runs)
    picks, rules = {key: each.picked for key, each in changed.items()}, Counter(each.rule for each in changed.values())
    return runs, picks, Deployment(dict(rules), extra, round(unlimited.extra_bytes) * is_short)


def _by_estimate(
    model: Model, options: RewriteOptions, left_out: frozenset[Site], runs: list[_Run], room: int
) -> tuple[list[_Run], dict[Pick, Gain]]:
    """A pick may uncover sites or take them away, so those of the `tile` stage are settled last."""
    taken: dict[Pick, Gain] = {}
    while True:
        choices, settled = _choices(runs), dict(taken.keys())
        gains = {pick: gain for pick, gain in _gains(runs).items() if pick.key not in settled}
        chosen = affordable(gains, room - _total(taken).extra_bytes)
        if not (early := {pick: gain for pick, gain in chosen.items() if not _waits(choices[pick.key].rule)}):
            taken |= chosen
            return _tiled(runs, left_out, dict(taken.keys()) or None), taken
        taken |= early
        runs = _within_allowance(model, options, left_out, dict(taken.keys()))


def _gains(runs: list[_Run]) -> dict[Pick, Gain]:
    undecided = ((key, choice) for key, choice in _choices(runs).items() if choice.picked == choice.default)
    return {Pick(key, name): gain for key, choice in undecided for name, gain in choice.for_deploy.items()}


def _total(gains: Mapping[Pick, Gain]) -> Gain:
    return Gain.total(gains.values())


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
        options = replace(options, skip=[*options.skip, *(site.rule for site in left_out if not _waits(site.rule))])
    run.rewriter.trace.note_cap(f"{MOST_RUNS} runs on its own result")
    return runs


def _allowed_run(
    given: Model, options: RewriteOptions, left_out: frozenset[Site], picks: Picks, *, tiles: bool = False
) -> _Run:
    run = _run(given, options, None, left_out, picks, tiles=tiles)
    if options.forbid_ops and (_op_types(run.model) - _op_types(given)).intersection(options.forbid_ops):
        # It is there to build a size. Then the sizes stay as they are, and no rewrite may need a new one.
        return _run(given, replace(options, skip=[*options.skip, READ_SIZES]), None, left_out, picks, tiles=tiles)
    return run


def _op_types(model: Model) -> set[str]:
    return {node.op_type for node in all_nodes(inline_functions(model).proto.graph)}


def _run(
    given: Model,
    options: RewriteOptions,
    limit: int | None,
    left_out: frozenset[Site],
    picks: Picks,
    *,
    tiles: bool = False,
) -> _Run:
    model = inline_functions(given)
    if options.opset is not None:
        model = at_opset(model, options.opset, options.keep_tensors)
    lifted, rewriter = lift_model(model, options, limit, left_out, picks, tiles=tiles)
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
            graph = rewriter.run(stage, tidy := rewriter.exhaust((stages.fold, stages.simplify), graph))
            if stage is stages.recognize and graph is not tidy and graph.has_bodies:
                break  # the next loop of a stack of cells is recognized before `layout` takes it apart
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
