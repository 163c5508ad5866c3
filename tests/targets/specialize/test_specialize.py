import pytest
from helpers import Rewrite, parse, rand

from shapeopt.errors import BadInput
from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.target import OrtCpu

SEPARABLE = """g (float[N, 8, 5, 5] x) => (float[N, 8, 5, 5] y {}) {{
    a = Conv(x, w1, b)  r = Relu(a)  d = Conv<group = 18, pads = [1, 1, 1, 1]>(r, w2, b)  y = Conv(d, w3) }}"""
ATTENTION = """g (float[B, 12, 32] q, float[B, 9, 32] k, float[B, 9, 32] v, float[12, 9] mask) => (float[B, 12, 32] y)
    <int64[4] heads = {{0, 0, 4, 8}}, int64[3] tokens = {{0, 0, 32}}, float scale = {{0.3}}> {{
    qr = Reshape(q, heads)  kr = Reshape(k, heads)  vr = Reshape(v, heads)
    qt = Transpose<perm = [0, 2, 1, 3]>(qr)  kt = Transpose<perm = [0, 2, 3, 1]>(kr)
    vt = Transpose<perm = [0, 2, 1, 3]>(vr)  s = MatMul(qt, kt)  m = {}  p = Softmax(m)  o = MatMul(p, vt)
    back = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(back, tokens) }}"""


def groups(done):
    return [a.i for node in done.model.graph.node for a in node.attribute if a.name == "group"]


@pytest.mark.parametrize(("also", "written"), [("", [1, 32, 1]), (", float[N, 18, 5, 5] d", [18])])
def test_depthwise_channels_are_padded_unless_they_are_seen(also, written):
    weights = {"w1": rand(18, 8, 1, 1), "b": rand(18), "w2": rand(18, 1, 3, 3), "w3": rand(8, 18, 1, 1)}
    assert groups(Rewrite(parse(SEPARABLE.format(also), **weights), max_fold_size=4096)) == written


@pytest.mark.parametrize(
    ("opset", "attributes", "operator"),
    [(19, "", "Conv"), (18, "", "AveragePool"), (19, ", pads = [1, 1, 1, 1]", "AveragePool")],
)
def test_a_slow_average_pool_is_a_depthwise_conv(opset, attributes, operator):
    text = (
        f"g (float[N, 3, 6, 6] x) => (float[N, 3, H, W] y) {{ y = AveragePool<kernel_shape = [2, 2]{attributes}>(x) }}"
    )
    assert Rewrite(parse(text, opset)).ops == [operator]


def test_scores_that_outgrow_the_cache_are_computed_head_by_head(monkeypatch):
    assert Rewrite(ATTENTION.format("Add(s, mask)")).ops.count("Softmax") == 1
    monkeypatch.setattr(CPU, "cache_bytes", 1000)
    monkeypatch.setattr(OrtCpu, "fused_attention_bytes", 1000 + 1)
    # Heads that are really this small would be joined again.
    done = Rewrite(ATTENTION.format("Add(s, mask)"), skip=["batch_joined_work", "batch_work_on_slices"])
    assert done.ops.count("Softmax") == 4


def test_contrib_leaves_attention_that_fits_in_the_cache_of_a_cpu():
    options = {"contrib": True, "trust_dim_names": True}
    assert "fuse_attention" not in Rewrite(ATTENTION.format("Mul(s, scale)"), **options).fired
    assert "fuse_attention" in Rewrite(ATTENTION.format("Mul(s, scale)"), target="gpu", **options).fired


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setattr(CPU, "cache_bytes", -1)
    monkeypatch.setattr(OrtCpu, "fused_attention_bytes", -1 + 1)


def test_contrib_fuses_attention_without_a_mask(no_cache):
    sizes = [{"B": 2}, {"B": 0}]
    done = Rewrite(ATTENTION.format("Mul(s, scale)"), sizes=sizes, contrib=True, trust_dim_names=True)
    assert done.ops == ["MultiHeadAttention"]
    assert "MultiHeadAttention" not in Rewrite(ATTENTION.format("Mul(s, scale)"), trust_dim_names=True).ops
    assert "fuse_attention" not in Rewrite(ATTENTION.format("Add(s, mask)"), contrib=True, trust_dim_names=True).fired


def test_contrib_is_not_portable():
    with pytest.raises(BadInput, match="only onnxruntime"):
        Rewrite(ATTENTION.format("Mul(s, scale)"), contrib=True, target="portable")


def test_contrib_leaves_attention_whose_values_may_have_no_width(no_cache):
    text = """g (float[2, 2, 3, 4] q, float[2, 2, 4, 5] k, float[2, 2, 5, W] v) => (float[2, 2, 3, W] y) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
    assert "fuse_attention" not in Rewrite(text, sizes=[{"W": 0}], contrib=True).fired


def test_padded_channels_make_no_nan_of_a_clipped_infinity():
    text = """g (float[1, 8, 5, 5] x) => (float[1, 8, 5, 5] y) <float low = {0}, float high = {6}> {
        a = Conv(x, w1)  r = Clip(a, low, high)  d = Conv<group = 18, pads = [1, 1, 1, 1]>(r, w2)  y = Conv(d, w3) }"""
    model = parse(text, w1=rand(18, 8, 1, 1), w2=rand(18, 1, 3, 3), w3=rand(8, 18, 1, 1))
    x = rand(1, 8, 5, 5)
    x[0, 0, 2, 2] = float("inf")
    assert groups(Rewrite(model, feeds=[{"x": x}], max_fold_size=4096)) == [1, 32, 1]


def test_padded_channels_pass_an_infinity_on():
    text = """g (float[1, 8, 5, 5] x) => (float[1, 8, 5, 5] y) {
        a = Conv(x, w1)  d = Conv<group = 18, pads = [1, 1, 1, 1]>(a, w2)  y = Conv(d, w3) }"""
    model = parse(text, w1=abs(rand(18, 8, 1, 1)), w2=abs(rand(18, 1, 3, 3)), w3=abs(rand(8, 18, 1, 1)))
    x = rand(1, 8, 5, 5)
    x[0, 0, 2, 2] = float("inf")
    assert groups(Rewrite(model, feeds=[{"x": x}], max_fold_size=4096)) == [1, 32, 1]


def test_contrib_leaves_a_product_of_one_of_several_results():
    text = """g (float[1, 2, 4, 8] x, float[1, 2, 3, 5] v) => (float[1, 2, 4, 5] y) <int64[1] k = {3}> {
        top, at = TopK(x, k)  y = MatMul(top, v) }"""
    assert Rewrite(text, contrib=True).ops == ["TopK", "MatMul"]
