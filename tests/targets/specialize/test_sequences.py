import numpy as np
import pytest
from helpers import Rewrite, parse, rand

AS_IMAGES, PHASES = "convolve_sequences_as_images", "convolve_phases_of_sequence"


def filters(*shape, seed=0):
    return rand(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def conv_ranks(rewrite):
    ranks = {weight.name: len(weight.dims) for weight in rewrite.model.graph.initializer}
    return {ranks[node.input[1]] for node in rewrite.model.graph.node if node.op_type == "Conv"}


def chain(channels, body, shape="n, {}, t", opset=18, **weights):
    text = f"g (float[{shape.format(channels)}] x) => (float[a, b, c] y) {{ {body} }}"
    return parse(text, opset, **weights)


def test_wide_convs_are_images_of_one_row():
    body = "h = Conv<pads=[1, 1], strides=[2]>(x, w) r = Relu(h) y = Conv<dilations=[2], pads=[4, 0]>(r, v)"
    rewrite = Rewrite(
        chain(32, body, w=filters(128, 32, 3), v=filters(128, 128, 3)), [{"n": 0, "t": 5}, {"n": 2, "t": 1}]
    )
    assert rewrite.ops == ["Unsqueeze", "Conv", "Relu", "Conv", "Squeeze"]


def test_a_depthwise_conv_is_an_image():
    rewrite = Rewrite(chain(64, "y = Conv<group=64, pads=[30, 0]>(x, w)", w=filters(64, 1, 31)))
    assert rewrite.ops == ["Unsqueeze", "Conv", "Squeeze"]


@pytest.mark.parametrize(("inputs", "outputs", "kernel"), [(32, 32, 3), (64, 64, 3), (30, 128, 3), (16, 128, 1)])
def test_a_lone_conv_that_would_not_gain_stays(inputs, outputs, kernel):
    assert Rewrite(chain(inputs, "y = Conv(x, w)", "1, {}, 99", w=filters(outputs, inputs, kernel))).ops == ["Conv"]


def test_a_max_pool_of_infinities_stays_a_sequence():
    body = "h = Conv(x, w) l = Log(h) s = Conv(x, v) m = Add(l, s) p = MaxPool<kernel_shape=[2]>(m) y = Conv(p, z)"
    weights = {name: filters(128, 128, 3, seed=seed) for seed, name in enumerate("wvz")}
    rewrite = Rewrite(chain(128, body, "1, {}, 40", **weights), feeds=[])
    (pool,) = (node for node in rewrite.model.graph.node if node.op_type == "MaxPool")
    assert [len(attribute.ints) for attribute in pool.attribute if attribute.name == "kernel_shape"] == [1]


def residual_stack(rng, channels):
    lines, weights, x = [], {}, "x"
    for index in range(5):
        kernel, dilation = int(rng.choice([7, 8, 11])), int(rng.integers(1, 4))
        before = int(rng.integers(0, (kernel - 1) * dilation + 1))
        pads = [before, (kernel - 1) * dilation - before]
        weights |= {
            f"w{index}": filters(channels, channels, kernel, seed=index),
            f"b{index}": rand(channels, seed=index),
        }
        activation, join = rng.choice(["LeakyRelu", "Relu", "Tanh"]), rng.choice(["Add", "Add", "Sum"])
        lines += [
            f"a{index} = {activation}({x})",
            f"c{index} = Conv<dilations=[{dilation}], pads={pads}>(a{index}, w{index}, b{index})",
            f"x{index} = {join}(c{index}, {x})",
        ]
        x = f"x{index}"
    return " ".join([*lines, f"y = Sigmoid({x})"]), weights


@pytest.mark.parametrize("seed", range(6))
def test_narrow_convs_run_on_overlapping_rows(seed):
    rng = np.random.default_rng(seed)
    body, weights = residual_stack(rng, 48)
    lengths = [1, 2, 37, *rng.integers(300, 900, 2), *rng.integers(3000, 9000, 1)]
    sizes = [{"n": n, "t": int(t)} for n, t in zip([1, 2, 0, 2, 1, 1], lengths)] + [{"n": 0, "t": 999}]
    shape = "n, {}, t" if seed % 3 else f"n, {{}}, {lengths[-1]}"
    rewrite = Rewrite(chain(48, body, shape, int(rng.choice([12, 13, 18])), **weights), sizes)
    assert conv_ranks(rewrite) == {4} and "Gather" in rewrite.ops


def test_every_length_is_covered_by_the_rows():
    body = "h = Conv<pads=[5, 1]>(x, w) r = Relu(h) k = Conv<pads=[0, 6]>(r, v) s = Relu(k) y = Conv<pads=[3, 3]>(s, z)"
    weights = {"w": filters(64, 16, 7), "v": filters(64, 64, 7), "z": filters(16, 64, 7)}
    lengths = [1, 17, 18, 19, 20, 143, 144, 145, 146, 1295, 1296, 1297, 1298, 1299, 9999]
    assert "Gather" in Rewrite(chain(16, body, **weights), [{"n": 1, "t": t} for t in lengths]).ops


def test_large_filters_are_reordered_only_where_they_are_used_most():
    body = "h = Conv(x, w) r = Relu(h) y = Conv<strides=[8]>(r, v)"
    rewrite = Rewrite(chain(64, body, "1, {}, 64", w=filters(512, 64, 3), v=filters(1024, 512, 5)))
    assert conv_ranks(rewrite) == {3, 4}


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    rng = np.random.default_rng(seed)
    lines, weights, values = [], {"low": np.float32(-1), "high": np.float32(2)}, [("x", 128)]
    for index in range(8):
        (x, channels), name = values[-1], f"v{index}"
        kind = rng.choice(["conv", "pool", "unary", "join"]) if index % 2 else "conv"
        if kind == "conv":
            group = int(rng.choice([1, 1, 1, 2, channels] if index else [1]))
            outputs = channels if group > 1 else int(rng.choice([32, 128, 128, 128] if index else [128]))
            kernel, stride, dilation = map(int, rng.integers([1 if index else 5, 1, 1], [8, 3, 3]))
            span = (kernel - 1) * dilation
            pads = f"pads={[(before := int(rng.integers(0, span + 1))), span - before + int(rng.integers(0, 2))]}"
            pads = 'auto_pad="SAME_UPPER"' if dilation == 1 and rng.random() < 0.3 else pads
            weights[f"w{index}"] = filters(outputs, channels // group, kernel, seed=index)
            lines.append(
                f"{name} = Conv<group={group}, strides=[{stride}], dilations=[{dilation}], {pads}>({x}, w{index})"
            )
            channels = outputs
        elif kind == "pool":
            lines.append(
                f"{name} = {rng.choice(['Max', 'Average'])}Pool<kernel_shape=[3], pads=[1, 1], strides=[2]>({x})"
            )
        elif kind == "unary":
            lines.append(f"{name} = " + rng.choice([f"Clip({x}, low, high)", f"Elu({x})", f"HardSwish({x})"]))
        else:
            join = rng.choice(["Mul", "Add", "Concat<axis=1>"])
            lines.append(f"g{index} = LeakyRelu({x}) {name} = {join}(g{index}, {x})")
            channels *= 2 if "Concat" in join else 1
        values.append((name, channels))
    text = f"g (float[n, 128, t] x) => (float[a, b, c] v7, float[d, e, f] v{rng.integers(7)}) {{ {' '.join(lines)} }}"
    rewrite = Rewrite(parse(text, **weights), [{"n": 2, "t": 41}, {"n": 1, "t": 1}, {"n": 0, "t": 8}])
    assert AS_IMAGES in rewrite.fired


@pytest.mark.parametrize("seed", range(8))
def test_a_conv_transpose_is_a_conv_of_its_phases(seed):
    rng = np.random.default_rng(seed)
    stride, taps = map(int, rng.integers(2, [6, 4]))
    before, after = map(int, rng.integers(0, stride, 2))
    extra = int(rng.integers(0, after + 1))
    attributes = f"strides=[{stride}], pads=[{before}, {after}], output_padding=[{extra}]"
    body = f"h = Conv(x, z) y = ConvTranspose<{attributes}>(h, w{', v' * (seed % 2)})"
    model = chain(32, body, w=rand(128, 64, stride * taps), v=rand(64), z=rand(128, 32, 1))
    rewrite = Rewrite(model, [{"n": 2, "t": 9}, {"n": 1, "t": 1}])
    assert PHASES in rewrite.fired and "ConvTranspose" not in rewrite.ops


@pytest.mark.parametrize("attributes", ["strides=[3]", "strides=[2], dilations=[2]", "strides=[4], output_padding=[1]"])
def test_a_conv_transpose_without_even_phases_stays(attributes):
    model = chain(32, f"y = ConvTranspose<{attributes}>(x, w)", "1, {}, 50", w=rand(32, 64, 8))
    assert Rewrite(model).ops == ["ConvTranspose"]
