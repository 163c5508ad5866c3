import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

RULE = "einsum_as_matmul"


def einsum(equation, a, b, **options):
    return Rewrite(model(f"float[{a}] a, float[{b}] b", f'y = Einsum<equation = "{equation}">(a, b)'), **options)


def test_a_dense_layer_with_heads_is_a_product_by_one_matrix():
    done = Rewrite(model("float[B, T, 8] x", 'y = Einsum<equation = "def,abd->abef">(w, x)', w=rand(8, 2, 4)))
    assert done.ops == ["MatMul", "Reshape"]


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("...ij,...jk", "4, 1, 2, 3", "1, 5, 3, 2"),
        ("kj, ji", "2, 3", "3, 4"),
        ("bhid,bhjd->bhij", "B, 2, T, 4", "C, 2, 5, 4"),
        ("i,i->", "3", "3"),
        ("i...,ij->j...", "3, 2, 5", "3, 4"),
    ],
)
def test_ellipses_broadcasts_and_implicit_results(equation, a, b):
    sizes = [{"B": 3, "C": 1, "T": 2}, {"B": 1, "C": 3, "T": 1}, {"B": 2, "C": 2, "T": 0}]
    assert "Einsum" not in einsum(equation, a, b, sizes=sizes).ops


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [("ii,ij->j", "3, 3", "3, 2"), ("ij,jk->k", "2, 3", "3, 4"), ("ij,jk->ik", "2, 1", "3, 4"), ("i,j->ij", "2", "3")],
    ids=["diagonal", "sum_of_one", "broadcast_sum", "outer"],
)
def test_an_einsum_that_is_no_product_of_matrices_stays(equation, a, b):
    assert RULE not in einsum(equation, a, b).fired


def test_random_equations():
    rng, fired = np.random.default_rng(7), 0
    for _ in range(60):
        sizes = dict(zip("abcde", rng.integers(1, 4, 5)))
        left, right = ("".join(rng.permutation([*sizes])[: rng.integers(1, 5)]) for _ in range(2))
        kept = [label for label in sizes if (label in left) != (label in right)]
        kept += [label for label in left if label in right and rng.random() < 0.4]
        shapes = (", ".join(str(sizes[label]) for label in term) for term in (left, right))
        fired += RULE in einsum(f"{left},{right}->{''.join(rng.permutation(kept))}", *shapes).fired
    assert fired > 25
