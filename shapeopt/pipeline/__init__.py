"""The passes, in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from shapeopt.emit.spell import spell
from shapeopt.formats.export import NodeOrigins, emit
from shapeopt.formats.functions import inline_functions
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.formats.wiring import gains_nothing, is_as_tidy, same_model
from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Node, Pool
from shapeopt.ir.dim import Shape
from shapeopt.ir.graph import Graph
from shapeopt.ir.uop import UOp
from shapeopt.pipeline.configure import READ_SIZES, lift_model
from shapeopt.pipeline.older_opset import at_opset
from shapeopt.rewrite import stages
from shapeopt.rewrite.choices import Choice
from shapeopt.rewrite.driver import Rewriter
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.registry import RULES
from shapeopt.rewrite.trace import Site, Trace

MOST_ROUNDS = 32


@dataclass(frozen=True)
class Rewritten:
    model: Model
    before: Graph  # as it was lifted, with only its size computations folded
    after: Graph  # just before it was spelled out as ONNX nodes
    trace: Trace
    choices: dict[str, Choice]  # by their keys
    is_unchanged: bool  # it has the operators, attributes, wiring and weights of the model that was given
    node_origins: NodeOrigins  # empty if `model` is the one that was given
    interim_origins: NodeOrigins = field(default_factory=dict)  # if it was rewritten twice, those of the first result


def rewrite(
    model: Model,
    options: RewriteOptions,
    limit: int | None = None,
    left_out: frozenset[Site] = frozenset(),
    picks: Mapping[str, str] | None = None,
) -> Rewritten:
    """Optimize a prepared model. With a `limit`, only that many rewrites are made, and none of `left_out` is.

    `picks` names the alternative to take at the choices that have these keys. Unless it is None, the choices
    include those that rules expect to lose.
    """
    result = _rewrite_fully(model, options, limit, left_out, picks)
    if options.forbid_ops and (_op_types(result.model) - _op_types(model)).intersection(options.forbid_ops):
        # It is there to build a size. Then the sizes stay as they are, and no rewrite may need a new one.
        return _rewrite_fully(model, replace(options, skip=[*options.skip, READ_SIZES]), limit, left_out, picks)
    return result


def _op_types(model: Model) -> set[str]:
    return {node.op_type for node in all_nodes(inline_functions(model).proto.graph)}


def _rewrite_fully(
    model: Model, options: RewriteOptions, limit: int | None, left_out: frozenset[Site], picks: Mapping[str, str] | None
) -> Rewritten:
    first = _rewrite_once(model, options, limit, left_out, picks)
    left = None if limit is None else limit - len(first.trace.firings)
    if left_out or left == 0 or not _leaves_work(first):
        return first
    second = _rewrite_once(first.model, options, left, left_out, picks)
    if second.is_unchanged:
        return first
    trace = Trace(
        first.trace.firings + second.trace.firings, second.trace.refusals, first.trace.caps + second.trace.caps
    )
    return replace(
        second,
        before=first.before,
        trace=trace,
        choices=second.choices | first.choices,
        interim_origins=first.node_origins,
        is_unchanged=same_model(model, second.model),
    )


def _leaves_work(result: Rewritten) -> bool:
    """Whether a second run could find more."""
    if any(RULES[firing.rule].uncovers for firing in result.trace.firings):
        return True
    # A new window implies that its image is not empty, and fused attention that its operands agree in their sizes.
    # Only lifting learns that and builds on it.
    return _size_teachers(result.after) > _size_teachers(result.before)


def _size_teachers(graph: Graph) -> int:
    """How many pools, convolutions and fused attentions work on sizes that are not known."""

    def sizes(u: UOp) -> Shape:
        if isinstance(u.arg, Node) and u.arg.op_type in ("Attention", "MultiHeadAttention"):
            return u.src[0].type.shape or ()
        return u.src[0].shape[2:] if isinstance(u.arg, Pool | Conv) else ()

    return sum(dim.static(sizes(u)) is None for each in graph.nested() for u in each.order)


def _rewrite_once(
    given: Model, options: RewriteOptions, limit: int | None, left_out: frozenset[Site], picks: Mapping[str, str] | None
) -> Rewritten:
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
    if limit is None and gains_nothing(given, written) and is_as_tidy(given, written):
        # Rules may have taken apart what a target's rules then put together again, under other names.
        written, origins = given, {}
    is_unchanged = written is given or same_model(given, written)
    return Rewritten(written, lifted, graph, rewriter.trace, rewriter.chooser.choices, is_unchanged, origins)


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
