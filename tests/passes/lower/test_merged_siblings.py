import pytest
from helpers import Rewrite, rand
from passes.building import model


@pytest.mark.parametrize(("rows", "products"), [(1, 1), (64, 2)])
def test_products_of_few_rows_are_one(rows, products):
    body = "m = MatMul(x, a); y = Add(m, bias); y2 = MatMul(x, b)"
    done = Rewrite(model(f"float[1, {rows}, 8] x", body, a=rand(8, 5), b=rand(8, 3), bias=rand(5)))
    assert done.ops.count("MatMul") == products


@pytest.mark.parametrize(("dilation", "convs"), [(1, 1), (2, 2)])
def test_convs_of_a_sequence_with_equal_windows_are_one(dilation, convs):
    body = f"y = Conv(x, a, bias); y2 = Conv<dilations = [{dilation}]>(x, b)"
    done = Rewrite(model("float[N, 4, 20] x", body, a=rand(5, 4, 3), b=rand(2, 4, 3), bias=rand(5)))
    assert done.ops.count("Conv") == convs
