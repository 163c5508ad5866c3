"""Values that are no ordinary tensors, and operators that no rule knows."""

import numpy as np
import onnx
import pytest
from helpers import Rewrite, parse, rand, run
from onnx import TensorProto, helper, numpy_helper

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions


def rewritten(model):
    return pipeline.rewrite(load(model), RewriteOptions()).model.to_proto()


def test_a_known_sequence_is_unpacked_through_an_identity():
    result = Rewrite(
        """g (float[N, 2] a, float[N, 2] b) => (float[N, 2] y, int64 n) <int64 front = {0}> {
            s = SequenceConstruct(a)  t = SequenceInsert(s, b, front)  u = Identity(t)
            first = SequenceAt(u, front)  y = Neg(first)  n = SequenceLength(u)
        }"""
    )
    assert result.ops == ["Neg"]


def test_the_elements_of_a_sequence_may_differ_in_shape():
    text = """g (float[2] a, float[3] b, int64 i) => (int64[1] y) {
        s = SequenceConstruct(a)  t = SequenceInsert(s, b)  e = SequenceAt(t, i)  y = Shape(e) }"""
    Rewrite(text, feeds=[{"a": rand(2), "b": rand(3), "i": np.array(i)} for i in (0, 1)])


def test_equal_sequences_that_are_outputs_need_no_identity():
    text = "g (float[2] x) => (seq(float[2]) a, seq(float[2]) b) { a = SequenceConstruct(x)  b = SequenceConstruct(x) }"
    assert Rewrite(parse(text, opset=13)).ops == ["SequenceConstruct"] * 2


def test_equal_maps_that_are_outputs_need_no_identity():
    zipped = "ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(x)"
    kind = "seq(map(int64, float))"
    model = parse(f"g (float[1, 2] x) => ({kind} a, {kind} b) {{ a = {zipped}  b = {zipped} }}", domains=["ai.onnx.ml"])
    assert run(rewritten(model), {"x": np.array([[1, 2]], np.float32)}) == [[{4: 1, 7: 2}]] * 2


def test_an_optional_may_be_empty():
    text = """g (optional(float[2]) o, float[2] x) => (float[2] y) {
        has = OptionalHasElement(o)
        y = If(has) <then_branch = a () => (float[2] p) { e = OptionalGetElement(o)  p = Add(e, x) },
                     else_branch = b () => (float[2] q) { q = Neg(x) }>
    }"""
    Rewrite(text, feeds=[{"o": o, "x": rand(2)} for o in (None, rand(2, seed=1))])


def test_strings_come_through():
    text = """g (string[N] x) => (string[M] y) <string[2] more = {"é", ""}> {
        last = Constant<value_strings = ["z"]>()
        tail = Concat<axis = 0>(more, last)  y = Concat<axis = 0>(x, tail) }"""
    assert run(rewritten(parse(text)), {"x": np.array(["a"], object)})[0].tolist() == ["a", "é", "", "z"]


def test_sparse_constants_come_through():
    model = parse("g (float[4] x) => (float[4] y) { t = Add(x, w)  y = Mul(t, k) }")
    values, indices = numpy_helper.from_array(np.float32([2, 3]), "w"), numpy_helper.from_array(np.int64([1, 3]))
    model.graph.sparse_initializer.append(sparse := helper.make_sparse_tensor(values, indices, [4]))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    assert list(Rewrite(model).model.graph.sparse_initializer) == [sparse]


@pytest.mark.parametrize("kind", ["INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E5M2"])
@pytest.mark.parametrize("count", [3, 2049])
def test_narrow_weights_keep_their_bits(kind, count):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    text = f"g (float[{count}] x) => (float[{count}] y) {{ d = DequantizeLinear(w, step)  y = Add(x, d) }}"
    model = parse(text, opset=21, w=(np.arange(count) % 7).astype(dtype), step=np.float32(0.5))
    assert Rewrite(model).model.graph.initializer[0] == model.graph.initializer[0]


def test_a_cast_to_float8_keeps_its_attributes():
    text = "g (float[2] x) => (float[2] y) { t = Cast<to = 19, saturate = 0>(x)  y = Cast<to = 1>(t) }"
    Rewrite(parse(text, opset=21), feeds=[{"x": np.float32([1.3, 1e9])}])


def test_collectives_keep_their_order_even_if_nothing_reads_them():
    text = """g (float[2] a, float[2] b) => (float[2] y) {
        p = com.microsoft.AllReduce(b)  unread = vendor.Barrier(a)  q = com.microsoft.AllReduce(a)
        r = com.microsoft.AllReduce(a)  s = Add(r, q)  y = Add(s, p) }"""
    graph = rewritten(parse(text, domains=["com.microsoft", "vendor"])).graph
    assert [node.output[0] for node in graph.node if node.domain] == ["p", "unread", "q", "r"]


def test_a_custom_operator_keeps_its_attributes_bodies_and_declared_type():
    text = """g (float[N] x) => (float[N] y) <float[7] t> {
        t = vendor.Map<level = 2, body = b (float[N] e) => (float[N] r) { r = Add(e, x) }>(x)
        y = Neg(t) }"""
    model = parse(text, domains=["vendor"])
    result = rewritten(model)
    onnx.checker.check_model(result)
    assert onnx.printer.to_text(result.graph) == onnx.printer.to_text(model.graph)
    assert list(result.graph.value_info) == list(model.graph.value_info)


def test_sizes_are_followed_again_after_a_custom_operator():
    text = """g (float[N] x) => (int64[2] y) <float[1] t, int64[2] target = {2, 3}> {
        t = vendor.Plugin(x)  r = Reshape(t, target)  y = Shape(r) }"""
    assert [node.op_type for node in rewritten(parse(text, domains=["vendor"])).graph.node] == ["Plugin"]


@pytest.mark.parametrize("draw", ["RandomUniformLike(k)", "Bernoulli(k)", "Dropout(k, half, yes)"])
def test_random_operators_are_neither_merged_nor_folded(draw):
    text = f"g () => (float[4] y) <bool yes = {{1}}> {{ a = {draw}  b = {draw}  y = Sub(a, b) }}"
    graph = rewritten(parse(text, k=np.full(4, 0.5, np.float32), half=np.float32(0.5))).graph
    assert [node.op_type for node in graph.node] == [draw.partition("(")[0]] * 2 + ["Sub"]


def test_a_quantize_group_stays_whole_but_loses_its_size_computations():
    text = """g (int8[N, 2, 3] x) => (int8[N, 6] y) <float step = {0.5}, int8 zero = {0}, int64[1] six = {6}> {
        d = DequantizeLinear(x, step, zero)  n = Shape<end = 1>(x)  target = Concat<axis = 0>(n, six)
        r = Reshape(d, target)  y = QuantizeLinear(r, step, zero) }"""
    assert Rewrite(text).ops == ["DequantizeLinear", "Reshape", "QuantizeLinear"]


def test_an_old_pad_may_add_nan():
    text = "g (float[2] x) => (float[3] y) { y = Pad<pads = [0, 1], value = 1.0>(x) }"
    model = parse(text, opset=10)
    model.graph.node[0].attribute[1].f = np.nan
    assert Rewrite(model).ops == ["Pad"]


def test_an_expand_to_a_computed_zero_stays_empty():
    text = """g (float[N, 1] x, float[0] e) => (float[N, 0] y) <int64[1] one = {1}> {
        t = Tanh(x)  n = Shape(e)  s = Concat<axis = 0>(one, n)  w = Expand(t, s)  y = Neg(w) }"""
    assert "Expand" not in Rewrite(text).ops
