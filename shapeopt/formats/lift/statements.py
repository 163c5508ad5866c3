"""A model's graphs as plain Python, read once however often they are lifted."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs, helper

from shapeopt.formats.model import Model
from shapeopt.formats.walk import given_names
from shapeopt.ir.args import Attrs
from shapeopt.ir.uop import Arena, Origin, UOp

PURE_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
COLLECTIVE = re.compile("AllReduce|AllGather|AllToAll|ReduceScatter|Nccl|Distributed|Sharded|Send|Recv")
NOTES = {"doc_string", "metadata_props", "device_configurations"}.intersection(NodeProto.DESCRIPTOR.fields_by_name)
CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


class Operator(NamedTuple):
    schema: defs.OpSchema | None
    is_standard: bool  # ONNX's default domain defines it, in the model's opset
    has_effects: bool  # a collective must run because other processes wait for it, and a custom operator may be one


class Nested(NamedTuple):
    attribute: str
    block: Block
    is_listed: bool


@dataclass(slots=True)
class Statement:
    """One node."""

    proto: NodeProto
    op_type: str
    input: list[str]
    output: list[str]
    operator: Operator
    encoded: tuple[bytes, ...]  # its attributes, but for the bodies
    bodies: tuple[Nested, ...]
    origin: Origin
    is_dead: bool = False  # nothing needs its results

    @property
    def attrs(self) -> Attrs:
        return _decoded(self.encoded)

    @property
    def has_effects(self) -> bool:
        return self.operator.has_effects or any(body.block.has_effects for body in self.bodies)


@dataclass
class Block:
    """One graph, without its dead code."""

    proto: GraphProto
    results: list[str]
    constants: dict[str, UOp]
    statements: list[Statement]
    needed: set[str]  # the tensors that something reads
    captured: set[str]
    has_effects: bool


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opset_versions(model: ModelProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in model.opset_import}


class GraphReader:
    def __init__(self, model: Model, arena: Arena, *, keeps_dead: bool) -> None:
        self.model, self.arena, self.keeps_dead = model, arena, keeps_dead
        self.dropped: list[Origin] = []
        self.versions = opset_versions(model.proto)
        self.count = 0  # of the statements in all blocks
        self._constant = cache(self._decode_constant)

    def block(self, proto: GraphProto, keep: tuple[str, ...] = ()) -> Block:
        results = [*(value.name for value in proto.output), *keep]
        needed, defined = set(results), given_names(proto)
        live: list[Statement] = []
        constants: dict[str, UOp] = {}
        has_effects = False
        for node in reversed(proto.node):
            statement = self._statement(node)
            defined.update(statement.output)
            if statement.has_effects:
                has_effects = True
            elif needed.isdisjoint(statement.output):
                if statement.op_type == "Constant":
                    continue
                if not self.keeps_dead:
                    self.dropped.append(statement.origin)
                    continue
                statement.is_dead = True
            is_constant = statement.op_type == "Constant" and statement.operator.is_standard
            if is_constant and (constant := self._constant(*statement.encoded)):
                constants[statement.output[0]] = constant
                continue
            live.append(statement)
            needed.update(statement.input)
            for body in statement.bodies:
                needed |= body.block.captured
        stored = needed.difference(value.name for value in proto.input)  # an input's initializer is only its default
        weights = {t.name: self.arena.const(self.model.tensor(t)) for t in proto.initializer if t.name in stored}
        self.count += len(live)
        constants = weights | dict(reversed(constants.items()))
        return Block(proto, results, constants, live[::-1], needed, needed - defined, has_effects)

    def _statement(self, node: NodeProto) -> Statement:
        op_type, domain = node.op_type, domain_of(node.domain)
        operator = _operator(op_type, domain, self.versions.get(domain, 0))
        encoded, bodies = [], []
        for attribute in node.attribute[:]:
            if attribute.HasField("g"):
                bodies.append(Nested(attribute.name, self.block(attribute.g), is_listed=False))
            elif attribute.type == AttributeProto.GRAPHS and attribute.graphs:
                bodies += (Nested(attribute.name, self.block(graph), is_listed=True) for graph in attribute.graphs)
            else:
                encoded.append(attribute.SerializeToString())
        origin = Origin(node.name, op_type, _annotations(node))
        return Statement(node, op_type, node.input[:], node.output[:], operator, (*encoded,), (*bodies,), origin)

    def _decode_constant(self, encoded: bytes) -> UOp | None:
        """Strings and sparse values stay in their node."""
        value = AttributeProto.FromString(encoded)
        if value.name == "value":
            return self.arena.const(self.model.tensor(value.t))
        if value.name in CONSTANT_TYPES:
            return self.arena.const(np.array(helper.get_attribute_value(value), CONSTANT_TYPES[value.name]))
        return None


@cache
def _operator(op_type: str, domain: str, version: int) -> Operator:
    schema = defs.get_schema(op_type, version, domain) if defs.has(op_type, version, domain) else None
    has_effects = domain not in PURE_DOMAINS or bool(COLLECTIVE.search(op_type))
    return Operator(schema, schema is not None and not domain, has_effects)


@lru_cache(maxsize=1024)
def _decoded(encoded: tuple[bytes, ...]) -> Attrs:
    return Attrs({a.name: _hashable(helper.get_attribute_value(a)) for a in map(AttributeProto.FromString, encoded)})


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value.decode() if isinstance(value, bytes) else value


def _annotations(node: NodeProto) -> bytes:
    notes = {name: value for name in NOTES if (value := getattr(node, name))}
    return NodeProto(**notes).SerializeToString() if notes else b""
