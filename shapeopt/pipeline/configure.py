"""From options and a model to what the passes work with."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from shapeopt import passes, targets  # noqa: F401 (importing them registers their rules)
from shapeopt.emit.spell import spell
from shapeopt.errors import BadInput
from shapeopt.formats.export import standalone
from shapeopt.formats.lift.graphs import lift
from shapeopt.formats.lift.statements import opset_versions
from shapeopt.formats.model import Model
from shapeopt.formats.walk import all_nodes
from shapeopt.ir.args import Node
from shapeopt.ir.graph import Graph
from shapeopt.ir.steps import Dialect
from shapeopt.ir.target import TARGETS, Target
from shapeopt.ir.tensor import Array
from shapeopt.ir.uop import Arena, UOp
from shapeopt.rewrite import stages
from shapeopt.rewrite.driver import Limits, Rewriter
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.registry import RULES, Rule
from shapeopt.rewrite.trace import Site

FOLD_SHARE = 0.015


def lift_model(
    model: Model, options: RewriteOptions, limit: int | None = None, left_out: frozenset[Site] = frozenset()
) -> tuple[Graph, Rewriter]:
    """The graph of `model`, and a rewriter that has folded its sizes and is ready for the rest."""
    weights = sum(tensor.nbytes for tensor in set(model.weights.values()))
    growth = int(FOLD_SHARE * weights) if options.max_fold_size is None else options.max_fold_size
    limits = Limits(growth, limit, options.max_rank, frozenset(options.forbid_ops), left_out)
    start = partial(Rewriter, _arena(model, options), _chosen_rules(options), limits)
    return lift(model, start, stages.fold, options.keep_tensors, options.trust_dim_names)


def _target(options: RewriteOptions) -> Target:
    if options.target not in TARGETS:
        raise BadInput(f"unknown target {options.target!r}; choose from {', '.join(TARGETS)}")
    target = replace(TARGETS[options.target], contrib=options.contrib)
    if target.contrib and not target.onnxruntime:
        raise BadInput("--contrib adds operators that only onnxruntime has, so it cannot go with --target portable")
    given = {
        "ratio": options.split_ratio,
        "divisors": options.split_divisors,
        "largest_intermediate": options.split_max_intermediate,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return replace(target, splitting=replace(target.splitting, **changes)) if target.splitting else target


def _arena(model: Model, options: RewriteOptions) -> Arena:
    def evaluate(u: UOp) -> list[Array] | None:
        from shapeopt.runtime.evaluate import evaluate  # most models need no runtime, which is slow to import

        results = [u]
        if isinstance(u.arg, Node):
            results = [result for result, type in zip(arena.node(u.arg, u.src), u.arg.outputs) if type]
        return evaluate(standalone(spell(Graph((), tuple(results)), arena), model))

    target, opset = _target(options), opset_versions(model.proto).get("", 0)
    reshapes = (node for node in all_nodes(model.proto.graph) if node.op_type == "Reshape")
    allowzero = opset >= 14 and (target.onnxruntime or any(a.i for node in reshapes for a in node.attribute))
    arena = Arena(Dialect(opset, allowzero), target, evaluate)
    arena.finite_inputs = not options.exact
    return arena


def _chosen_rules(options: RewriteOptions) -> Callable[[Rule[Any]], bool]:
    names = {*RULES, *(rule.stage for rule in RULES.values())}
    for name in set(options.skip) - names:
        hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, names, 1))
        raise BadInput(f"--skip: there is no rule {name!r}{hint}")
    return lambda rule: (rule.exact or not options.exact) and {rule.name, rule.stage}.isdisjoint(options.skip)
