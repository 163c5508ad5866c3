import numpy as np
import pytest
from helpers import Rewrite, rand, random_feed, run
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


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize(
    ("equation", "a", "b", "ops"),
    [
        ("nchw,c->nchw", "N, 3, 4, 5", "3", ["Unsqueeze", "Mul"]),
        ("nc,nc->n", "999, 8", "999, 8", ["Mul", "ReduceSum"]),
        ("ij,jk->k", "2, 3", "3, 4", ["ReduceSum", "MatMul", "Squeeze"]),
        ("i,j->ij", "2", "3", ["Unsqueeze", "Mul"]),
    ],
)
def test_what_is_no_product_of_matrices_is_a_mul_or_a_sum(equation, a, b, ops, target):
    assert einsum(equation, a, b, target=target).ops == ops


def test_a_sum_along_sizes_that_may_broadcast_stays():
    assert RULE not in einsum("ij,jk->ik", "2, J", "K, 4", sizes=[{"J": 1, "K": 3}]).fired


def test_three_operands_are_multiplied_in_the_cheaper_order():
    body = 'y = Einsum<equation = "ij,jk,k->i">(a, b, v)'
    done = Rewrite(model("float[64, 64] a, float[64, 64] b, float[64] v", body))
    products = [u for u in done.result.after.order if u.op.name in ("MATMUL", "GEMM")]
    assert [u.count for u in products] == [64, 64]


def test_random_equations():
    rng, fired = np.random.default_rng(7), 0
    for _ in range(40):
        sizes = dict(zip("abcde", map(str, rng.integers(1, 4, 5)))) | {"a": "N"}
        terms = ["".join(rng.permutation([*sizes])[: rng.integers(1, 4)]) for _ in range(rng.integers(1, 6))]
        terms[0] += terms[0][-1] * (rng.random() < 0.2)
        kept = [label for label in sorted(set("".join(terms))) if label == "a" or rng.random() < 0.5]
        inputs = ", ".join(f"float[{', '.join(map(sizes.get, term))}] x{n}" for n, term in enumerate(terms))
        equation, names = f"{','.join(terms)}->{''.join(rng.permutation(kept))}", [f"x{n}" for n in range(len(terms))]
        body = f'y = Einsum<equation = "{equation}">({", ".join(names)})'
        done = Rewrite(model(inputs, body))
        if RULE in done.fired:  # onnxruntime's own Einsum crashes on some empty tensors
            empty, fired = random_feed(done.model, {"N": 0}), fired + 1
            assert run(done.model, empty)[0].shape == np.einsum(equation, *empty.values()).shape
    assert fired > 30
