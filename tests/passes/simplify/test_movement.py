import numpy as np
from helpers import rand
from passes.cases import fires, stays, table

X, IMAGE, IDS = "float[N, 6] x", "float[N, 2, 5, 5] x", "int64[N, 3] x"
TWO = "float[N, 2] x, float[N, 3] z"
AROUND = "$[0, 0, 1, 1, 0, 0, 1, 1]"
FILTERS, TABLE = {"w": rand(3, 2, 3, 3)}, {"w": rand(4, 8)}
ONE_HOT = "a = Unsqueeze(x, $[2]); b = Equal(a, {}); c = Cast<to = 1>(b); y = MatMul(c, w)"
POSITIONS = "n = Shape<start = 0, end = 1>(x); i = Slice({}, $[0], n); y = Gather(w, i)"
STRAY_IDS = [{"x": np.array([[-5, -1, 0], [3, 4, 9]])}]

test_views = table(
    fires("drop_identity", X, "a = Dropout(x); b = Reshape(a, $[0, 6]); y = Abs(b)", "Abs"),
    stays("drop_identity", "float[3, 3] x", "y = Transpose(x)"),
    fires("gather_as_view", X, "a = Gather<axis = 1>(x, $[0, 1, 2, 3, 4, 5]); y = Abs(a)", "Abs"),
    stays("gather_as_view", X, "y = Gather<axis = 1>(x, $[0, 1, 3])"),
    stays("gather_as_view", X, "y = Gather(x, $[-1, 0])"),
    fires("compose_views", X, "a = Slice(x, $[1], $[5], $[1]); y = Slice(a, $[1], $[END], $[0])", "Slice"),
    stays(
        "compose_views",
        "float[2, 3, 5] x",
        "a = Transpose(x); b = Reshape(a, $[6, 5]); y = Softmax(b)",
        skip=["simplify"],
    ),
    fires("respell_view", "float[1, 6] x", "y = Transpose(x)", "Reshape"),
    stays("respell_view", X, "y = Transpose(x)"),
)

test_joins = table(
    fires("drop_empty_joins", X, "a = Pad(x, $[0, 0, 0, 0]); b = Concat<axis = 0>(a); y = Abs(b)", "Abs"),
    stays("drop_empty_joins", "float[N] x, float[M] z", "y = Concat<axis = 0>(x, z)", sizes=[{"N": 0, "M": 2}]),
    fires("merge_concats", TWO, "a = Concat<axis = 1>(x, z); y = Concat<axis = -1>(z, a)", "Concat"),
    stays("merge_concats", TWO, "a = Concat<axis = 1>(x, z); y = Concat<axis = 0>(a, a)"),
    fires("join_constant_parts", "float[N] x", "y = Concat<axis = 0>($[1.0], $[2.0], x, $[3.0])", "Concat"),
    stays("join_constant_parts", "float[N] x", "y = Concat<axis = 0>($[1.0], x, $[3.0])"),
    fires("concat_as_view", X, "a, b = Split<axis = 1>(x, $[2, 4]); c = Concat<axis = 1>(a, b); y = Abs(c)", "Abs"),
    stays("concat_as_view", X, "a, b = Split<axis = 1>(x, $[2, 4]); y = Concat<axis = 1>(b, a)"),
    fires("read_one_part", TWO, "a = Concat<axis = 1>(x, z); y = Slice(a, $[3], $[5], $[1])", "Slice"),
    stays("read_one_part", TWO, "a = Concat<axis = 1>(x, z); y = Slice(a, $[1], $[4], $[1])"),
    fires("drop_unread_padding", X, "a = Pad(x, $[0, 1, 0, 2]); b = Slice(a, $[1], $[7], $[1]); y = Abs(b)", "Abs"),
    stays("drop_unread_padding", X, "a = Pad(x, $[0, 1, 0, 2]); y = Slice(a, $[1], $[8], $[1])"),
)

test_pads = table(
    fires("merge_pads", X, "a = Pad(x, $[1, 0, 0, 2]); y = Pad(a, $[0, 1, 0, 1])", "Pad"),
    stays("merge_pads", X, "a = Pad(x, $[1, 0, 0, 2], $1.0); y = Pad(a, $[0, 1, 0, 1])"),
    stays("merge_pads", X, 'a = Pad<mode = "reflect">(x, $[0, 1, 0, 1]); y = Pad<mode = "reflect">(a, $[0, 1, 0, 1])'),
    fires(
        "pad_into_window", IMAGE, f"a = Pad(x, {AROUND}); y = Conv<pads = [1, 0, 0, 1]>(a, w)", "Conv", weights=FILTERS
    ),
    fires("pad_into_window", IMAGE, f"a = Pad(x, {AROUND}); y = AveragePool<kernel_shape = [3, 3]>(a)", "AveragePool"),
    fires("pad_into_window", IMAGE, f"a = Pad(x, {AROUND}, $-inf); y = MaxPool<kernel_shape = [2, 2]>(a)", "MaxPool"),
    stays("pad_into_window", IMAGE, f"a = Pad(x, {AROUND}, $1.0); y = Conv(a, w)", weights=FILTERS),
    stays(
        "pad_into_window",
        IMAGE,
        f"a = Pad(x, {AROUND}); y = AveragePool<kernel_shape = [1, 1]>(a)",
        "nothing but padding",
    ),
    stays(
        "pad_into_window",
        "float[1, 1, N] x",
        "a = Pad(x, $[0, 0, 0, 0, 0, 1]); y = AveragePool<kernel_shape = [3], strides = [2]>(a)",
        "smaller than the window",
        sizes=[{"N": 4}],
    ),
)

test_indexing = table(
    fires("one_hot_as_gather", IDS, ONE_HOT.format("$[0, 1, 2, 3]"), "Clip Gather", weights=TABLE, feeds=STRAY_IDS),
    stays("one_hot_as_gather", IDS, ONE_HOT.format("$[0, 1, 3, 2]"), weights=TABLE),
    fires("compute_in_table", IDS, "a = Gather(w, x); y = Tanh(a)", "Gather", weights=TABLE),
    stays("compute_in_table", IDS, "a = Gather(w, x); y = Max(a, v)", weights=TABLE | {"v": rand(3, 1)}),
    fires("index_as_view", X, POSITIONS.format("$[0, 1, 2, 3]"), "Shape Slice", weights=TABLE),
    stays("index_as_view", X, POSITIONS.format("$[0, 2, 1, 3]"), weights=TABLE),
    fires(
        "merge_gathers", X, "a = Gather<axis = 1>(x, $[5, 0, -2, 2]); y = Gather<axis = 1>(a, $[3, -4, 1])", "Gather"
    ),
    stays("merge_gathers", "float[6, 6] x", "a = Gather<axis = 1>(x, $[5, 0, 2]); y = Gather(a, $[2, 0, 1])"),
    fires(
        "gather_only_what_is_read",
        X,
        "a = Gather<axis = 1>(x, $[5, 0, 4, 2, 1]); y = Slice(a, $[1], $[4], $[1])",
        "Gather",
    ),
    stays("gather_only_what_is_read", X, "a = Gather<axis = 1>(x, $[5, 0, 4]); y = Slice(a, $[1], $[4], $[0])"),
)
