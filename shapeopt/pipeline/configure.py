"""From options and a model to what the passes work with."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from shapeopt import passes, targets  # noqa: F401 (importing them registers their rules)
from shapeopt.emit import sizes
from shapeopt.emit.spell import spell
from shapeopt.errors import BadInput
from shapeopt.formats.exporting.export import standalone
from shapeopt.formats.lift.graphs import lift
from shapeopt.formats.lift.statements import opset_versions
from shapeopt.formats.model import Model
from shapeopt.formats.profile import size_profile
from shapeopt.formats.walk import all_nodes
from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Arena, UOp
from shapeopt.rewrite import stages
from shapeopt.rewrite.context import Context
from shapeopt.rewrite.driver import Rewriter
from shapeopt.rewrite.growth import allowance
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.registry import RULES, Rule
from shapeopt.rewrite.removed import REMOVED
from shapeopt.rewrite.target import TARGETS, Target
from shapeopt.rewrite.trace import Site

READ_SIZES = "read_sizes"  # without this rule, the model computes its sizes as it did


def lift_model(
    model: Model,
    options: RewriteOptions,
    limit: int | None = None,
    left_out: frozenset[Site] = frozenset(),
    picks: Mapping[str, str] | None = None,
    *,
    tiles: bool = False,
) -> tuple[Graph, Rewriter]:
    """The graph of `model`, and a rewriter that has folded its sizes and is ready for the rest."""
    growth = allowance(model.weight_bytes, options.max_fold_size)
    target, forbidden = _target(options), frozenset(options.forbid_ops)
    may_read_sizes = READ_SIZES not in options.skip or forbidden.isdisjoint(sizes.OPERATORS)
    enabled = _chosen_rules(target, options)
    context = Context(
        target,
        enabled,
        growth,
        limit,
        options.max_rank,
        forbidden,
        may_read_sizes,
        left_out,
        picks,
        options.deploy,
        tiles,
    )
    start = partial(Rewriter, _arena(model, target, options), context)
    profile = size_profile(model.proto.graph, options.test_shapes)
    return lift(model, start, stages.fold, options.keep_tensors, options.trust_dim_names, profile)


def lift_to_edit(model: Model, keep: Sequence[str], skip: Sequence[str] = ()) -> tuple[Graph, Arena]:
    """The graph of `model` with only its sizes folded, to be changed and written back before any other rule runs."""
    graph, rewriter = lift(
        model, editing_start(model, skip), stages.fold, keep, False, size_profile(model.proto.graph, {})
    )
    return graph, rewriter.arena


def editing_start(model: Model, skip: Sequence[str] = ()) -> Callable[[], Rewriter]:
    options = RewriteOptions(target="portable", skip=skip)
    arena = _arena(model, target := _target(options), options)
    arena.keeps_quantize_groups = False
    return partial(Rewriter, arena, Context(target, _chosen_rules(target, options)))


def _target(options: RewriteOptions) -> Target:
    if options.target not in TARGETS:
        raise BadInput(f"unknown target {options.target!r}; choose from {', '.join(sorted(TARGETS))}")
    return TARGETS[options.target](options)


def _arena(model: Model, target: Target, options: RewriteOptions) -> Arena:
    def evaluate(u: UOp) -> list[Array] | None:
        from shapeopt.runtime.evaluate import evaluate  # most models need no runtime, which is slow to import

        results = [u]
        if isinstance(u.arg, Node):
            results = [result for result, type in zip(arena.node(u.arg, u.src), u.arg.outputs) if type]
        return evaluate(standalone(spell(Graph((), tuple(results)), arena), model))

    reshapes = (node for node in all_nodes(model.proto.graph) if node.op_type == "Reshape")
    has_allowzero = any(attribute.i for node in reshapes for attribute in node.attribute)
    arena = Arena(target.dialect(opset_versions(model.proto).get("", 0), has_allowzero), evaluate)
    arena.finite_inputs = not options.exact
    return arena


def _chosen_rules(target: Target, options: RewriteOptions) -> Callable[[Rule], bool]:
    names = {*RULES, *(rule.stage for rule in RULES.values())}
    for name in set(options.skip) - names - REMOVED:
        hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, names, 1))
        raise BadInput(f"--skip: there is no rule {name!r}{hint}")

    def is_chosen(rule: Rule) -> bool:
        is_wanted = (rule.exact or not options.exact) and (options.contrib or not rule.contrib)
        return is_wanted and isinstance(target, rule.target) and {rule.name, rule.stage}.isdisjoint(options.skip)

    return is_chosen
