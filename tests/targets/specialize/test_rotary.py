import pytest
from helpers import Rewrite, rand
from passes.building import model

RULE = "rotate_before_splitting_heads"
INPUTS = "float[B, T, 32] x, float[1, T, 16] angles, float[B, 2, P, 32] past"
TABLES = "both = Concat<axis = -1>(angles, angles); cos = Cos(both); sin = Sin(both);"
SIZES = [{"B": 2, "T": 3, "P": 5}, {"B": 1, "T": 1, "P": 0}, {"B": 2, "T": 0, "P": 1}, {"B": 0, "T": 2, "P": 1}]


def rotation(name, heads, turn="n, a"):
    body = f"""#m = MatMul(x, w#); #r = Reshape(#m, $[0, 0, {heads}, 32]); #t = Transpose<perm = [0, 2, 1, 3]>(#r);
        #a = Slice(#t, $[0], $[16], $[3]); #b = Slice(#t, $[16], $[END], $[3]); #n = Neg(#b);
        #c = Concat<axis = -1>(#{turn.replace(", ", ", #")}); #d = Mul(#t, cos); #e = Mul(#c, sin); # = Add(#d, #e);"""
    return body.replace("#", name)


def decoder(keys="Concat<axis = 2>(past, k)", tables=TABLES, turn="n, a", inputs=INPUTS, **options):
    body = f"{tables} {rotation('q', 4, turn)} {rotation('k', 2, turn)} y = Tanh(q); y2 = {keys}; y3 = MatMul(x, wv)"
    weights = {"wq": rand(32, 128), "wk": rand(32, 64), "wv": rand(32, 16, seed=1)}
    return Rewrite(model(inputs, body, **weights), sizes=SIZES, trust_dim_names=True, **options)


def test_a_decoding_step_has_one_product_and_one_rotation():
    done = decoder(target="gpu")
    assert [done.ops.count(op) for op in ("MatMul", "Add", "Neg")] == [1, 1, 0]
    assert "merge_sibling_products" in done.fired


def test_products_stay_apart_without_a_cache():
    done = decoder(keys="Tanh(k)", target="gpu")
    assert [done.ops.count(op) for op in ("MatMul", "Add", "Neg")] == [3, 2, 0]


@pytest.mark.parametrize("turn", ["a, n", "n, b"])
def test_another_turn_is_no_rotary_embedding(turn):
    assert RULE not in decoder(turn=turn).fired


def test_a_portable_model_keeps_the_spelling_that_other_runtimes_look_for():
    assert decoder(target="portable").ops.count("Neg") == 2


def test_contrib_has_a_kernel_for_tables_with_equal_halves():
    assert decoder(contrib=True).ops.count("RotaryEmbedding") == 1
    unequal = "other = Abs(angles);" + TABLES.replace("angles, angles", "angles, other")
    done = decoder(tables=unequal, contrib=True)
    assert (RULE in done.fired, "RotaryEmbedding" in done.ops) == (True, False)


def test_the_kernel_takes_a_table_for_each_sequence_of_a_batch_that_may_be_empty():
    assert "RotaryEmbedding" in decoder(inputs=INPUTS.replace("[1, T, 16]", "[B, 1, T, 16]"), contrib=True).ops


def test_the_kernel_needs_no_new_opset():
    inputs = "float[1, T, 32] x, float[1, T, 16] angles"
    body = f"{TABLES} {rotation('q', 4)} y = Tanh(q)".replace("-1>(angles", "2>(angles").replace("-1>", "3>")
    done = Rewrite(model(inputs, body, 10, wq=rand(32, 128)), contrib=True, trust_dim_names=True)
    assert "RotaryEmbedding" in done.ops


def test_the_kernel_rounds_otherwise_so_it_is_not_exact():
    assert "RotaryEmbedding" not in decoder(contrib=True, exact=True).ops


def test_a_single_head_of_keys_is_rotated_with_the_queries():
    body = f"{TABLES} {rotation('q', 4)} {rotation('k', 1)} y = Tanh(q); y2 = Concat<axis = 2>(past, k)"
    inputs = "float[1, T, 32] x, float[1, 1, T, 16] angles, float[1, 1, P, 32] past"
    done = Rewrite(model(inputs, body, wq=rand(32, 128), wk=rand(32, 32)), trust_dim_names=True)
    assert [done.ops.count(op) for op in ("MatMul", "Add", "Neg")] == [1, 1, 0]
