import numpy as np
import pytest
from helpers import Rewrite, rand
from onnx import TensorProto
from passes.building import Builder, portable
from passes.cases import fires, stays, table

GRID = """size = Shape(ids); b = Gather(size, $0); t = Gather(size, $1); rows = Range($0, b, $1);
    r = Unsqueeze(rows, $[1]); columns = Range($0, t, $1); whole = Expand(r, size); all = Expand(columns, size);
    i = Unsqueeze(whole, $[2]); j = Unsqueeze(all, $[2]); grid = Concat<axis = 2>({}); y = GatherND(mask, grid)"""
INPUTS = "int64[B, T] ids, float[M, L] mask"
SIZES = [{"B": 2, "T": 3, "M": 4, "L": 5}, {"B": 1, "T": 1, "M": 1, "L": 1}, {"B": 0, "T": 3, "M": 3, "L": 2}]


def test_indexing_by_a_grid_of_ranges_is_a_slice():
    assert portable(INPUTS, GRID.format("i, j"), sizes=SIZES, target="cpu").ops == ["Shape", "Slice", "Reshape"]


@pytest.mark.parametrize("order", ["j, i", "i, i"])
def test_another_grid_is_no_slice(order):
    assert "GatherND" in portable(INPUTS, GRID.format(order), sizes=SIZES[:2], target="cpu").ops


X, SQUARE = "float[N, 6, 4] x", "float[64, 64] x"
COUNT = "n = Shape<end = 1>(x); s = Squeeze(n); r = Range($0, s, $1);"
ROWS = "rows = Expand(i, $[1, 1, 4]); y = GatherElements<axis = 1>(x, rows)"
REVERSED = "l = Sub(s, $1); i = Sub(l, r); y = Gather(x, i)"

test_gathers = table(
    fires("index_as_view", X, COUNT + "a = Gather(x, r); y = Abs(a)", "Abs"),
    fires("index_as_view", X, COUNT + REVERSED, "Slice"),
    fires("index_as_view", X, COUNT + "i = Sub(r, s); a = Gather(x, i); y = Abs(a)", "Abs"),
    stays("index_as_view", X, COUNT + "i = Sub(r, $1); y = Gather(x, i)"),
    stays("index_as_view", X, COUNT + "i = Div(r, $2); y = Gather(x, i)"),
    fires("index_as_view", SQUARE, "y = GatherND(x, i)", "Reshape Slice", weights={"i": np.c_[:64, :64]}),
    stays("index_as_view", SQUARE, "y = GatherND(x, i)", weights={"i": np.c_[:64, :64].clip(1)}),
    fires("gather_whole_rows", "float[1, 6, 4] x, int64[1, K, 1] i", ROWS, "Squeeze Gather"),
    fires("gather_whole_rows", "float[2, 6, 4] x, int32[2, 999, 1] i", ROWS,
          "Squeeze Cast Less Add Where Unsqueeze GatherND"),
    stays("gather_whole_rows", "float[2, 6, 5] x, int64[2, K, 1] i", ROWS),
    stays("gather_whole_rows", "float[2, 6, 4] x, int64[2, K, 4] i", ROWS),
    stays("gather_before_repeating", "float[2, 1, 4] x, int64[2, 9, 4] i",
          "wide = Expand(x, $[1, 99, 1]); y = GatherElements<axis = 1>(wide, i)"),
    stays("gather_only_what_is_read", "float[2, 6, 4] x, int64[2, 9, 4] i",
          "g = GatherElements<axis = 1>(x, i); y = Slice(g, $[1], $[3], $[2])"),
    stays("gather_only_what_is_read", "float[2, 6, 4] x, int64[2, 9, 1] i",
          "g = GatherND<batch_dims = 1>(x, i); y = Slice(g, $[1], $[2], $[0])"),
    fires("gather_along_one_axis", X + ", int64[K] i", "j = Unsqueeze(i, $[1]); y = GatherND(x, j)", "Gather",
          sizes=[{"N": 2, "K": 3}]),
    stays("gather_along_one_axis", "float[2, 6] x, int64[2, 1] i", "y = GatherND<batch_dims = 1>(x, i)"),
)  # fmt: skip


@pytest.mark.parametrize("seed", range(12))
def test_random_grids_are_views(seed):
    """Each coordinate steps along an axis of its own, forwards, backwards or not at all, and may count from the end."""
    rng, build = np.random.default_rng(seed), Builder()
    shape, lengths = (7, 9, 4096), rng.integers(2, 4, 3)
    columns = []
    for size, along in zip(shape, rng.permutation(np.indices(lengths))):
        column = along * rng.choice([-2, -1, 1, 1, 2])
        columns.append(column - column.min() + rng.integers(2) - size * rng.integers(2))
    x = build.input(shape)
    done = Rewrite(build.model(build("GatherND", x, np.stack(columns[: 2 + seed % 2], -1))), target="portable")
    assert "GatherND" not in done.ops


@pytest.mark.parametrize("seed", range(12))
def test_random_rows(seed):
    """With repeated and negative indices, none at all, and fewer samples than the data have."""
    rng, build, axis = np.random.default_rng(seed), Builder(), seed % 3
    shape, listed = [*["B", 2][:axis], "N", 8, 32], [*["A", 2][:axis], "K", 1, 1]
    x, index = build.input(shape), build.input(listed, TensorProto.INT64)
    wide = build(["Expand", "Tile"][seed % 2], index, [*[1] * (axis + 1), 8, 32])
    feeds = [
        {x: rand(*[3, 2][:axis], 5, 8, 32), index: rng.integers(-5, 5, (*[samples, 2][:axis], picks, 1, 1))}
        for samples, picks in ((3, 9), (2, 1), (3, 0))
    ]
    done = Rewrite(build.model(build("GatherElements", x, wide, axis=axis)), feeds=feeds, target="portable")
    assert "GatherElements" not in done.ops


@pytest.mark.parametrize(("start", "hop", "fired"), [(0, 16, True), (32, 48, True), (-16, 16, False), (0, 17, False)])
def test_frames_are_gathered_in_blocks(start, hop, fired):
    body = f"""n = Shape<start = 1>(x); s = Squeeze(n); e = Sub(s, $63); r = Range(${start}, e, ${hop});
        c = Unsqueeze(r, $[1]); i = Add(c, steps); y = Gather<axis = 1>(x, i)"""
    sizes = [{"T": length} for length in (205, 64, 20)]
    done = portable("float[2, T] x", body, weights={"steps": np.arange(64)}, sizes=sizes)
    assert ("gather_runs_whole" in done.fired) == fired


@pytest.mark.parametrize("seed", range(6))
def test_random_slices_of_what_is_gathered(seed):
    rng, operator = np.random.default_rng(seed), ["Gather<axis = 1>", "GatherElements<axis = 1>", "GatherND"][seed % 3]
    listed, axis = [((3, "K"), 2), ((2, "K", 16), 1), (("K", 2), 0)][seed % 3]
    start, end, step = [(0, 3, 1), (1, 6, 2)][seed // 3]
    body = f"g = {operator}(x, i); y = Slice(g, $[{start}], $[{end}], $[{axis}], $[{step}])"
    feeds = [
        {"x": rand(2, 5, 16), "i": rng.integers(-2, 2, [picks if size == "K" else size for size in listed])}
        for picks in (9, 2, 0)
    ]
    done = portable(f"float[2, 5, 16] x, int64[{', '.join(map(str, listed))}] i", body, feeds=feeds)
    assert "gather_only_what_is_read" in done.fired


@pytest.mark.parametrize("seed", range(6))
def test_random_gathers_from_expanded_data(seed):
    """The repeated axis stands before or behind the gathered one, and the index may be shorter along it."""
    rng, axis, repeats = np.random.default_rng(seed), 1 + seed % 2, [40, 40, 7][seed // 2]
    data, wide, listed = ([2, *pair[:: -1 if axis == 2 else 1], 3] for pair in (["N", 1], [1, 40], ["K", repeats]))
    build = Builder()
    x, index = build.input(data), build.input(listed, TensorProto.INT64)
    picked = build("GatherElements", build("Expand", x, wide), index, axis=axis)
    feeds = [
        {
            x: rand(*(5 if n == "N" else n for n in data)),
            index: rng.integers(-5, 5, [k if n == "K" else n for n in listed]),
        }
        for k in (9, 1, 0)
    ]
    assert "Expand" not in Rewrite(build.model(picked), feeds=feeds, target="portable").ops


@pytest.mark.parametrize(("columns", "picks", "fired"), [(9, 99, True), (300, 8, False), ("N", 99, False)])
def test_columns_are_gathered_as_rows_only_where_many_are_picked(columns, picks, fired):
    feed = {
        "x": rand(2, 32, 9 if columns == "N" else columns),
        "i": np.random.default_rng(0).integers(-9, 9, (2, 1, picks)),
    }
    body = "wide = Expand(i, $[1, 32, 1]); y = GatherElements<axis = 2>(x, wide)"
    done = portable(f"float[2, 32, {columns}] x, int64[2, 1, {picks}] i", body, feeds=[feed])
    assert ("GatherElements" not in done.ops) == fired
