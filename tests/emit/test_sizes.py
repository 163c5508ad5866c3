import pytest
from helpers import Rewrite, parse

EMPTY_TOO = [{"A": 3, "B": 5}, {"A": 1, "B": 1}, {"A": 0, "B": 2}, {"A": 2, "B": 0}]


def sizes_of(expression, opset):
    return parse(
        f"""g (float[A, B] x) => (int64[1] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}> {{
        s = Shape(x)  a = Gather(s, zero)  b = Gather(s, one)  {expression} }}""",
        opset,
    )


@pytest.mark.parametrize("opset", [9, 11, 18])
@pytest.mark.parametrize(
    "expression",
    [
        "y = Sub(a, b)",
        "p = Mul(a, b)  q = Add(p, three)  y = Div(q, three)",
        "p = Neg(a)  y = Div(p, three)",
        "p = Sub(a, b)  y = Abs(p)",
    ],
)
def test_a_size_that_is_an_output_is_computed(expression, opset):
    assert "fold_sizes" in Rewrite(sizes_of(expression, opset), sizes=EMPTY_TOO).fired


def test_a_size_that_two_reshapes_need_is_read_once():
    done = Rewrite(
        """g (float[A, B, 4] x) => (float[B, A, 4] y, float[B, A, 2, 2] z)
        <int64[2] swap = {1, 0}, int64[1] four = {4}, int64[2] pairs = {2, 2}> {
        s = Shape(x)  lead = Gather(s, swap)  p = Concat<axis = 0>(lead, four)  y = Reshape<allowzero = 1>(x, p)
        n = Neg(x)  t = Shape(n)  again = Gather(t, swap)  q = Concat<axis = 0>(again, pairs)
        z = Reshape<allowzero = 1>(n, q) }""",
        sizes=EMPTY_TOO,
    )
    assert done.ops.count("Shape") == 2 and "Gather" not in done.ops


def test_a_broadcast_size_is_read_from_the_operator_that_makes_it():
    done = Rewrite(
        """g (float[A] x, float[B] z) => (float[C] y) {
        s = Add(x, z)  n = Shape(s)  c = ConstantOfShape(n)  y = Concat<axis = 0>(c, s) }""",
        sizes=[{"A": 3, "B": 1}, {"A": 1, "B": 3}, {"A": 1, "B": 0}],
    )
    assert done.ops == ["Add", "Shape", "ConstantOfShape", "Concat"]


def test_slices_that_partition_a_value_are_one_split():
    text = """g (float[N, 6] x) => (float[N, 2] a, float[N, M] b)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] end = {{{}}}> {{
        a = Slice(x, zero, two, one)  b = Slice(x, two, end, one) }}"""
    assert Rewrite(text.format(6)).ops == ["Split"]
    assert Rewrite(text.format(5)).ops == ["Slice", "Slice"]
