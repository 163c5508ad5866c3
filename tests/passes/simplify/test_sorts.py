import numpy as np
import pytest
from helpers import Rewrite
from passes.building import model
from passes.cases import fires, stays, table

X, SORT = "float[2, 9] x", "v, i = TopK(x, $[9]);"

test_sorts = table(
    fires("sort_only_what_is_read", X, SORT + "y = Slice(i, $[0], $[3], $[1])", "TopK"),
    fires("sort_only_what_is_read", X, SORT + "y = Gather<axis = 1>(v, $0)", "TopK Squeeze"),
    fires("sort_only_what_is_read", X, SORT + "y = Slice(v, $[-2], $[9], $[1])", "Slice TopK Slice"),
    fires("sort_only_what_is_read", X + ", float[9, 64] z", SORT + "g = Gather(z, i); y = Slice(g, $[0], $[3], $[1])",
          "TopK Gather"),
    stays("sort_only_what_is_read", X, SORT + "y = Slice(i, $[1], $[9], $[1])"),
    stays("sort_only_what_is_read", X, "v, i = TopK(x, $[8]); y = Slice(i, $[-1], $[9], $[1])"),
    stays("sort_only_what_is_read", X, SORT + "y = Slice(i, $[0], $[1], $[0])"),
    stays("sort_only_what_is_read", X, SORT + "y = Slice(i, $[0], $[3], $[1]); y2 = Abs(v)"),
    stays("sort_only_what_is_read", X, SORT + "y = Slice(i, $[0], $[3], $[1])", "NaN", exact=True),
)  # fmt: skip


@pytest.mark.parametrize("seed", range(16))
def test_ties_keep_their_order(seed):
    """onnxruntime has other methods for one, for a few and for many."""
    rng, axis = np.random.default_rng(seed), seed % 2
    first, last = (0, 1) if seed < 2 else (rng.integers(2), rng.choice([2, 5, 150]))
    heads = f"y = Slice(i, $[{first}], $[{last}], $[{axis}]); y2 = Slice(v, $[0], $[1], $[{axis}])"
    if seed % 8 > 3:
        heads = f"y = Slice(i, $[{-last}], $[END], $[{axis}]); y2 = Slice(v, $[-1], $[END], $[{axis}])"
    body = (
        f"n = Shape<start = {axis}, end = {axis + 1}>(x); v, i = TopK<axis = {axis}, largest = {seed // 2 % 2}>(x, n);"
    )
    feeds = [{"x": rng.integers(0, 4, np.roll([n, 3], axis)).astype(np.float32)} for n in (200, 3, 1)]
    done = Rewrite(model(f"float[{['N, 3', '3, N'][axis]}] x", body + heads), feeds=feeds, target="portable")
    assert "sort_only_what_is_read" in done.fired
