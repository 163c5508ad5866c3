"""One description of every operator that applies constant weights to channels: Conv, ConvTranspose, Gemm, MatMul."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shapeopt.ir import dim
from shapeopt.ir.args import Conv, Window
from shapeopt.ir.graph import Users
from shapeopt.ir.ops import Op
from shapeopt.ir.tensor import Array, Tensor
from shapeopt.ir.uop import UOp, concat
from shapeopt.passes.patterns import guards
from shapeopt.passes.patterns.match import along, either_order, folded

LINEAR = (Op.CONV, Op.CONV_TRANSPOSE, Op.GEMM, Op.MATMUL)


def pointwise(image: UOp, matrix: UOp, bias: UOp | None = None) -> UOp:
    """The 1x1 Conv by a matrix of [outputs, inputs]."""
    sources = image, matrix.reshape((*matrix.shape, 1, 1)), bias or image.arena.absent
    return image.arena.make(Op.CONV, sources, Conv(Window.plain((1, 1))))


@dataclass(frozen=True)
class Linear:
    product: UOp
    result: UOp  # the product, or the Add that gives a MatMul its bias
    x: UOp
    weight: UOp
    bias: UOp | None  # one value for each output channel

    @staticmethod
    def of(u: UOp, users: Users | None = None) -> Linear | None:
        """With `users`, a MatMul comes with the bias that is added to it."""
        if u.op not in LINEAR or (weight := u.src[1]).op is not Op.CONST or 0 in weight.shape:
            return None
        if u.op is Op.MATMUL:
            if weight.rank != 2:
                return None
            user = users and users.only(u)
            for product, constant in either_order(user, Op.ADD) if user and user.type == u.type else ():
                if user and product is u and constant.op is Op.CONST and (bias := along(constant, u, u.rank - 1)):
                    return Linear(u, user, u.src[0], weight, bias)
            return Linear(u, u, u.src[0], weight, None)
        if u.op is Op.GEMM and (u.attrs["alpha"], u.attrs["beta"], u.attrs["transA"]) != (1, 1, 0):
            return None
        if (bias := u.src[2]).op is Op.ABSENT:
            return Linear(u, u, u.src[0], weight, None)
        vector = (along(bias, u, 1) if u.op is Op.GEMM else bias) if bias.op is Op.CONST else None
        return Linear(u, u, u.src[0], weight, vector) if vector else None

    @staticmethod
    def ending_in(u: UOp, users: Users) -> Linear | None:
        """The one whose result, with any bias, is `u`."""
        found = (Linear.of(product, users) for product in (u, *u.src))
        return next((linear for linear in found if linear and linear.result is u), None)

    @staticmethod
    def side_by_side(linears: Sequence[Linear]) -> Linear:
        """One with the output channels of all. They are alike but for their weights, and have no groups."""
        first, arena = linears[0], linears[0].x.arena
        axis, widths = first.output_axis, [dim.number(each.weight.shape[each.output_axis]) for each in linears]
        shape = tuple(sum(widths) if index == axis else size for index, size in enumerate(first.weight.shape))
        weights = [each.weight for each in linears]
        weight = arena.derive(lambda *parts: np.concatenate(parts, axis), weights, shape, ("joined", axis))
        biases = [each.bias.values if each.bias else np.zeros(n, weight.dtype) for each, n in zip(linears, widths)]
        has_bias = any(each.bias for each in linears)
        return replace(first, weight=weight, bias=weight.constant(np.concatenate(biases)) if has_bias else None)

    @property
    def conv(self) -> Conv | None:
        return self.product.arg if isinstance(self.product.arg, Conv) else None

    @property
    def groups(self) -> int:
        return self.conv.group if self.conv else 1

    @property
    def axis(self) -> int:
        """The channel axis, of the input and of the result."""
        return 1 if self.conv else self.product.rank - 1

    @property
    def output_axis(self) -> int:
        """The axis of the weight that runs over output channels."""
        op = self.product.op
        return 0 if op is Op.CONV or (op is Op.GEMM and self.product.attrs["transB"]) else 1

    @property
    def sees_whole_windows(self) -> bool:
        """Whether every output takes in every weight, so that a shift of the input shifts all outputs alike."""
        return not self.conv or (self.product.op is Op.CONV and not self.conv.window.is_padded)

    @property
    def is_pointwise(self) -> bool:
        """Whether each position of the result depends on the same one of the input alone."""
        window = self.conv and self.conv.window
        return not window or (self.product.op is Op.CONV and window == window.plain((1,) * len(window.kernel)))

    def of_parts(self, parts: Sequence[UOp], chosen: Sequence[int]) -> Linear:
        """What some of the `parts` that are joined along its input channels add to a layer without groups."""
        widths, inputs = [dim.number(part.shape[self.axis]) for part in parts], 1 - self.output_axis
        is_chosen = np.repeat(np.isin(range(len(parts)), chosen), widths)
        shape = (*self.weight.shape[:inputs], int(is_chosen.sum()), *self.weight.shape[inputs + 1 :])
        key = "inputs", inputs, is_chosen.tobytes()
        weight = self.x.arena.derive(lambda w: w.compress(is_chosen, inputs), (self.weight,), shape, key)
        return replace(self, x=concat((parts[index] for index in chosen), self.axis), weight=weight)

    def of_outputs(self, pick: Callable[[UOp, int], UOp]) -> Linear:
        """With the output channels that `pick` takes along an axis of a constant."""
        return replace(self, weight=pick(self.weight, self.output_axis), bias=self.bias and pick(self.bias, 0))

    def terms(self) -> list[Linear]:
        """For a Conv of a Concat of channels, one Conv for each part. The first has the bias."""
        first, *rest = (self.of_parts(self.x.src, [index]) for index in range(len(self.x.src)))
        return [first, *(replace(term, bias=None) for term in rest)]

    def _blocks(self, weight: Array) -> Array:
        """As [groups, weight axis 0, weight axis 1, taps]."""
        groups, (first, second) = self.groups, self.weight.arg_as(Tensor).shape[:2]
        return weight.reshape(groups, first // groups, second, -1)

    def _spread(self, vector: Array, axis: int) -> Array:
        return np.expand_dims(vector.reshape(self.groups, -1), (2 - axis, 3))

    def rows(self, weight: Array) -> Array:
        """Values in the shape of the weights, as [output channels, terms]."""
        blocks = np.moveaxis(self._blocks(weight), 1 + self.output_axis, 1)
        return blocks.reshape(blocks.shape[0] * blocks.shape[1], -1)

    def per_term(self, vector: Array) -> Array:
        """One value for each input channel, placed as in `rows`."""
        blocks = self._blocks(np.broadcast_to(0, self.weight.arg_as(Tensor).shape))
        return self.rows(np.broadcast_to(self._spread(vector, 1 - self.output_axis), blocks.shape))

    def _scaled(self, vector: UOp, axis: int) -> UOp:
        def compute(weight: Array, scale: Array) -> Array:
            return self._blocks(weight) * self._spread(scale, axis)

        key = "scaled", axis, self.conv and self.conv.group
        return self.weight.arena.derive(compute, (self.weight, vector), self.weight.shape, key)

    def scale_outputs(self, vector: UOp) -> Linear:
        bias = self.bias and folded(self.bias * vector)
        return replace(self, weight=self._scaled(vector, self.output_axis), bias=bias)

    def scale_inputs(self, vector: UOp) -> Linear:
        return replace(self, weight=self._scaled(vector, 1 - self.output_axis))

    def shift_outputs(self, vector: UOp) -> Linear:
        return replace(self, bias=folded(self.bias + vector) if self.bias else vector)

    def shift_inputs(self, vector: UOp) -> Linear:
        axis = 1 - self.output_axis

        def compute(weight: Array, shift: Array) -> Array:
            return np.asarray((self._blocks(weight) * self._spread(shift, axis)).sum((1 + axis, 3), np.float64))

        outputs = (dim.number(self.product.shape[self.axis]),)
        key = "response", axis, self.conv and self.conv.group
        return self.shift_outputs(self.weight.arena.derive(compute, (self.weight, vector), outputs, key))

    def after_shift(self, vector: UOp) -> Linear:
        """`shift_inputs`, if the bias then cancels nothing large."""
        guards.require_small_response(self.rows(self.weight.values), self.per_term(vector.values))
        return self.shift_inputs(vector)

    def absorb_bias(self, unit: UOp) -> Linear:
        """Without a bias, for inputs whose product with the vector `unit` is always 1."""
        if not self.bias:
            return self

        def compute(weight: Array, unit: Array, bias: Array) -> Array:
            outer = self._spread(unit, 1 - self.output_axis) * self._spread(bias, self.output_axis)
            return np.asarray(self._blocks(weight) + outer)

        sources, key = (self.weight, unit, self.bias), ("absorbed", self.output_axis)
        weight = self.weight.arena.derive(compute, sources, self.weight.shape, key)
        return replace(self, weight=weight, bias=None)

    def matrix(self, output_axis: int) -> UOp:
        """The weights of a MatMul or a Gemm, with the outputs along this axis."""
        return self.weight if self.output_axis == output_axis else self.weight.transpose((1, 0))

    def convolve(self, image: UOp) -> UOp:
        """A MatMul or a Gemm, applied to the channels of each pixel."""
        return pointwise(image, self.matrix(0), self.bias).from_nodes_of(self.product)

    def multiply(self, rows: UOp) -> UOp:
        product = (rows @ self.matrix(1)).from_nodes_of(self.product)
        return product + self.bias if self.bias else product

    def build(self) -> UOp:
        may_be_gemm = self.bias or self.x.arena.dialect.opset >= 11  # an older one needs its bias
        if self.conv or (self.product.op is Op.GEMM and may_be_gemm):
            return self.product.redo(self.x, self.weight, self.bias or self.x.arena.absent).from_nodes_of(self.product)
        return self.multiply(self.x)
