"""Nodes that a provider leaves to another. Each costs two copies, and keeps a run from being captured as a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort
from onnx import NodeProto

from shapeopt.runtime import isolation, providers, versions
from shapeopt.runtime.dataflow import Dataflow, operands
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine, Refused, Session
from shapeopt.runtime.settings import VerifySettings

Assigned = dict[str, list[tuple[str, str]]]  # the name and the type of each node, by its provider


class _Count(NamedTuple):
    """Nodes without a name cannot always be told from those of their type that compute sizes."""

    certain: Counter[str]  # by type
    most: int


def new_fallback(original: Runnable, candidate: Runnable, engine: Engine, settings: VerifySettings) -> str:
    """The fault, if more of the candidate's nodes fall back. Arithmetic on sizes is left to the CPU on purpose."""
    if engine.provider in (providers.CPU, providers.WASM) or not versions.TELLS_PLACEMENT:
        return ""
    provider, new = providers.short_name(engine.provider), _assigned(candidate, engine, settings)
    others = sorted(new.keys() - {provider})
    if not others or not (old := _assigned(original, engine, settings)):
        return ""
    for places in (["cpu"], sorted({*others, *old} - {provider})):
        after, before = _counted(candidate.flow, new, places).certain, _counted(original.flow, old, places)
        if after.total() > before.most:
            where = " or ".join("the CPU" if place == "cpu" else place for place in places if place in new)
            return (
                f"{after.total():,} of its nodes would fall back to {where}, and {before.most:,} of the original's: "
                f"{provider} leaves {', '.join(sorted(after - before.certain))} ({engine})"
            )
    return ""


def _assigned(runnable: Runnable, engine: Engine, settings: VerifySettings) -> Assigned:
    """Empty if it does not load."""
    try:
        with runnable.on_disk() as path:
            arguments = path.absolute(), engine, isolation.for_child(settings)
            return isolation.call(_load, arguments, settings.max_run_seconds)
    except Refused:
        return {}


def _load(path: Path, engine: Engine, settings: VerifySettings) -> Assigned:
    with closing(Session(path, engine, settings, ort.SessionOptions())) as session:
        return session.assigned_nodes()


def _counted(flow: Dataflow, assigned: Assigned, places: Sequence[str]) -> _Count:
    found = Counter(node for place in places for node in assigned.get(place, ()))
    on_sizes = Counter((node.name, node.op_type) for node in _size_arithmetic(flow))
    on_data = Counter((node.name, node.op_type) for node in flow.nodes) - on_sizes
    most = sum(min(count, on_data[node]) if node in on_sizes else count for node, count in found.items())
    return _Count(Counter(op_type for _, op_type in (found - on_sizes).elements()), most)


def _size_arithmetic(flow: Dataflow) -> list[NodeProto]:
    """The nodes that read only sizes and constants. What a Range makes is data."""
    known, nodes = set(flow.initializers), []
    for node in flow.nodes:
        if node.op_type in ("Shape", "Size") or (node.op_type != "Range" and known.issuperset(operands(node))):
            known.update(node.output)
            nodes.append(node)
    return nodes
