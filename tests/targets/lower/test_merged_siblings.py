import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model


@pytest.mark.parametrize(("rows", "products"), [(1, 1), (64, 2)])
def test_products_of_few_rows_are_one(rows, products):
    body = "m = MatMul(x, a); y = Add(m, bias); y2 = MatMul(x, b)"
    done = Rewrite(model(f"float[1, {rows}, 8] x", body, a=rand(8, 5), b=rand(8, 3), bias=rand(5)), target="gpu")
    assert done.ops.count("MatMul") == products


@pytest.mark.parametrize(("dilation", "convs"), [(1, 1), (2, 2)])
def test_convs_of_a_sequence_with_equal_windows_are_one(dilation, convs):
    body = f"y = Conv(x, a, bias); y2 = Conv<dilations = [{dilation}]>(x, b)"
    done = Rewrite(model("float[N, 4, 20] x", body, a=rand(5, 4, 3), b=rand(2, 4, 3), bias=rand(5)))
    assert done.ops.count("Conv") == convs


def test_a_large_integer_bias_stays_exact_beside_a_product_without_one():
    body = "m = MatMul(x, a); y = Add(m, bias); y2 = MatMul(x, b)"
    weights = {"a": np.array([[1, 2], [3, 4]]), "b": np.array([[5], [6]]), "bias": np.array([2**60 + 1, 7])}
    assert Rewrite(model("int64[1, 2] x", body, **weights), target="gpu").ops.count("MatMul") == 1


def test_products_may_have_no_rows_at_all():
    Rewrite(model("float[N, 0, 8] x", "y = MatMul(x, a); y2 = MatMul(x, b)", a=rand(8, 5), b=rand(8, 3)), target="gpu")


def test_hundreds_of_parts_come_from_one_split():
    weights = {f"w{n}": rand(4, 2, seed=n) for n in range(200)}
    body = ";".join(f"y{n} = MatMul(x, w{n})" for n in range(200))
    assert Rewrite(model("float[1, 4] x", body, **weights), target="gpu").ops == ["MatMul", "Split"]
