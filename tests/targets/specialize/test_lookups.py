import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

SIZES = [(2, 5), (1, 1)]
EMPTY = [(0, 3), (2, 0)]  # on which onnxruntime's Einsum crashes


def looked_up(product, rows=9, indices="L, L", q="N, 4, L, 16", sizes=SIZES):
    case = model(f"float[{q}] q, int64[{indices}] i", f"g = Gather(table, i); {product}", table=rand(rows, 16))
    rng = np.random.default_rng(0)

    def shape(text, batch, length):
        return [{"N": batch, "L": length}.get(size) if size.isalpha() else int(size) for size in text.split(", ")]

    feeds = [{"q": rand(*shape(q, *each)), "i": rng.integers(-rows, rows, shape(indices, *each))} for each in sizes]
    return Rewrite(case, feeds=feeds, trust_dim_names=True)


def test_relative_positions_are_looked_up_after_the_product():
    done = looked_up('y = Einsum<equation = "bhld,lrd->bhlr">(q, g)')
    assert "GatherElements" in done.ops and "Einsum" not in done.ops


def test_so_are_those_of_a_matmul():
    product = "a = Transpose<perm = [1, 0, 2]>(q); b = Transpose<perm = [0, 2, 1]>(g); y = MatMul(a, b)"
    assert "GatherElements" in looked_up(product, q="N, L, 16", sizes=SIZES + EMPTY).ops


@pytest.mark.parametrize("seed", range(10))
def test_random_equations(seed):
    rng = np.random.default_rng(seed)
    terms, operands = [f"bh{rng.choice(['l', 'r'])}d", "lrd"][:: (order := rng.choice([1, -1]))], "qg"[::order]
    equation = f"{','.join(terms)}->{''.join(rng.permutation(list('bhlr')))}"
    shared = "y2 = Neg(q);" * (seed % 2)
    assert "GatherElements" in looked_up(f'{shared} y = Einsum<equation = "{equation}">({", ".join(operands)})').ops


def test_a_large_table_and_rows_that_all_queries_share_stay():
    assert "GatherElements" not in looked_up('y = Einsum<equation = "bhld,lrd->bhlr">(q, g)', rows=1023).ops
    assert "GatherElements" not in looked_up('y = Einsum<equation = "bhld,rd->bhlr">(q, g)', indices="L").ops


def test_a_sum_over_the_gathered_rows_stays():
    product = 'y = Einsum<equation = "bhlr,lrd->bhld">(q, g)'
    assert "GatherElements" not in looked_up(product, indices="L, 16").ops
