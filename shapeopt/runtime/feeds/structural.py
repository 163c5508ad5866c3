"""Values for inputs that are shapes, axes, indices and the like: they must suit the data that they apply to."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from shapeopt.ir.tensor import Array
from shapeopt.runtime.dataflow import Dataflow, attribute, moves
from shapeopt.runtime.inputs import Input, Shape
from shapeopt.runtime.session import Values

MAY_GIVE_NOTHING = {"Range", "Slice"}  # these take any values, but make an empty tensor of most
_KEEPS_ELEMENTS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_FEW = 8  # numbers in an input of settings


@dataclass(frozen=True)
class FedNode:
    """A node with its operands, as they are on one feed."""

    node: NodeProto
    operands: Mapping[int, Array]
    fed: Mapping[int, Input]
    """The inputs that are its operands, by position."""
    rng: np.random.Generator
    style: int

    @property
    def x(self) -> Shape:
        return tuple(self.operands[0].shape)

    def count(self, position: int) -> int:
        return self.operands[position].size

    def attribute(self, name: str, default: Any) -> Any:
        return attribute(self.node, name, default)

    def axes(self, position: int, count: int) -> list[int]:
        """Those that the node is given, or else the first `count`."""
        if position in self.operands and position not in self.fed:
            return list(self.operands[position].tolist())
        return list(range(min(count, len(self.x))))


Recipe = Callable[[FedNode], Mapping[int, Any]]  # values by position
_RECIPES: dict[str, tuple[Recipe, tuple[int, ...]]] = {}


def fed_operands(node: NodeProto, flow: Dataflow, inputs: Mapping[str, Input]) -> dict[int, Input]:
    """Those of `inputs` that are structural operands of `node`, by position."""
    found = {}
    for position in _RECIPES[node.op_type][1] if node.op_type in _RECIPES else ():
        name = node.input[position] if position < len(node.input) else ""
        while (maker := flow.maker.get(name)) and maker.op_type in _KEEPS_ELEMENTS:
            name = maker.input[0]
        if name in inputs:
            found[position] = inputs[name]
    return found


def scales_a_size(spec: Input, flow: Dataflow, sizes: Collection[tuple[str, int]]) -> bool:
    """Is `spec` a factor on the way to one of `sizes`, like the speed of a voice? Far from 1, it makes huge tensors."""
    count = math.prod(size if isinstance(size, int) else 1 for size in spec.dims or ())
    if spec.dtype.kind != "f" or len(spec.dims or ()) > 1 or count > _FEW:
        return False
    factors = (node for node, _ in flow.uses(spec.name, moves) if node.op_type in ("Div", "Mul", "Reciprocal"))
    return any(
        (node.op_type, position) in sizes
        for factor in factors
        for node, position in flow.uses(factor.output[0], lambda node, _: node.op_type not in ("Shape", "Size"))
    )


def suited(site: FedNode, feed: Values) -> Values:
    """New values for the inputs that `site` is fed."""
    found = {}
    with suppress(LookupError, ValueError):  # the ranks or sizes of this feed leave no valid value
        values = _RECIPES[site.node.op_type][0](site)
        for position, spec in site.fed.items():
            value, drawn = np.asarray(values[position]).astype(spec.dtype), feed[spec.name]
            if value.size == drawn.size:
                found[spec.name] = value.reshape(drawn.shape)
            elif spec.accepts(value.shape):
                found[spec.name] = value
    return found


def _recipe(op_types: str, *positions: int) -> Callable[[Recipe], Recipe]:
    def register(recipe: Recipe) -> Recipe:
        _RECIPES.update(dict.fromkeys(op_types.split(), (recipe, positions)))
        return recipe

    return register


@_recipe("Reshape", 1)
def _target(site: FedNode) -> Mapping[int, Any]:
    """The first style keeps the leading sizes, which later nodes are likeliest to take."""
    x, rank = (*site.x, *[1] * site.count(1)), site.count(1)
    return {1: np.roll([*x[: rank - 1], math.prod(x[rank - 1 :])], site.style)}


@_recipe("Expand", 1)
def _broadcast_shape(site: FedNode) -> Mapping[int, Any]:
    sizes = (*[1] * site.count(1), *site.x)[-site.count(1) :]
    return {1: [site.rng.integers(2, 4) if size == 1 else size for size in sizes]}


@_recipe("Tile", 1)
def _repeats(site: FedNode) -> Mapping[int, Any]:
    return {1: site.rng.integers(1, 4, len(site.x))}


@_recipe("Split SplitToSequence", 1)
def _parts(site: FedNode) -> Mapping[int, Any]:
    whole = np.arange(site.x[site.attribute("axis", 0)])
    count = len(site.node.output) if site.node.op_type == "Split" else site.count(1)
    return {1: np.roll([len(part) for part in np.array_split(whole, count)], site.style)}


@_recipe("Slice", 1, 2, 3, 4)
def _bounds(site: FedNode) -> Mapping[int, Any]:
    axes = site.axes(3, site.count(1))
    sizes = np.array([site.x[axis] for axis in axes])
    starts, ends = site.rng.integers(0, (sizes + 1) // 2), site.rng.integers((sizes + 1) // 2, sizes + 1)
    return {1: starts, 2: ends, 3: axes, 4: [1 + site.style % 2] * len(axes)}


@_recipe("Range", 0, 1, 2)
def _progression(site: FedNode) -> Mapping[int, Any]:
    return {0: site.style % 2, 1: site.rng.integers(4, 9), 2: 1 + site.style // 2 % 2}


@_recipe("Pad", 1, 3)
def _pads(site: FedNode) -> Mapping[int, Any]:
    """A reflection needs more elements than it adds."""
    axes = site.axes(3, site.count(3) if 3 in site.operands else len(site.x))
    return {1: [min(site.rng.integers(1, 3), site.x[axis] - 1) for axis in axes * 2], 3: axes}


@_recipe("CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd", 1)
@_recipe("ReduceSum ReduceSumSquare Unsqueeze", 1)
def _distinct_axes(site: FedNode) -> Mapping[int, Any]:
    rank = len(site.x) + site.count(1) * (site.node.op_type == "Unsqueeze")
    return {1: np.roll(np.arange(rank), -site.style)[: site.count(1)]}


@_recipe("Squeeze", 1)
def _unit_axes(site: FedNode) -> Mapping[int, Any]:
    return {1: [axis for axis, size in enumerate(site.x) if size == 1][: site.count(1)]}


@_recipe("TopK", 1)
def _k(site: FedNode) -> Mapping[int, Any]:
    return {1: min(site.rng.integers(1, 4), site.x[site.attribute("axis", -1)])}


@_recipe("OneHot", 1)
def _depth(site: FedNode) -> Mapping[int, Any]:
    return {1: site.rng.integers(2, 6)}


@_recipe("Resize Upsample", 1, 2, 3)
def _scales(site: FedNode) -> Mapping[int, Any]:
    """Only spatial axes grow, since onnxruntime interpolates no others."""
    axes = [axis % len(site.x) for axis in site.attribute("axes", range(len(site.x)))]
    scales = [2 + site.style % 2 if axis >= min(2, len(site.x) - 2) else 1 for axis in axes]
    region = [0] * len(axes) + [1] * len(axes)
    sizes = [site.x[axis] * scale for axis, scale in zip(axes, scales)]
    return {1: scales if len(site.node.input) == 2 else region, 2: scales, 3: sizes}


@_recipe("Gather GatherElements Scatter ScatterElements", 1)
def _indices(site: FedNode) -> Mapping[int, Any]:
    return {1: site.rng.integers(site.x[site.attribute("axis", 0)], size=site.count(1))}


@_recipe("GatherND ScatterND", 1)
def _coordinates(site: FedNode) -> Mapping[int, Any]:
    """Distinct where they can be: the order of two writes to one place is not defined."""
    *rows, depth = site.operands[1].shape
    sizes = site.x[site.attribute("batch_dims", 0) :][:depth]
    flat = site.rng.choice(math.prod(sizes), rows, replace=math.prod(rows) > math.prod(sizes))
    return {1: np.stack(np.unravel_index(flat, sizes), -1)}


@_recipe("RoiAlign", 1, 2)
def _regions(site: FedNode) -> Mapping[int, Any]:
    batch, _, height, width = site.x
    corners = np.sort(site.rng.uniform(0, (width, height), (site.count(1) // 4, 2, 2)), axis=1)
    boxes = corners.reshape(-1, 4) / site.attribute("spatial_scale", 1)
    return {1: boxes, 2: site.rng.integers(batch, size=len(boxes))}


@_recipe("GRU LSTM RNN", 4)
@_recipe("ReverseSequence", 1)
def _lengths(site: FedNode) -> Mapping[int, Any]:
    time = site.attribute("time_axis", site.attribute("layout", 0))
    return dict.fromkeys(site.fed, np.maximum(site.x[time] - np.arange(site.x[1 - time]), min(site.x[time], 1)))


@_recipe("AffineGrid", 1)
def _grid_shape(site: FedNode) -> Mapping[int, Any]:
    return {1: [site.x[0], *site.rng.integers(2, 6, site.x[1] + 1)]}


@_recipe("Col2Im", 1, 2)
def _image_and_block(site: FedNode) -> Mapping[int, Any]:
    """All the blocks lie in one row."""
    ones = [1] * (site.count(1) - 1)
    block = np.array([*ones, site.x[1]]) if 2 in site.fed else site.operands[2]
    return {1: _covered(site, np.array([*ones, site.x[2]]), block), 2: block}


@_recipe("MaxUnpool", 1, 2)
def _unpooling(site: FedNode) -> Mapping[int, Any]:
    shape = [*site.x[:2], *_covered(site, np.array(site.x[2:]), np.array(site.attribute("kernel_shape", ())))]
    return {1: site.rng.choice(math.prod(shape), site.count(1), replace=False), 2: shape}


def _covered(site: FedNode, positions: Array, kernel: Array) -> Array:
    """The sizes in which a window has this many positions."""
    pads = np.reshape(site.attribute("pads", [0] * 2 * len(kernel)), (2, -1)).sum(0)
    span = (kernel - 1) * site.attribute("dilations", 1) + 1
    return np.asarray((positions - 1) * site.attribute("strides", 1) + span - pads)
