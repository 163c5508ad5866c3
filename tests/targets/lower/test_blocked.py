import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model


def after_conv(body, size=6, **weights):
    return Rewrite(model(f"float[N, 3, {size}, {size}] x", "c = Conv(x, w);" + body, w=rand(16, 3, 1, 1), **weights))


def perms(done):
    return [list(node.attribute[0].ints) for node in done.model.graph.node if node.op_type == "Transpose"]


@pytest.mark.parametrize("size", [7, 28])
def test_the_gate_of_a_small_image_is_upsampled_only_at_the_last_step(size):
    body = "r = Relu(c); p = GlobalAveragePool(r); e = Conv(p, excite); g = Sigmoid(e); y = Mul(r, g)"
    done = after_conv(body, size, excite=rand(16, 16, 1, 1))
    offered = [choice.rule for choice in done.result.choices.values() if choice.for_clock]
    assert "Resize" not in done.ops and ("gate_in_blocks" in offered) == (size == 7)


def test_tokens_leave_a_conv_by_a_transpose_of_the_image():
    assert perms(after_conv("f = Reshape(c, $[0, 16, 36]); y = Transpose<perm = [0, 2, 1]>(f)")) == [[0, 2, 3, 1]]
    assert perms(after_conv("f = Reshape(c, $[0, 8, 72]); y = Transpose<perm = [0, 2, 1]>(f)")) == [[0, 2, 1]]


@pytest.mark.parametrize(("tokens", "perm"), [("36, 16", [0, 3, 1, 2]), ("72, 8", [0, 2, 1])])
def test_tokens_enter_a_conv_by_a_transpose_of_the_image(tokens, perm):
    body = "t = Transpose<perm = [0, 2, 1]>(x); i = Reshape(t, $[0, 16, 6, 6]); y = Conv(i, w)"
    assert perms(Rewrite(model(f"float[N, {tokens}] x", body, w=rand(4, 16, 3, 3)))) == [perm]


FFN = "perceptron_as_convolutions"
PLAIN = "m = MatMul(x, up); a = Add(m, bias); h = Relu(a); y = MatMul(h, down)"
GATED = "m = MatMul(x, up); s = Sigmoid(m); a = Mul(m, s); g = MatMul(x, gate); h = Mul(a, g); y = MatMul(h, down)"


def perceptron(body, inputs="float[B, T, 512] x", width=1536, opset=18, **options):
    weights = {"up": rand(512, width), "gate": rand(512, width, seed=1), "down": rand(width, 512), "bias": rand(width)}
    weights["back"] = rand(width, 512, seed=1)
    used = {name: values / np.float32(16) for name, values in weights.items() if f" {name})" in body}
    sizes = [{"B": 2, "T": 3}, {"B": 1, "T": 1}, {"B": 2, "T": 0}, {"B": 0, "T": 2}]
    return Rewrite(model(inputs, body, opset, **used), sizes=sizes, **{"picks": {FFN: "rewritten"}} | options)


@pytest.mark.parametrize("body", [PLAIN, GATED], ids=["plain", "gated"])
def test_a_large_perceptron_is_pointwise_convs_also_for_no_tokens(body):
    assert "MatMul" not in perceptron(body).ops


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (PLAIN, {"picks": None}),
        (PLAIN, {"width": 250}),
        (PLAIN, {"opset": 13}),
        (PLAIN, {"exact": True}),
        (PLAIN + "; y2 = Tanh(h)", {}),
        (PLAIN.replace("Relu", "Softmax"), {}),
    ],
    ids=["untuned", "part_of_a_block", "no_allowzero", "exact", "inner_value_is_read", "not_elementwise"],
)
def test_a_perceptron_stays(body, options):
    assert "Conv" not in perceptron(body, **options).ops


def test_a_single_token_needs_no_transposes():
    assert perceptron(PLAIN, "float[1, 1, 512] x").ops == ["Reshape", "Conv", "Relu", "Conv", "Reshape"]


def test_a_second_perceptron_takes_no_tokens_too():
    """It can read its image's shape from the first one's, where a 0 must not copy a size of its source."""
    body = PLAIN.replace("y =", "p =") + "; r = Add(p, x); n = MatMul(r, gate); t = Relu(n); y = MatMul(t, back)"
    assert perceptron(body).ops.count("Conv") == 4
