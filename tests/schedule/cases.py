"""Small models that between them use every kind of kernel. `n` and `m` may be fixed or left dynamic."""

import re
from functools import reduce

import numpy as np
from helpers import parse, rand

from shapeopt.formats.reading.load import load
from shapeopt.ir.graph import Graph
from shapeopt.pipeline.configure import lift_model
from shapeopt.rewrite.options import RewriteOptions


def ints(*values):
    return np.array(values, np.int64)


WEIGHTS = {
    "w": rand(6, 2, 3, 2),
    "bias": rand(6),
    "dense": rand(6, 4),
    "table": rand(5, 6),
    "two": np.float32(2),
    "zero": np.int64(0),
    "one": np.int64(1),
    "pads": ints(1, 0, 2, 3),
    "flat": ints(-1),
    "first": ints(0),
    "second": ints(1),
    "end": ints(2**63 - 1),
    "start": ints(-(2**63) + 1),
    "back": ints(-2),
    "blocks": ints(0, 2, 3),
    "rows": ints(0, 6),
    "threes": ints(-1, 3),
    "twice": ints(2, 2),
    "picks": np.array([[4, -1], [0, 0], [2, -6]]),
}
CASES = {
    "elementwise": """(float[n,6] x, float[n,1] z) => (y) {
        a = Mul(x, z)  b = Add(a, bias)  c = Sin(b)  d = LeakyRelu<alpha=0.2>(c)  e = Clip(d, , two)
        f = Less(e, x)  y = Where(f, e, two) }""",
    "views": """(float[n,6] x) => (y) {
        a = Reshape(x, blocks)  b = Transpose<perm=[0,2,1]>(a)  c = Reshape(b, rows)  d = Relu(c)
        e = Slice(d, flat, start, second, back)  f = Tile(e, twice)  y = Neg(f) }""",
    "views_that_do_not_compose": """(float[n,6] x) => (y) {
        a = Transpose(x)  b = Tanh(a)  c = Reshape(b, threes)  d = Transpose(c)  e = Abs(d)  y = Reshape(e, flat) }""",
    "shifted_slices": """(float[n,m] x) => (y) {
        e = Exp(x)  a = Slice(e, second, end, second)  b = Slice(e, first, flat, second)  y = Sub(a, b) }""",
    "expand": "(float[n,m] x, float[m] z) => (y) { s = Shape(x)  a = Expand(z, s)  b = Sigmoid(a)  y = Mul(b, x) }",
    "expand_that_may_not_broadcast": """(float[m,1] x, float[n,m] z) => (y) {
        s = Shape(z)  t = Concat<axis=0>(s, second)  a = Expand(x, t)  y = Exp(a) }""",
    "reductions": """(float[n,m,6] x) => (y, z) {
        a = ReduceMean(x, flat)  b = Sub(x, a)  c = ReduceL2<keepdims=0>(b, second)  y = Sqrt(c)
        d = ReduceMax(x, second)  z = ReduceSum(d, first) }""",
    "matmul": """(float[n,m,6] x) => (y) {
        a = MatMul(x, dense)  b = Relu(a)  t = Transpose<perm=[0,2,1]>(x)  c = MatMul(t, b)  d = MatMul(bias, c)
        y = Tanh(d) }""",
    "gemm": "(float[4,n] x) => (y) { y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, dense, bias) }",
    "conv": """(float[n,4,5,m] x) => (y) {
        a = Abs(x)  b = Conv<group=2, pads=[1,1,0,2], strides=[2,1], dilations=[1,2]>(a, w, bias)  y = Relu(b) }""",
    "conv_same": """(float[n,2,5,m] x) => (y, z) {
        y = Conv<auto_pad="SAME_UPPER", strides=[1,2]>(x, w)  z = Conv<auto_pad="SAME_LOWER", strides=[2,1]>(x, w) }""",
    "pools": """(float[n,2,5,m] x) => (y, z, v, g) {
        a = Neg(x)  y = MaxPool<kernel_shape=[2,3], pads=[0,1,1,1], strides=[2,2], dilations=[2,1]>(a)
        z = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0]>(a)
        v = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0], count_include_pad=1>(a)  g = GlobalAveragePool(a) }""",
    "pad_and_concat": """(float[n,6] x, float[m,6] z) => (y) {
        a = Transpose(x)  b = Reshape(a, threes)  c = Pad(b, pads, two)  d = Exp(z)  e = Concat<axis=0>(d, c, x)
        y = Tanh(e) }""",
    "gather": """(int64[n,m] tokens) => (y) {
        a = Neg(tokens)  b = Gather(table, a)  c = Relu(b)  y = Gather<axis=2>(c, picks) }""",
    "sizes_as_values": """(float[n,m] x) => (y) {
        s = Shape(x)  k = Gather(s, one)  r = Range(zero, k, one)  a = Add(r, k)  f = Cast<to=1>(a)  y = Mul(x, f) }""",
    "opaque": """(float[n,m,6] x) => (y, z) {
        t = Transpose<perm=[1,0,2]>(x)  a = Softmax(t)  b = Mul(a, two)  c = LayerNormalization(b, bias)
        v, i = TopK(c, second)  y = Neg(v)  z = Abs(i) }""",
    "size_found_at_run_time": """(float[n,6] x) => (y) {
        a = Greater(x, bias)  b = NonZero(a)  s = Shape(b)  k = Gather(s, one)  r = Range(zero, k, one)
        y = Add(r, b) }""",
    "branches": """(float[n,m] x, bool c) => (y) {
        a = Exp(x)
        b = If<then_branch = t () => (p) { q = Transpose(a)  r = Neg(q)  p = Transpose(r) },
               else_branch = e () => (o) { k = Relu(x)  o = Add(k, a) }>(c)
        y = Tanh(b) }""",
}


def model(text, **fixed):
    """Outputs are left untyped. Sizes in `fixed` become numbers."""
    for name, size in fixed.items():
        text = re.sub(rf"(?<=[\[,]){name}(?=[\],])", str(size), text)
    return parse(f"g {text}", **{name: value for name, value in WEIGHTS.items() if re.search(rf"\b{name}\b", text)})


def lifted(proto):
    return lift_model(load(proto), RewriteOptions())[0]


def graph_of(text, **fixed):
    return lifted(model(text, **fixed))


def long_chain(length, link):
    """A graph of `length` links, made without ONNX."""
    (x,) = graph_of("(float[4,6] x) => (y) { y = Neg(x) }").params
    return Graph((x,), (reduce(lambda u, _: link(u), range(length), x),))
