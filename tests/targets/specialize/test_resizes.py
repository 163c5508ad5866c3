import numpy as np
import pytest
from helpers import Rewrite, rand, run
from passes.building import model

MAPPINGS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
SIZES = [
    {"N": 2, "H": 9, "W": 14, "A": 5, "B": 31},
    dict.fromkeys("NHWAB", 2),
    {"N": 0, "H": 4, "W": 4, "A": 3, "B": 3},
]
ONES = [dict.fromkeys("NHWAB", 1), {"N": 1, "H": 5, "W": 1, "A": 1, "B": 6}]
LIKE_Z = "a = Shape<end = 2>(v); b = Shape(z); s = Concat<axis = 0>(a, b);"


def resize(operands, mode="cubic", mapping="half_pixel", attrs="", before="v = Identity(x);", sizes=SIZES, **options):
    body = f'{before} y = Resize<mode = "{mode}", coordinate_transformation_mode = "{mapping}" {attrs}>(v, {operands})'
    case = model("float[N, 16, H, W] x, float[A, B] z", body, options.pop("opset", 18), none=np.float32([]))
    return Rewrite(case, sizes, tolerance=1e-5, **options)


def test_a_cubic_enlargement_is_two_products():
    done = resize(", $[1.0, 1.0, 4.0, 4.0]", sizes=SIZES + ONES)
    assert done.ops.count("MatMul") == 2 and not {"Resize", "Floor"} & set(done.ops)


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_a_cubic_resize_to_computed_sizes(mapping):
    assert "Resize" not in resize(", , s", mapping=mapping, before="v = Identity(x);" + LIKE_Z, sizes=SIZES + ONES).ops


@pytest.mark.parametrize("seed", range(12))
def test_random_cubic_resizes(seed):
    rng = np.random.default_rng(seed)
    down, across = rng.choice([2.0, 4.0, 8.0] if seed < 4 else [0.5, 0.75, 1.0, 1.5, 2.0, 3.0], 2, replace=False)
    attrs = f", cubic_coeff_a = {rng.choice([-0.5, -0.75])}"
    done = resize(
        f"none, $[1.0, 1.0, {down}, {across}]", "cubic", MAPPINGS[seed % 4], attrs, opset=rng.choice([11, 18])
    )
    assert "Resize" not in done.ops, done.refusals


def test_an_image_that_keeps_its_size_keeps_its_infinities():
    done = resize(", , s", before="r = Relu(x); v = Log(r);" + LIKE_Z, sizes=[dict.fromkeys("NHWAB", 3)])
    assert "Resize" in done.ops


def test_an_infinity_spreads_no_further():
    done = resize(", $[1.0, 1.0, 2.0, 2.0]", before="v = Exp(x);")
    x = rand(1, 16, 9, 9)
    x[0, 0, 4, 4] = 100
    before, after = (np.isfinite(run(m, {"x": x, "z": rand(1, 1)})[0]) for m in (done.original, done.model))
    assert "Resize" not in done.ops and (before == after).all()


@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (1.125, {}),
        (2.3, {}),
        (2.0, {"attrs": ", exclude_outside = 1"}),
        (0.5, {"attrs": ", antialias = 1"}),
        (2.0, {"exact": True}),
    ],
)
def test_other_cubic_resizes_stay(scale, options):
    assert resize(f", $[1.0, 1.0, {scale}, {scale}]", sizes=SIZES[:2], **options).ops == ["Resize"]


def mapping_of(done):
    (node,) = (node for node in done.model.graph.node if node.op_type == "Resize")
    return next(a.s.decode() for a in node.attribute if a.name == "coordinate_transformation_mode")


@pytest.mark.parametrize("opset", [11, 18])
def test_a_linear_enlargement_says_half_pixel(opset):
    done = resize("none, $[1.0, 1.0, 1.0, 3.0]", "linear", "pytorch_half_pixel", sizes=SIZES + ONES, opset=opset)
    assert mapping_of(done) == "half_pixel"


def test_a_linear_reduction_keeps_its_mapping():
    assert mapping_of(resize(", $[1.0, 1.0, 0.5, 0.5]", "linear", "pytorch_half_pixel")) == "pytorch_half_pixel"


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_computed_multiples_of_the_sizes_become_scales(mapping):
    doubled = "v = Identity(x); a = Shape(x); s = Mul(a, $[1, 1, 2, 3]);"
    assert resize(", , s", "linear", mapping, before=doubled, sizes=SIZES[:2] + ONES).ops == ["Resize"]
    assert "Shape" in resize(", , s", "linear", mapping, before="v = Identity(x);" + LIKE_Z, sizes=SIZES[:2]).ops


def volume(shape, operands, mode="linear", mapping="half_pixel", before="Identity", opset=18):
    body = f'v = {before}(x); y = Resize<mode = "{mode}", coordinate_transformation_mode = "{mapping}">(v, {operands})'
    done = Rewrite(model(f"float{shape} x", body, opset, none=np.float32([])), tolerance=1e-5)
    types = {value.name: value.type for value in (*done.model.graph.value_info, *done.model.graph.output)}
    return [len(types[n.output[0]].tensor_type.shape.dim) for n in done.model.graph.node if n.op_type == "Resize"]


def test_a_linear_resize_of_a_volume_is_two_of_images():
    assert volume("[N, 4, D, H, W]", ", $[1.0, 1.0, 2.0, 2.0, 2.0]") == [4, 4]
    assert volume("[N, 4, D, H, W]", ", $[1.0, 1.0, 2.0, 2.0, 2.0]", before="Exp") == [5]
    assert volume("[N, 4, D, H, W]", ", $[1.0, 1.0, 1.125, 2.0, 2.0]") == [5]


def test_so_is_a_nearest_one():
    assert volume("[N, 4, D, H, W]", ", $[1.0, 1.0, 2.0, 2.0, 2.0]", "nearest") == [4, 4]
    assert volume("[1, 2, 2, 2, 2]", ", $[1.0, 1.0, 2.0, 2.0, 2.0]", "nearest") == [5]


@pytest.mark.parametrize("seed", range(16))
def test_random_signals_and_volumes(seed):
    rng, spatial = np.random.default_rng(seed), 1 if seed < 4 else 3
    old, factors = (
        rng.integers(1 + (seed > 11), 7, spatial),
        rng.permutation([rng.choice([1, 2]), 2, 4])[-spatial:] + (seed < 4),
    )
    factors = np.sort(factors) if seed > 11 else factors
    sizes = [2, 2048, *rng.integers(1, 9, spatial).tolist()]
    operands = f"none, none, ${sizes}" if seed % 2 else f"none, ${[1.0, 1.0, *map(float, factors)]}"
    mode, mapping = ("nearest", "half_pixel") if seed in (12, 14) else ("linear", rng.choice(MAPPINGS))
    assert set(volume(str([2, 2048, *old.tolist()]), operands, mode, mapping, opset=11 if seed % 2 else 18)) <= {4}
