import numpy as np
import pytest
from helpers import Rewrite, parse, rand

RULE = "convolve_planes_in_pairs"
SIZES = [dict(zip("ndhw", sizes)) for sizes in ((2, 6, 5, 7), (1, 3, 6, 5), (0, 4, 5, 5))]


def volume(body, inputs="float[n, 16, d, h, w] x", opset=18, **weights):
    return parse(f"g ({inputs}) => (float[a, b, c, e, f] y) {{ {body} }}", opset, **weights)


def test_a_volume_is_convolved_as_pairs_of_planes():
    model = volume("y = Conv<pads=[1, 1, 1, 1, 1, 1]>(x, k)", "float[1, 16, 4, 5, 5] x", k=rand(16, 16, 3, 3, 3))
    assert Rewrite(model).ops.count("Conv") == 2


@pytest.mark.parametrize("seed", range(10))
def test_random_windows(seed):
    rng = np.random.default_rng(seed)
    kernel, dilations = rng.integers(3, 5, 2).tolist(), [1, int(rng.integers(1, 3)), 1]
    pads = rng.integers([0, 1, 0, 0, 1, 0], 3).tolist()
    bias, activation = ", v" * (seed % 2), rng.choice(["Relu", "LeakyRelu", "Neg"])
    body = (
        f"m = Conv<pads={pads}, dilations={dilations}, strides=[1, 1, {1 + seed // 8}]>(x, k{bias}) y = {activation}(m)"
    )
    inputs = "float[n, 16, d, h, w] x" if seed % 3 else f"float[n, 16, {11 + seed}, 9, 9] x"
    model = volume(body, inputs, int(rng.choice([11, 13, 18])), k=rand(32, 16, 3, *kernel), v=rand(32))
    spans = (np.array([3, *kernel]) - 1) * dilations + 1
    takes_empty_volume = seed % 3 and (np.add(pads[:3], pads[3:]) >= spans).any()
    assert (RULE in Rewrite(model, SIZES).fired) != takes_empty_volume


def test_the_parts_of_a_concat_are_not_joined():
    body = "j = Concat<axis=1>(x, z) y = Conv<pads=[1, 1, 1, 1, 1, 1]>(j, k, v)"
    model = volume(body, "float[n, 16, d, h, w] x, float[n, 32, d, h, w] z", k=rand(32, 48, 3, 3, 3), v=rand(32))
    rewrite = Rewrite(model, [*SIZES, dict.fromkeys("ndhw", 1)])
    assert rewrite.ops.count("Conv") == 4
    described = {value.name for value in rewrite.model.graph.value_info}
    assert {node.op_type for node in rewrite.model.graph.node if node.output[0] in described} == {"Conv", "Add"}


def test_no_volume_is_held_for_a_later_layer():
    conv = "Conv<pads=[1, 1, 1, 1, 1, 1]>"
    layers = f"p = {conv}(x, k0)  q = Softsign(p)  r = {conv}(q, k1)  s = Softsign(r)  y = {conv}(s, k2)"
    graph = Rewrite(volume(layers, **{f"k{n}": rand(16, 16, 3, 3, 3, seed=n) for n in range(3)}), SIZES).model.graph
    batches = [value.type.tensor_type.shape.dim[0].dim_param for value in graph.value_info]
    assert (len(batches), len(set(batches))) == (9, 3)  # onnxruntime keeps a buffer for the next of the same names
    layer = 0
    made_in = {}
    for node in graph.node:
        assert node.op_type != "Shape" or made_in.get(node.input[0], layer) == layer
        layer += node.op_type == "Softsign"
        made_in[node.output[0]] = layer


@pytest.mark.parametrize(
    ("attributes", "shape", "depth"),
    [
        ("strides=[2, 1, 1]", (16, 16, 3, 3, 3), 12),
        ("dilations=[2, 1, 1]", (16, 16, 3, 3, 3), 12),
        ("group=2", (32, 8, 3, 3, 3), 12),
        ("group=1", (16, 16, 3, 1, 1), 12),
        ("group=1", (128, 16, 3, 3, 3), 12),
        ("group=1", (16, 16, 3, 3, 3), 5),
    ],
)
def test_other_convolutions_stay(attributes, shape, depth):
    model = volume(f"y = Conv<{attributes}>(x, k)", f"float[1, 16, {depth}, 8, 8] x", k=rand(*shape))
    assert Rewrite(model).ops == ["Conv"]
