import pytest
from passes.building import portable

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
