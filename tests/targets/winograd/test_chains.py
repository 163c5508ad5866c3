import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model
from targets.winograd.tiled import LARGE, RULE, SAME, filters, tuned

SIZES = [dict(zip("NHW", sizes)) for sizes in [(1, 24, 28), (2, 14, 6), (1, 4, 4), (0, 8, 8), (3, 36, 40)]]
NEAREST = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
WEIGHTS = {
    "w": filters(32, 32, 3, 3),
    "v": filters(32, 32, 3, 3, seed=1),
    "u": filters(32, 32, 3, 3, seed=2),
    "wide": filters(32, 64, 3, 3),
    "p": filters(32, 32, 1, 1),
    "up": filters(32, 32, 2, 2),
    **{name: rand(32, seed=seed) for seed, name in enumerate(["b", "s", "t"])},
    "s4": rand(4),
    "t4": rand(4, seed=1),
    "slopes": rand(32, 1, 1),
    "variances": rand(32) ** 2 + 1,
}

pytestmark = pytest.mark.usefixtures("small_layers")


def chain(body, inputs="", opset=18, sizes=SIZES, **options):
    """`a` is a first Conv of `x`."""
    used = {name: value for name, value in WEIGHTS.items() if name in f"w b {body}".translate(BLANKS).split()}
    built = model(f"float[N, 32, H, W] x{inputs}", f"a = {SAME}(x, w, b); {body}", opset, **used)
    done = tuned(built, sizes=sizes, test_shapes={"x": (1, 32, 24, 28)}, max_fold_size=8000, **options)
    assert RULE not in done.refusals, done.refusals[RULE]
    return done


BLANKS = str.maketrans("(),;", "    ")


def image_transposes(done):
    perms = (list(node.attribute[0].ints) for node in done.model.graph.node if node.op_type == "Transpose")
    return sum(perm in ([0, 2, 3, 1], [0, 3, 1, 2]) for perm in perms)


BETWEEN = {
    "an activation": "m = Relu(a)",
    "a clip": "m = Clip(a, $-1.0, $2.0)",
    "a gate": "g = Sigmoid(a); m = Mul(a, g)",
    "slopes": "m = PRelu(a, slopes)",
    "a residual": "r = Add(a, x); m = Relu(r)",
    "a batch norm": "r = Relu(a); m = BatchNormalization(r, s, t, b, variances)",
    "an instance norm": "m = InstanceNormalization(a, s, t)",
    "a norm after a root": "r = Abs(a); q = Sqrt(r); m = InstanceNormalization(q, s, t)",
    "a max pool": "m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)",
    "a padded max pool": "m = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(a)",
    "a mean pool": "r = Relu(a); m = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(r)",
    "a pointwise conv": "r = Relu(a); c = Conv(r, p, t); m = Relu(c)",
    "a transposed conv": "r = Relu(a); m = ConvTranspose<strides = [2, 2]>(r, up, t)",
    "an upsampling": f"m = {NEAREST}(a, , $[1.0, 1.0, 1.0, 2.0])",
    "a reflection": 'm = Pad<mode = "reflect">(a, $[0, 0, 1, 2, 0, 0, 2, 1])',
    "slices": "l = Slice(a, $[0], $[8], $[1]); r = Abs(a); h = Slice(r, $[8], $[32], $[1]); m = Concat<axis = 1>(h, l)",
}


@pytest.mark.parametrize("name", BETWEEN)
def test_the_image_stays_in_tile_order(name):
    tolerance = 1e-4 if "Sqrt" in BETWEEN[name] else 2e-5  # a root magnifies what is near 0
    done = chain(f"{BETWEEN[name]}; y = {SAME}(m, v, t)", tolerance=tolerance)
    assert "Conv" not in done.ops and image_transposes(done) == 2


@pytest.mark.parametrize(
    "between",
    [
        "m = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)",
        "m = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(a)",
        "m = Softmax<axis = 1>(a)",
        "m = Slice(a, $[1], $[END], $[2])",
        "m = Transpose<perm = [0, 1, 3, 2]>(a)",
    ],
)
def test_other_operators_get_the_image_back(between):
    assert "Conv" not in chain(f"{between}; y = {SAME}(m, v, t)").ops


def test_a_window_that_nearly_fits():
    sizes = [{"N": 1, "H": 1, "W": 5}, {"N": 2, "H": 7, "W": 1}]
    assert image_transposes(chain(f"{BETWEEN['a max pool']}; y = {SAME}(m, v, t)", sizes=sizes)) == 2


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.recent_runtime
def test_a_group_norm_with_its_weights(opset):
    norm = "g = Reshape(a, $[0, 4, -1]); n = InstanceNormalization(g, s4, t4); z = Shape(a); r = Reshape(n, z)"
    body = f"{norm}; k = Mul(r, slopes); m = Add(k, slopes); e = Relu(m); y = {SAME}(e, v, t)"
    done = chain(body, opset=opset, sizes=[each for each in SIZES if each["N"]])
    assert "InstanceNormalization" not in done.ops and image_transposes(done) == 2


def test_a_value_for_each_sample():
    body = f"e = ReduceMean(x, $[2, 3]); m = Mul(a, e); y = {SAME}(m, v, t)"
    assert image_transposes(chain(body)) == 2


def test_an_inner_value_that_is_an_output():
    done = chain(f"y2 = Relu(a); y = {SAME}(y2, v, t); y3 = Softmax<axis = 1>(a)")
    assert "Conv" not in done.ops and image_transposes(done) == 4


def test_a_u_net():
    down = f"r = Relu(a); {BETWEEN['a max pool'].replace('(a)', '(r)')}; c = {SAME}(m, v, t); e = Relu(c)"
    done = chain(
        f"{down}; l = ConvTranspose<strides = [2, 2]>(e, up, t); j = Concat<axis = 1>(r, l); y = {SAME}(j, wide)"
    )
    assert not {"Conv", "ConvTranspose", "MaxPool"} & {*done.ops} and image_transposes(done) == 2


def test_the_way_into_a_blocked_concat_is_a_conv():
    done = chain("c = Conv(x, p, t); r = Relu(c); e = Relu(a); y = Concat<axis = 1>(r, e)")
    assert done.ops[-3:] == ["Transpose", "Conv", "Concat"]


def test_layers_with_different_tiles_share_a_residual():
    dilated = "Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>"
    done = chain(f"r = Relu(a); c = {dilated}(r, v, t); e = Add(c, r); y = {SAME}(e, u, s)")
    assert "Conv" not in done.ops and image_transposes(done) == 2


def doubled(factor):
    body = f"l = {NEAREST}(x, , $[1.0, 1.0, {factor}.0, 2.0]); c = {SAME}(l, w, b); r = Relu(c); y = {SAME}(r, v, b)"
    return model("float[N, 48, H, W] x", body, w=filters(32, 48, 3, 3), v=WEIGHTS["v"], b=WEIGHTS["b"])


DOUBLED = {
    "sizes": [*SIZES[:4], {"N": 1, "H": 1, "W": 3}],
    "test_shapes": {"x": (1, 48, 12, 14)},
    "max_fold_size": 8000,
}


@pytest.mark.parametrize("factor", [2, 4])
def test_a_doubled_image_takes_25_products_for_a_tile(factor):
    picks = {"convolve_rows_before_doubling": "winograd"}
    done = Rewrite(doubled(factor), picks=picks, stable=False, tolerance=2e-5, **DOUBLED)
    assert RULE in done.fired and "Resize" not in done.ops
    assert {(25, 48, 32), (25 * 32, 48, 1, 1)} & {u.type.shape for u in done.result.after.order}


def test_the_phases_of_an_upsampling_stay_in_tile_order():
    done = tuned(doubled(2), (LARGE, "F(4,2)xF(4,2)"), **DOUBLED)
    assert "convolve_rows_before_doubling" in done.fired
    assert "Conv" not in done.ops and image_transposes(done) == 2


def test_inside_a_branch():
    signs = "less = Less(a, x) h = Cast<to = 1>(less)"  # a float from outside could be NaN
    branch = f"g1 () => (float[N, 32, H, W] o) {{ {signs} c = {SAME}(h, v, t) o = Relu(c) }}"
    other = "g2 () => (float[N, 32, H, W] k) { k = Neg(a) }"
    feeds = [{"x": rand(2, 32, 9, 5), "flag": np.array(flag)} for flag in (True, False)]
    done = chain(f"y = If<then_branch = {branch}, else_branch = {other}>(flag)", ", bool flag", feeds=feeds)
    assert "Conv" not in done.ops
