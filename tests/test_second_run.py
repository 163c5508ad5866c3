"""A second run changes nothing. `Rewrite` asserts that of every case; these are the ways in which it could."""

import pytest
from helpers import Rewrite, parse, rand
from passes.building import model, portable

import shapeopt


def test_weights_that_two_branches_share_are_changed_in_one_run():
    def branch(name, activation):
        layers = " ".join(
            f"{name}p{n} = MatMul({f'{name}a{n - 1}' if n else 'x'}, w{n})  {name}s{n} = Mul({name}p{n}, half)"
            f"  {name}a{n} = {activation}({name}s{n})"
            for n in range(4)
        )
        return f"{name} () => (float[64, 32] {name}a3) {{ {layers} }}"

    text = f"""g (bool c, float[64, 32] x) => (float[64, 32] y) <float half = {{0.5}}> {{
        y = If<then_branch = {branch("t", "Tanh")}, else_branch = {branch("e", "Erf")}>(c) }}"""
    weights = {f"w{n}": rand(32, 32, seed=n) / 4 for n in range(4)}
    assert "Mul" not in Rewrite(parse(text, **weights), target="portable", max_fold_size=5000).ops


def test_a_new_allowance_folds_no_more():
    body = "a = Tile(v, $[256]); b = Tile(w, $[256]); c = Exp(a); d = Concat<axis = 0>(b, c); y = Add(x, d)"
    portable("float[2048] x", body, weights={"v": rand(4), "w": rand(4, seed=1)}, max_fold_size=5000)
    body = "a = MatMul(u, v); b = MatMul(u, w); y = Add(x, a); y2 = Mul(x, b)"
    weights = {"u": rand(32, 1), "v": rand(1, 32), "w": rand(1, 32, seed=1)}
    assert portable("float[32, 32] x", body, weights=weights, max_fold_size=5000).ops.count("MatMul") == 2


@pytest.mark.parametrize(("detour", "is_unchanged"), [("", True), ("n = Mul(m, $[1]);", False)])
def test_sizes_are_computed_in_another_way_only_if_that_is_shorter(detour, is_unchanged):
    size = "n" if detour else "m"
    body = f"s = Shape(x); m = Gather(s, $[0]); {detour} y = Tile(z, {size})"
    done = portable("float[N, 3] x, float[2] z", body, opset=13)
    assert (done.result.is_unchanged, done.ops) == (is_unchanged, ["Shape", "Gather", "Tile"])


@pytest.mark.parametrize("target", ["cpu", "portable", "gpu"])
def test_the_same_bytes_from_the_input_and_from_the_output(tmp_path, target):
    body = """q = MatMul(x, a); k = MatMul(x, b); h = Tanh(q); m = Mul(h, k); i = Identity(m)
        s = Add(i, x); y = LayerNormalization(s, g)"""
    original = model("float[1, 1, 32] x", body, a=rand(32, 32), b=rand(32, 32, seed=1), g=rand(32))
    first, again, second = (tmp_path / f"{name}.onnx" for name in ("first", "again", "second"))
    for source, output in ((original, first), (original, again), (first, second)):
        report = shapeopt.optimize(source, output, target=target, verify=False).report
    assert report.status == "unchanged"
    assert first.read_bytes() == again.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("body", "op", "count"),
    [
        ("a = Selu(x); y = Conv(a, k)", "Mul", 0),
        ("a = Relu(x); y = Softplus(a)", "Relu", 1),
    ],
)
def test_what_a_targets_rule_uncovers_is_done_in_the_first_run(body, op, count):
    assert Rewrite(model("float[1, 16, 32, 32] x", body, k=rand(16, 16, 1, 1))).ops.count(op) == count
