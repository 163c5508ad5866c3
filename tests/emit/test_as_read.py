"""A node that no rule replaced is written as it was read, and every other change is a rule's."""

from collections import Counter

import numpy as np
import pytest
from helpers import Rewrite, parse, rand
from onnx import helper, numpy_helper
from passes.building import model, portable
from passes.cases import fires, stays, table

from shapeopt.formats.reading.load import load
from shapeopt.formats.wiring import same_model
from shapeopt.rewrite.registry import RULES

IMAGE = "float[N, 4, 6, 6] x"
HALVES = "a = Slice(x, $[0], $[2], $[1]); b = Slice(x, $[2], $[4], $[1]); y = Sub(a, b)"
NEAREST = 'Resize<mode = "nearest", cubic_coeff_a = -0.75>(x, "", $[1.0, 1, 2, 2])'
KEPT = [
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 0, ceil_mode = 0>(x)",
    'y = MaxPool<kernel_shape = [2, 2], auto_pad = "VALID", storage_order = 0, dilations = [1, 1]>(x)',
    "y = Conv(x, w)",
    f"y = {NEAREST}",
    "y = ReduceMean<keepdims = 0, noop_with_empty_axes = 0>(x, $[-2, 1])",
    "y = ReduceMax(x, $[3])",
    "y = Softmax(x)",
    "y = Concat<axis = -1>(x, x)",
    "y = Reshape<allowzero = 0>(x, $[0, 4, -1])",
    "y = Flatten<axis = -1>(x)",
    "y = Transpose(x)",
    "y = Gather<axis = -1>(x, $2)",
    "y = Slice(x, $[1], $[1000], $[-1], $[1])",
    "a, b = Split<axis = -1, num_outputs = 2>(x); y = Sub(a, b)",
    'y = Pad<mode = "constant">(x, $[1, 1], $0.0, $[-1])',
    "y = LayerNormalization<stash_type = 1, axis = 3>(x, $[1.0, 2, 3, 4, 5, 6])",
    "y = DepthToSpace<blocksize = 2>(x)",
    "y = LeakyRelu(x)",
]
CHANGED = [
    HALVES,
    "a, b = Split<axis = 1, num_outputs = 2>(x); y = Sin(b)",
    "a = Sin(x); b = Sin(x); y = Sum(a, b)",
    "a = NonZero(x); b = NonZero(x); y = Add(a, b)",
    "unused = Cos(x); y = Dropout(x)",
    "m = ReduceSum(x, $[1]); y = Squeeze(m, $[1])",
    "a = ReduceSum(x, $[1]); b = ReduceSum<keepdims = 0>(x, $[1]); y = Sin(a); y2 = Sin(b)",
    "y = Reshape(x, $[0, 144]); y2 = Reshape(y, $[0, 12, 12])",
    "c = CastLike($2, x); y = Mul(x, c)",
    "s = Shape(x); z = ConstantOfShape(s); t = Unsqueeze($[1.0, 2, 3, 4, 5, 6], $[0]); y = Add(z, t)",
]


def nodes(proto):
    """Each node with its attributes and the values of its constant operands."""
    values = {tensor.name: str(numpy_helper.to_array(tensor)) for tensor in proto.graph.initializer}
    return Counter(
        (node.op_type, *sorted(map(str, node.attribute)), *map(values.get, node.input)) for node in proto.graph.node
    )


def weights_of(body):
    return {"w": rand(3, 4, 3, 3)} if "Conv" in body else {}


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


@pytest.mark.parametrize("body", KEPT)
def test_a_node_is_kept_when_its_operand_is_replaced(body):
    done = portable("float[N, 4, 6, 6] given", f"x = Identity(given); {body}", weights=weights_of(body))
    assert nodes(done.model) == nodes(model(IMAGE, body, **weights_of(body)))


@pytest.mark.parametrize("body", KEPT + CHANGED)
def test_without_rules_the_nodes_written_are_the_nodes_read(body):
    done = Rewrite(model(IMAGE, body, **weights_of(body)), skip=tuple(RULES))
    assert nodes(done.model) == nodes(done.original)
    assert done.result.is_unchanged and not done.fired


def test_a_pool_counts_what_hangs_over_a_small_image():
    pool = "AveragePool<kernel_shape = [2, 2], strides = [2, 2], count_include_pad = {}>(i)"
    body = f"i = Identity(x); y = {pool.format(1)}; y2 = {pool.format(0)}"
    done = portable("float[1, 1, H, 2] x", body, feeds=[{"x": np.float32([[[[4, 8]]]])}])
    assert [attributes(node)["count_include_pad"] for node in done.model.graph.node] == [1, 0]


def test_new_nodes_spell_out_what_other_runtimes_need():
    padded = "p = Pad(x, $[0, 0, 1, 1, 0, 0, 1, 1]); "
    (conv,) = portable(IMAGE, padded + "y = Conv(p, w)", weights={"w": rand(3, 4, 3, 3)}).model.graph.node
    assert set(attributes(conv)) == {"kernel_shape", "strides", "dilations", "pads", "group"}
    (pool,) = portable(
        IMAGE, "r = Reshape(x, $[0, 4, 3, 2, 3, 2]); y = ReduceMean<keepdims = 0>(r, $[3, 5])"
    ).model.graph.node
    assert attributes(pool)["count_include_pad"] == 0
    (resize,) = Rewrite(model(IMAGE, f"y = {NEAREST}")).model.graph.node
    assert attributes(resize)["mode"] == b"nearest"


def test_a_reshape_keeps_its_attribute_when_its_sizes_become_a_constant():
    body = "n = Shape<end = 1>(x); s = Concat<axis = 0>(n, $[4, 36]); y = Reshape<allowzero = 0>(x, s)"
    (reshape,) = portable(IMAGE, body).model.graph.node
    assert attributes(reshape) == {"allowzero": 0}


@pytest.mark.parametrize(
    ("body", "forbidden"),
    [
        (HALVES, "Split"),
        (CHANGED[1], "Slice"),
        ("y = Sum(x, x)", "Add"),
        ("a = Add(x, $3.0); c = Clip(a, $0.0, $6.0); m = Mul(x, c); y = Div(m, $6.0)", "HardSigmoid"),
        ("s = Shape(x); y = Expand($2.0, s)", "ConstantOfShape"),
        ("s = SplitToSequence<axis = 1>(x); y = SequenceAt(s, $1)", "Slice"),
    ],
)
def test_no_forbidden_operator_is_added(body, forbidden):
    options = {"opset": 13, "target": "gpu"} if "Hard" in forbidden else {}
    assert forbidden in portable(IMAGE, body, **options).ops
    assert forbidden not in portable(IMAGE, body, forbid_ops=(forbidden,), **options).ops


@pytest.mark.parametrize("elements", [4, 4096])
def test_other_attributes_or_weights_are_another_model(elements):
    def scaled(alpha, last):
        weight = np.append(rand(elements - 1), np.float32(last))
        return load(model(f"float[{elements}] x", f"m = Mul(x, w); y = Elu<alpha = {alpha}>(m)", w=weight))

    assert same_model(scaled(0.5, 1), scaled(0.5, 1))
    assert not same_model(scaled(0.5, 1), scaled(0.25, 1))
    assert not same_model(scaled(0.5, 1), scaled(0.5, 2))


@pytest.mark.parametrize("size", [4, 32, 256, 257])
def test_equal_constants_change_nothing_when_every_rule_is_skipped(size):
    text = f"g (float[{size}] x) => (float[{size}] y) {{ a = Add(x, c) y = Mul(a, d) }}"
    result = Rewrite(parse(text, c=(values := rand(size)), d=values), skip=tuple(RULES))
    assert result.result.is_unchanged and len(result.model.graph.initializer) == 2


test_rules = table(
    fires("slices_as_split", IMAGE, HALVES, "Split Sub"),
    stays("slices_as_split", IMAGE, "y = Slice(x, $[0], $[2], $[1]); y2 = Slice(x, $[3], $[4], $[1])"),
    stays("slices_as_split", IMAGE, HALVES, "Split is forbidden", forbid_ops=("Split",)),
    fires("split_as_slices", IMAGE, CHANGED[1], "Slice Sin"),
    stays("split_as_slices", IMAGE, "a, b = Split<axis = 1, num_outputs = 2>(x); y = Sub(a, b)"),
    fires("drop_reduced_axes", IMAGE, CHANGED[5], "ReduceSum"),
    stays("drop_reduced_axes", IMAGE, "y = ReduceSum<keepdims = 0>(x, $[1])"),
    fires("reshape_from_source", IMAGE, CHANGED[7], "Reshape Reshape", skip=("compose_views",)),
    stays("reshape_from_source", IMAGE, "y = Reshape(x, $[0, 144]); y2 = Reshape(x, $[0, 12, 12])"),
    fires("spell_for_blocks", IMAGE, "y = Concat<axis = -3>(x, x)", "Concat", target="cpu"),
    stays("spell_for_blocks", IMAGE, "y = Concat<axis = -2>(x, x)", target="cpu"),
    fires("use_plain_operator", IMAGE, "s = Sin(x); y = Sum(x, s)", "Sin Add"),
    stays("use_plain_operator", IMAGE, "s = Sin(x); c = Cos(x); y = Sum(x, s, c)"),
    fires("merge_duplicates", IMAGE, "a = Sin(x); b = Sin(x); y = Mul(a, b)", "Sin Mul"),
    stays("merge_duplicates", IMAGE, "a = Elu(x); b = Elu<alpha = 2.0>(x); y = Mul(a, b)"),
    fires("drop_dead_nodes", IMAGE, "unused = Cos(x); y = Sin(x)", "Sin"),
    stays("drop_dead_nodes", IMAGE, "used = Cos(x); y = Sin(used)"),
)
