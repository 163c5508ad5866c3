import pytest
from helpers import Rewrite, rand
from passes.building import END, Builder, portable
from passes.cases import fires, stays, table

SHAPE = "[N, 2, 4, 4]"
X = f"float{SHAPE} x"
PAIRS = "a = Slice(x, $[0], $[4], $[3], $[2]); b = Slice(x, $[1], $[4], $[3], $[2]); "
THREE = "a = Slice(x, $[0], $[-2], $[2]); b = Slice(x, $[1], $[-1], $[2]); c = Slice(x, $[2], $[END], $[2]); "
PATCHES = "a = Reshape(x, $[0, 2, 2, 2, 2, 2]); b = Transpose<perm = {}>(a); c = Reshape(b, ${}); y = MatMul(c, w)"
FILTERS = {"w": rand(3, 8, 2, 2)}
HALVED = "a = Reshape(x, $[0, 2, 2, 2, 4]); b = ReduceMean<keepdims = 0>(a, $[3]); d = Reshape(b, $[0, 2, 2, 2, 2]); "


def blocks(kind, source="x"):
    return f"t = Reshape({source}, $[0, 2, 2, 2, 2, 2]); y = Reduce{kind}<keepdims = 0>(t, $[3, 5])"


test_pools = table(
    fires("recognize_max_pool", X, blocks("Max"), "MaxPool", tolerance=0),
    fires("recognize_max_pool", X, blocks("Min"), "Neg MaxPool Neg", tolerance=0),
    fires("recognize_max_pool", f"uint8{SHAPE} x", blocks("Max"), "MaxPool"),
    fires("recognize_max_pool", f"double{SHAPE} x", blocks("Max"), "MaxPool", tolerance=0),
    fires("recognize_max_pool", f"float16{SHAPE} x", blocks("Max"), "MaxPool", tolerance=0),
    stays("recognize_max_pool", f"int32{SHAPE} x", blocks("Max"), "no kernel"),
    stays("recognize_max_pool", X, "r = Relu(x); l = Log(r); " + blocks("Max", "l"), "-inf"),
    stays("recognize_max_pool", X, "l = Add(x, $[0.0, 0.0, -inf, -inf]); " + blocks("Max", "l"), "-inf"),
    stays("recognize_max_pool", "float[1, 2, N] x", THREE + "y = Max(a, b, c)", sizes=[{"N": n} for n in range(5)]),
    fires("recognize_average_pool", X, blocks("Mean"), "AveragePool"),
    fires("recognize_average_pool", X, PAIRS + "s = Add(a, b); y = Add(s, $1.0)", "AveragePool Mul Add"),
    stays("recognize_average_pool", X, PAIRS + "c = Mul(b, $2.0); y = Add(a, c)"),
    stays("recognize_average_pool", f"double{SHAPE} x", blocks("Mean"), "no kernel"),
    stays("recognize_average_pool", f"float16{SHAPE} x", blocks("Sum"), "no kernel", tolerance=1e-3),
    stays("recognize_average_pool", X, blocks("Mean"), exact=True),
    stays(
        "recognize_average_pool",
        "bool[1, 2, 9] m",
        "x = Cast<to = 1>(m); " + THREE + "s = Sum(a, b, c); y = Neg(s)",
        "whole sums",
    ),
    stays(
        "recognize_average_pool",
        "float[N, 2, 5] x",
        "a = Slice(x, $[0], $[3], $[2]); b = Slice(x, $[2], $[5], $[2]); y = Add(a, b)",
        "no dilated pool",
    ),
    fires(
        "merge_pools",
        X,
        HALVED + "y = ReduceMean<keepdims = 0>(d, $[4])",
        "AveragePool",
        skip=["merge_totals"],
    ),
    stays("merge_pools", X, HALVED + "y = ReduceMax<keepdims = 0>(d, $[4])"),
)

test_convolutions = table(
    fires(
        "recognize_convolution",
        X,
        PATCHES.format([0, 2, 4, 1, 3, 5], [0, 4, 8]),
        "Conv Reshape Transpose",
        weights={"w": rand(8, 3)},
    ),
    stays("recognize_convolution", X, PATCHES.format([0, 1, 2, 4, 3, 5], [0, 8, 4]), weights={"w": rand(4, 3)}),
    fires(
        "absorb_view_into_filters",
        X,
        "a = SpaceToDepth<blocksize = 2>(x); y = Conv<pads = [1, 0, 0, 1]>(a, w)",
        "Conv",
        weights=FILTERS,
    ),
    stays(
        "absorb_view_into_filters",
        X,
        "a = SpaceToDepth<blocksize = 2>(x); y = Conv<group = 2>(a, w)",
        weights={"w": rand(2, 4, 1, 1)},
    ),
)


def stacked(kind, starts, axis=0, opset=18, shape=("N", 48, "H", "W"), sources=None):
    """Every second pixel from each of the `starts`, stacked and reduced."""
    op = Builder(opset)
    inputs = [op.input(shape) for _ in set(sources or [0])]
    lanes = (op("Slice", inputs[n], at, [END, END], [2, 3], [2, 2]) for at, n in zip(starts, sources or [0] * 9))
    stack = op("Concat", *(op("Unsqueeze", lane, [axis]) for lane in lanes), axis=axis)
    result = op(f"Reduce{kind}", stack, [axis], keepdims=0)
    return op.model(op("Div", result, 4.0) if kind == "Sum" else result)


CORNERS = [[0, 0], [0, 1], [1, 0], [1, 1]]
EVEN = [{"N": 2, "H": 4, "W": 6}, {"N": 0, "H": 2, "W": 2}]


@pytest.mark.parametrize("target", ["cpu", "portable", "gpu"])
@pytest.mark.parametrize("shape", [("N", 48, 64, 64), ("N", 48, "H", "W")])
@pytest.mark.parametrize(
    ("kind", "order", "axis", "opset"),
    [
        ("Sum", (2, 3, 0, 1), 0, 20),
        ("Mean", (0, 1, 2, 3), 4, 18),
        ("Max", (3, 0, 2, 1), 2, 18),
        ("Max", (1, 0, 3, 2), 1, 20),
    ],
)
def test_stacked_slices_are_one_pool(target, shape, kind, order, axis, opset):
    done = Rewrite(stacked(kind, [CORNERS[n] for n in order], axis, opset, shape), EVEN, target=target)
    has_kernel = (target, kind, opset) != ("gpu", "Sum", 20)  # CUDA lacked an AveragePool there
    assert (done.ops == ["MaxPool" if kind == "Max" else "AveragePool"]) == has_kernel


@pytest.mark.parametrize(
    ("starts", "sources"), [(CORNERS[:3], None), ([*CORNERS[:3], [0, 1]], None), (CORNERS, [0, 0, 0, 1])]
)
def test_a_stack_with_a_missing_repeated_or_foreign_slice_is_no_pool(starts, sources):
    assert "ReduceMax" in Rewrite(stacked("Max", starts, sources=sources), EVEN, target="gpu").ops


@pytest.mark.parametrize(
    "join", ["y = Max(a, b)", "c = Concat<axis = 3>(a, b); y = ReduceMax(c, $[3])"], ids=["broadcast", "side_by_side"]
)
def test_slices_that_need_not_be_equally_long_are_no_pool(join):
    body = "a = Slice(x, $[0], $[END], $[3], $[2]); b = Slice(x, $[1], $[END], $[3], $[2]); " + join
    done = portable("float[1, 2, 4, W] x", body, sizes=[{"W": 3}, {"W": 4}], target="gpu")
    assert "MaxPool" not in done.ops


def test_slices_that_may_all_be_empty_are_no_pool():
    body = """a = Slice(x, $[0], $[-1], $[3], $[2]); b = Slice(x, $[1], $[END], $[3], $[2])
        c = Unsqueeze(a, $[0]); d = Unsqueeze(b, $[0]); s = Concat<axis = 0>(c, d); y = ReduceMax(s, $[0])"""
    assert "MaxPool" not in portable("float[1, 2, 4, W] x", body, sizes=[{"W": 1}, {"W": 5}], target="gpu").ops


def test_blocks_of_a_crop_that_may_be_empty_are_no_pool():
    body = """s = Shape(x); w = Gather(s, $[3]); h = Div(w, $[2]); e = Mul(h, $[2]); c = Slice(x, $[0], e, $[3])
        t = Concat<axis = 0>($[1, 2, 4], h, $[2]); r = Reshape<allowzero = 1>(c, t); y = ReduceMax(r, $[4])"""
    assert "MaxPool" not in portable("float[1, 2, 4, W] x", body, sizes=[{"W": 1}, {"W": 5}], target="gpu").ops


def test_a_long_fold_is_one_pool():
    lanes = "".join(f"s{n} = Slice(x, $[{n}], $[{n + 8}], $[2]); " for n in range(200))
    steps = "".join(f"m{n} = Max(m{n - 1}, s{n}); " for n in range(1, 200))
    done = portable("float[1, 2, 207, 1] x", f"{lanes} m0 = Identity(s0); {steps} y = Abs(m199)")
    assert done.ops == ["MaxPool", "Abs"]
