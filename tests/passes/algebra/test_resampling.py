from helpers import rand
from passes.cases import fires, stays, table

X = "float[N, 32, 8, 8] x"
W = {"weights": {"w": rand(16, 32, 1, 1), "b": rand(16), "wide": rand(64, 32, 1, 1), "both": rand(16, 40, 1, 1)}}
POOLED = "c = Conv(x, w, b); y = {}Pool<kernel_shape = [2, 2], strides = [2, 2]{}>(c)"
PADS = ", pads = [1, 1, 1, 1]"
TWICE = "$[1.0, 1.0, 2.0, 2.0]"

test_pools = table(
    fires("pool_before_product", X, POOLED.format("Average", ""), "AveragePool Conv", **W),
    fires("pool_before_product", X, POOLED.format("Average", PADS), "AveragePool Conv", **W),
    stays("pool_before_product", X, POOLED.format("Average", PADS + ", count_include_pad = 1"), **W),
    stays("pool_before_product", X, POOLED.format("Max", ""), **W),
)

RULE = "convolve_before_resizing"
LINEAR = 'r = Resize<mode = "linear">(x, , {}); y = Conv(r, {})'
CROPPED = """r = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">
    (x, $[0.0, 0.0, -0.5, 0.0, 1.0, 1.0, 1.0, 1.5], , $[1, 32, 16, 16]); y = Conv(r, w, b)"""

test_resizes = table(
    fires(RULE, X, LINEAR.format(TWICE, "w, b"), "Conv Resize", **W),
    fires(
        RULE,
        "float[1, 32, 8, 8] x, float[1, 8, 21, 30] skip",
        """r = Resize<mode = "cubic">(x, , , $[1, 32, 21, 30]); c = Concat<axis = 1>(r, skip); y = Conv(c, both, b)""",
        "Conv Conv Resize Add",
        **W,
    ),
    stays(RULE, X, LINEAR.format(TWICE, "wide"), **W),
    stays(RULE, X, LINEAR.format("$[1.0, 1.0, 0.5, 0.5]", "w"), **W),
    stays(RULE, "float[1, 32, 8, 8] x", CROPPED, **W),
)

SAME = 'size = Shape(x); r = Resize<mode = "linear">(x, , , {}); y = Tanh(r)'

test_same_size = table(
    fires("drop_same_size_resize", "float[N, 3, H, W] x", SAME.format("size"), "Tanh"),
    stays("drop_same_size_resize", "float[1, 3, 4, 5] x", SAME.format("$[1, 3, 5, 4]")),
)
