"""Products of what is repeated or broadcast."""

import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import Builder
from passes.cases import fires, stays, table

USER = "float[B, 1, 64] u, float[B, 50, 8] v"
JOINED = "e = Expand(u, $[1, 50, 1]); c = Concat<axis = 2>(e, v); y = MatMul(c, w)"
PLANES = "float[1, 64, 1, 1] u, float[1, 8, 9, 9] v"
SPREAD = "e = Expand(u, $[1, 1, 9, 9]); c = Concat<axis = 1>(e, v); y = Conv{}(c, w)"
GREY = "e = Tile(x, $[1, 3, 1, 1]); y = Conv<pads = [1, 1, 1, 1]{}>(e, w)"
WEIGHTED = "p = Mul(x, g); y = ReduceSum(p, $[1])"

test_cases = table(
    fires("multiply_repeats_once", USER, JOINED, "MatMul MatMul Add", weights={"w": rand(72, 32)}),
    stays("multiply_repeats_once", USER, JOINED, weights={"w": np.full((72, 32), np.inf, "f")}, feeds=[]),
    fires("multiply_repeats_once", PLANES, SPREAD.format(""), "Conv Conv Sub", weights={"w": rand(32, 72, 1, 1)}),
    stays("multiply_repeats_once", PLANES, SPREAD.format("<pads = [1, 1, 1, 1]>"), weights={"w": rand(32, 72, 3, 3)}),
    fires("add_weights_of_copies", "float[N, 1, 9, 9] x", GREY.format(""), "Conv", weights={"w": rand(6, 3, 3, 3)}),
    stays("add_weights_of_copies", "float[N, 1, 9, 9] x", GREY.format(", group = 3"), weights={"w": rand(6, 1, 3, 3)}),
    fires(
        "stack_small_products",
        "float[2, 1, 3, 3] r, float[2, 500, 3, 1] p",
        "y = MatMul(r, p)",
        "Squeeze Squeeze Transpose MatMul Unsqueeze",
    ),
    fires(
        "stack_small_products",
        "float[2, 1, 3, 3] r, float[1000, 3, 1] p",
        "e = Expand(r, $[2, 500, 3, 3]); f = Reshape(e, $[1000, 3, 3]); y = MatMul(f, p)",
        "Reshape Squeeze Transpose MatMul Reshape",
    ),
    stays("stack_small_products", "float[2, 500, 3, 3] r, float[2, 500, 3, 1] p", "y = MatMul(r, p)"),
    fires("sum_products_by_matmul", "float[N, 200, 64] x, float[N, 200, 1] g", WEIGHTED, "Reshape MatMul"),
    stays("sum_products_by_matmul", "float[N, 200, 64] x, float[N, 200, 64] g", WEIGHTED),
)


@pytest.mark.parametrize("seed", range(24))
def test_random_parts(seed):
    """Rows, images or flattened rows, joined from parts that repeat along any axes, by an Expand or a Tile."""
    rng, make = np.random.default_rng(seed), Builder(opset=(13, 18)[seed % 2])
    kind, x = ("rows", "image", "flat", "transposed")[seed // 2 % 4], make.input(["B", 6, "W", 64])
    parts = [x][: rng.integers(2)]
    for _ in range(rng.integers(1, 3)):
        axes = [[1], [2], [1, 2], [0]][rng.integers(4)]
        part = make("Slice", make("Sin", parts[-1] if parts == [x] else x), [0] * len(axes), [1] * len(axes), axes)
        if axes == [1] and rng.random() < 0.5:
            parts.append(make("Tile", make("Slice", x, [0], [2], [1]), [1, 3, 1, 1]))
        else:
            parts.append(make("Expand", part, make("Shape", x)))
    parts, width = list(map(str, rng.permutation(parts))), 64 * len(parts)
    if kind == "image":
        joined = make("Concat", *(make("Transpose", part, perm=[0, 3, 1, 2]) for part in parts), axis=1)
    else:
        joined = make("Concat", *parts, axis=3)
    if kind == "rows":
        y = make("Add", make("MatMul", joined, rand(width, 16)), rand(16))
    elif kind == "flat":
        y = make("Gemm", make("Flatten", joined, axis=3), rand(16, width), rand(16), transB=1)
    else:
        image = joined if kind == "image" else make("Transpose", joined, perm=[0, 3, 1, 2])
        y = make("Conv", image, rand(16, width, 1, 1), rand(16), strides=[int(rng.integers(1, 3))] * 2)
    sizes = [{"B": 2, "W": 3}, {"B": 1, "W": 1}, {"B": 0, "W": 2}]
    done = Rewrite(make.model(y), sizes=sizes, target=("cpu", "portable")[seed % 3 == 0])
    assert "multiply_repeats_once" in done.fired or kind in ("image", "transposed") or done.refusals
