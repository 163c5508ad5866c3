"""The result types of a NODE: onnx's own inference, and ours where that has no schema or loses sizes."""

from __future__ import annotations

import contextlib
from functools import cached_property

from onnx import ModelProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from shapeopt.formats.lift.call import Call
from shapeopt.formats.lift.contrib import CONTRIB
from shapeopt.formats.lift.corrections import CORRECTIONS, miscounts_windows
from shapeopt.formats.lift.guess import PartialType, declared
from shapeopt.formats.lift.statements import domain_of
from shapeopt.formats.walk import declarations
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.tensor import DType, Tensor
from shapeopt.ir.uop import SMALL_BYTES, Declined, UOp

STAND_IN = 5040  # for any symbolic size; it has many divisors
# An invalid node, as in a branch that never runs, can fail in any of these ways.
FAILURES = (shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError, IndexError)


class Inference:
    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.functions = {(domain_of(function.domain), function.name) for function in model.functions}

    def results(self, call: Call, containers: dict[UOp, TypeProto]) -> list[PartialType]:
        node = call.node
        if not node.operator.schema:
            return self._without_schema(call)
        guesses = self._ask_onnx(call, node.operator.schema, containers)
        if node.op_type == "STFT":  # onnx refuses the signals of rank 2 that PyTorch writes
            guesses = [guesses[0]._replace(dtype=call.x.type.dtype)]
        if node.op_type in CORRECTIONS and (call.x.is_typed or node.op_type == "Reshape"):
            with contextlib.suppress(Declined):
                shapes = CORRECTIONS[node.op_type](call, guesses[0].shape)
                is_misinferred = miscounts_windows(call, guesses[0].shape, shapes.get(0))
                return [
                    guess._replace(shape=shapes.get(index, guess.shape), is_misinferred=is_misinferred)
                    for index, guess in enumerate(guesses)
                ]
        return guesses

    def _without_schema(self, call: Call) -> list[PartialType]:
        node, domain = call.node, domain_of(call.node.proto.domain)
        types: dict[int, PartialType] = {}
        if node.op_type in CONTRIB.get(domain, ()) and (domain, node.op_type) not in self.functions:
            with contextlib.suppress(Declined):
                types = CONTRIB[domain][node.op_type](call)
        return [
            types.get(index) or PartialType(self._element_types.get(name)) for index, name in enumerate(node.output)
        ]

    @cached_property
    def _element_types(self) -> dict[str, DType | None]:
        """Unlike a declared shape, a declared element type is true: runtimes refuse a model in which it is not."""
        return {name: declared(value.type).dtype for name, value in declarations(self.model.graph).items()}

    def _ask_onnx(self, call: Call, schema: defs.OpSchema, containers: dict[UOp, TypeProto]) -> list[PartialType]:
        """In places onnx reads a symbolic size as 0. So a number counts only if other sizes give it too."""
        given = {name: u for name, u in zip(call.node.input, call.inputs) if name}
        if not all(u.type.dtype is not None or u in containers for u in given.values()):
            return [PartialType()] * len(call.node.output)
        data = {name: numpy_helper.from_array(u.values) for name, u in given.items() if _is_small_constant(u)}
        symbols: dict[str, Dim] = {
            size.key: size for u in given.values() for size in u.type.shape or () if isinstance(size, dim.Poly)
        }

        def ask(stand_in: int | None) -> list[PartialType]:
            types = {name: containers.get(u) or _type_proto(u, stand_in) for name, u in given.items()}
            found: dict[str, TypeProto] = {}
            with contextlib.suppress(*FAILURES):
                found = shape_inference.infer_node_outputs(
                    schema, call.node.proto, types, data, None, list(self.model.opset_import), self.model.ir_version
                )
            return [declared(found[name], symbols) if name in found else PartialType() for name in call.node.output]

        guesses = ask(None)
        numbers = {size for guess in guesses for size in guess.shape or () if isinstance(size, int)}
        if symbols and numbers - {size for u in given.values() for size in u.type.shape or ()}:
            return list(map(_without_refuted, guesses, ask(STAND_IN)))
        return guesses


def _without_refuted(guess: PartialType, check: PartialType) -> PartialType:
    if guess.shape is None:
        return guess
    others = check.shape if check.shape and len(check.shape) == len(guess.shape) else [None] * len(guess.shape)
    refuted = [isinstance(a, int) and (a == 0 if b is None else a != b) for a, b in zip(guess.shape, others)]
    return guess._replace(shape=tuple(None if is_refuted else size for size, is_refuted in zip(guess.shape, refuted)))


def _is_small_constant(u: UOp) -> bool:
    return isinstance(u.arg, Tensor) and u.arg.nbytes <= SMALL_BYTES


def _type_proto(u: UOp, stand_in: int | None) -> TypeProto:
    shape = None if u.type.shape is None else [n if isinstance(n, int) else stand_in or n.key for n in u.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(u.dtype), shape)
