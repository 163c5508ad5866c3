"""The result types of a NODE: onnx's own inference, and ours where that has no schema or loses sizes."""

from __future__ import annotations

import contextlib
from functools import cached_property

from onnx import ModelProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from shapeopt.formats.lift.call import Call
from shapeopt.formats.lift.contrib import CONTRIB
from shapeopt.formats.lift.corrections import CORRECTIONS
from shapeopt.formats.lift.guess import Guess, declared
from shapeopt.formats.lift.statements import domain_of
from shapeopt.formats.lift.statements import opset_versions as opset_versions
from shapeopt.formats.walk import declarations
from shapeopt.ir import dim
from shapeopt.ir.dim import Dim
from shapeopt.ir.tensor import DType, Tensor
from shapeopt.ir.uop import SMALL_BYTES, Declined, UOp

# An invalid node, as in a branch that never runs, can fail in any of these ways.
FAILURES = (shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError, IndexError)


class Inference:
    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.functions = {(domain_of(function.domain), function.name) for function in model.functions}

    def results(self, call: Call, containers: dict[UOp, TypeProto]) -> list[Guess]:
        node = call.node
        if not node.operator.schema:
            return self._without_schema(call)
        guesses = self._ask_onnx(call, node.operator.schema, containers)
        if node.op_type in CORRECTIONS and (call.x.is_typed or node.op_type == "Reshape"):
            with contextlib.suppress(Declined):
                shapes = CORRECTIONS[node.op_type](call, guesses[0].shape)
                return [guess._replace(shape=shapes.get(index, guess.shape)) for index, guess in enumerate(guesses)]
        return guesses

    def _without_schema(self, call: Call) -> list[Guess]:
        node, domain = call.node, domain_of(call.node.proto.domain)
        types: dict[int, Guess] = {}
        if node.op_type in CONTRIB.get(domain, ()) and (domain, node.op_type) not in self.functions:
            with contextlib.suppress(Declined):
                types = CONTRIB[domain][node.op_type](call)
        return [types.get(index) or Guess(self._element_types.get(name)) for index, name in enumerate(node.output)]

    @cached_property
    def _element_types(self) -> dict[str, DType | None]:
        """Unlike a declared shape, a declared element type is true: runtimes refuse a model in which it is not."""
        return {name: declared(value.type).dtype for name, value in declarations(self.model.graph).items()}

    def _ask_onnx(self, call: Call, schema: defs.OpSchema, containers: dict[UOp, TypeProto]) -> list[Guess]:
        given = {name: u for name, u in zip(call.node.input, call.inputs) if name}
        found: dict[str, TypeProto] = {}
        if all(u.type.dtype is not None or u in containers for u in given.values()):
            with contextlib.suppress(*FAILURES):
                found = shape_inference.infer_node_outputs(
                    schema,
                    call.node.proto,
                    {name: containers.get(u) or _type_proto(u) for name, u in given.items()},
                    {name: numpy_helper.from_array(u.values) for name, u in given.items() if _is_small_constant(u)},
                    opset_imports=list(self.model.opset_import),
                    ir_version=self.model.ir_version,
                )
        sizes: dict[str, Dim] = {
            size.key: size for u in given.values() for size in u.type.shape or () if isinstance(size, dim.Poly)
        }
        return [declared(found[name], sizes) if name in found else Guess() for name in call.node.output]


def _is_small_constant(u: UOp) -> bool:
    return isinstance(u.arg, Tensor) and u.arg.nbytes <= SMALL_BYTES


def _type_proto(u: UOp) -> TypeProto:
    shape = None if u.type.shape is None else [size if isinstance(size, int) else size.key for size in u.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(u.dtype), shape)
