import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import Rewrite, rand
from passes.building import model

from shapeopt.targets.cpu import CPU

RULE = "read_heads_in_place"
HEADS = """qr = Reshape(q, $[0, 0, 4, 16]); kr = Reshape(k, $[0, 0, 4, 16]); vr = Reshape(v, $[0, 0, 4, 16]);
    qt = Transpose<perm = [0, 2, 1, 3]>(qr); kt = Transpose<perm = [0, 2, 3, 1]>(kr);
    vt = Transpose<perm = [0, 2, 1, 3]>(vr); s = MatMul(qt, kt); p = Softmax(s); o = MatMul(p, vt);
    back = Transpose<perm = [0, 2, 1, 3]>(o); y = Reshape(back, $[0, 0, 64])"""
PRODUCTS = "q0 = MatMul(x, wq); q = Add(q0, bias); k = MatMul(x, wk); v = MatMul(x, wv);"
WEIGHTS = {f"w{name}": rand(64, 64, seed=seed) / 8 for seed, name in enumerate("qkv")} | {"bias": rand(64)}


def copies(done, folder):
    """The Transposes that are left once onnxruntime has loaded the model."""
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(folder / "loaded.onnx")
    ort.InferenceSession(done.model.SerializeToString(), options)
    return sum(node.op_type == "Transpose" for node in onnx.load(folder / "loaded.onnx").graph.node)


def test_one_sequence_needs_no_copy_to_split_heads(tmp_path):
    done = Rewrite(model("float[1, T, 64] x", PRODUCTS + HEADS, **WEIGHTS), sizes=[{"T": 7}, {"T": 1}])
    assert copies(done, tmp_path) == 1


def test_a_batch_is_moved_behind_the_tokens_once(tmp_path):
    sizes = [{"B": 3, "T": 7}, {"B": 1, "T": 1}, {"B": 0, "T": 2}]
    assert copies(Rewrite(model("float[B, T, 64] x", PRODUCTS + HEADS, **WEIGHTS), sizes=sizes), tmp_path) == 2


def test_heads_that_are_taken_one_by_one_are_not_read_by_strides(monkeypatch):
    monkeypatch.setattr(CPU, "cache_bytes", 16)
    body = "q = MatMul(x, wq); k = MatMul(x, wk); v = MatMul(x, wv);" + HEADS
    done = Rewrite(model("float[B, 20, 64] x", body, **{name: WEIGHTS[name] for name in ("wq", "wk", "wv")}))
    assert {RULE, "attend_head_by_head"} & done.fired == {"attend_head_by_head"}


def test_keys_of_one_sequence_may_broadcast_over_a_batch():
    body = "q = MatMul(x, wq); y2 = MatMul(x, wk); k = MatMul(memory, wk); v = MatMul(memory, wv);" + HEADS
    sizes = [{"B": 3, "M": 1}, {"B": 1, "M": 3}, {"B": 2, "M": 2}]
    weights = {name: WEIGHTS[name] for name in ("wq", "wk", "wv")}
    assert (
        RULE
        in Rewrite(
            model("float[B, 5, 64] x, float[M, 9, 64] memory", body, **weights),
            sizes=sizes,
            test_shapes={"x": (4, 5, 64), "memory": (4, 9, 64)},
        ).fired
    )


@pytest.mark.parametrize(("zero", "moved"), [("zero", True), ("zeros", False)])
def test_integer_products_move_their_rows_unless_each_has_a_zero_point(zero, moved):
    body = "".join(
        f"{n}0 = MatMulInteger(x, w{n}, {zero}); {n}1 = Cast<to = 1>({n}0); {n} = Mul({n}1, $1e-4);" for n in "qkv"
    )
    weights = {f"w{n}": (WEIGHTS[f"w{n}"] * 100).astype(np.int8) for n in "qkv"}
    original = model("uint8[2, 16, 64] x", body + HEADS, **weights, **{zero: np.ones(() if moved else 16, np.uint8)})
    assert (RULE in Rewrite(original, feeds=None if moved else []).fired) == moved


def test_heads_that_come_from_no_product_stay():
    assert RULE not in Rewrite(model("float[2, 9, 64] q, float[2, 9, 64] k, float[2, 9, 64] v", HEADS)).fired


def test_other_targets_keep_the_batch_first():
    assert RULE not in Rewrite(model("float[B, T, 64] x", PRODUCTS + HEADS, **WEIGHTS), target="gpu").fired
