"""A freed batch is where it really is, though axes of size 1 look alike."""

import numpy as np
import onnx
import pytest
from helpers import assert_agree, parse, rand, run

import shapeopt

WEIGHTS = {"gru_in": rand(1, 9, 4), "gru_on": rand(1, 9, 3), "lstm_in": rand(1, 12, 4), "lstm_on": rand(1, 12, 3)}
WEIGHTS |= {"dense": rand(4, 4), "zero": np.int64([0]), "one": np.int64([1]), "turns": np.int64(5), "yes": np.True_}
GRU, LSTM = "GRU<hidden_size = 3>", "LSTM<hidden_size = 3>"
SWAP = "Transpose<perm = [1, 0, 2]>"


def model(text, batch, opset=18, **weights):
    """`B` in a shape is the batch."""
    used = {name: weight for name, weight in WEIGHTS.items() if name in text}
    for size in ("[B,", " B,", "[B]", " B]"):
        text = text.replace(size, size.replace("B", str(batch)))
    return parse(f"g {text}", opset, **used | weights)


def shapes(values):
    return [[size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim] for value in values]


def assert_like_any_batch(text, result, opset=18, **weights):
    free = model(text, "batch", opset, **weights)
    for side in ("input", "output"):
        assert shapes(getattr(result.graph, side)) == shapes(getattr(free.graph, side))
    sizes = zip(free.graph.input, shapes(free.graph.input))
    feed = {value.name: rand(*(3 if size == "batch" else size for size in shape)) for value, shape in sizes}
    assert_agree(run(free, feed), run(result, feed))


CASES = {
    "last state": f"""(float[B, 5, 4] x) => (float[B, 1, 3] y) {{
        t = {SWAP}(x)  all, h = {GRU}(t, gru_in, gru_on)  y = {SWAP}(h) }}""",
    "step": f"""(float[B, 1, 4] x, float[1, B, 3] h) => (float[B, 1, 3] y, float[1, B, 3] next) {{
        t = {SWAP}(x)  all, next = {GRU}(t, gru_in, gru_on, , , h)  s = Squeeze(all, one)  y = {SWAP}(s) }}""",
    "step with time first": f"""(float[1, B, 4] x, float[1, B, 3] h, float[1, B, 3] c)
        => (float[1, 1, B, 3] y, float[1, B, 3] h2, float[1, B, 3] c2) {{
        y, h2, c2 = {LSTM}(x, lstm_in, lstm_on, , , h, c) }}""",
    "step of vectors, with a setting": f"""(float[B, 4] x, float[1, B, 3] h, float[1] gain)
        => (float[B, 3] y, float[1, B, 3] next) {{
        t = Unsqueeze(x, zero)  all, next = {GRU}(t, gru_in, gru_on, , , h)
        s = Squeeze(next, zero)  y = Mul(s, gain) }}""",
    "time first": f"(float[5, B, 4] x) => (float[5, 1, B, 3] y) {{ y = {GRU}(x, gru_in, gru_on) }}",
    "spelled-out cell": """(float[B, 4] x, float[1, B, 4] h) => (float[1, B, 4] next) {
        s = Squeeze(h, zero)  p = MatMul(s, dense)  a = Add(p, x)  next = Unsqueeze(a, zero) }""",
    "reduction": """(float[B, 5, 4] x) => (float[1, B] y) {
        t = Transpose<perm = [1, 2, 0]>(x)  m = ReduceMax(t, one)  y = ReduceSum<keepdims = 0>(m, zero) }""",
    "from a shape": f"""(float[B, 1, 4] x) => (float[B, 1, 4] y, float[1, B, 4] z, float[B] w) {{
        y = Relu(x)  t = {SWAP}(x)  s = Shape(t)  z = ConstantOfShape(s)
        n = Shape<end = 1>(x)  w = ConstantOfShape(n) }}""",
    "loop": f"""(float[B, 5, 4] x) => (float[5, B, 4] y, float[B, 4] last) {{
        t = {SWAP}(x)  row = Gather<axis = 1>(x, start)  s = Shape(row)  h = ConstantOfShape(s)
        last, y = Loop(turns, yes, h) <body = b (int64 i, bool c, float[?, 4] a)
            => (bool d, float[?, 4] n, float[?, 4] o) {{
            d = Identity(c)  p = MatMul(a, dense)  e = Gather(t, i)  q = Add(p, e)  n = Tanh(q)  o = Neg(n) }}> }}""",
    "scan": """(float[B, 5, 4] x, float[B, 4] h) => (float[B, 4] last, float[B, 5, 4] y) {
        last, y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = b (float[B, 4] a, float[B, 4] e) => (float[B, 4] n, float[B, 4] o) {
                n = Add(a, e)  o = Sin(n) }> }""",
    "branch on a setting": """(float[B, 4] x, float[1] gain) => (float[B, 4] y) { c = Cast<to = 9>(gain)
        y = If(c) <then_branch = t () => (float[B, 4] a) { a = Sin(x) },
                   else_branch = e () => (float[B, 4] b) { s = Shape(x)  b = ConstantOfShape(s) }> }""",
}
START = {"start": np.int64(0)}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("text", CASES.values(), ids=CASES)
def test_the_batch_is_found(text, batch):
    result = shapeopt.optimize(model(text, batch, **START), dynamic_batch=True, strict=True, verify=batch == 1).model
    assert_like_any_batch(text, result, **START)
    assert not shapeopt.inspect(result, dynamic_batch=True).batch_axes


@pytest.mark.parametrize("text", CASES.values(), ids=CASES)
def test_the_batch_comes_back_where_it_was(text):
    one = shapeopt.optimize(model(text, "N", **START), dims={"N": 1}, verify=False).model
    result = shapeopt.optimize(one, dynamic_batch=True, verify=False).model
    assert_like_any_batch(text, result, **START)


@pytest.mark.parametrize("opset", [7, 8, 9, 10])
def test_an_old_opset(opset):
    text = """(float[B, 4] x) => (float[B, 5] y) {
        s = ReduceSum<axes = [1]>(x)  z = Sub(s, s)  r = Relu(x)  y = Concat<axis = 1>(z, r) }"""
    result = shapeopt.optimize(model(text, 1, opset), dynamic_batch=True, strict=True).model
    assert_like_any_batch(text, result, opset)


def test_a_reshape_of_one_sample_may_be_a_transpose():
    text = CASES["last state"].replace(f"{SWAP}(x)", "Reshape(x, sizes)")
    result = shapeopt.optimize(model(text, 1, sizes=np.int64([5, 1, 4])), dynamic_batch=True, strict=True).model
    assert_like_any_batch(CASES["last state"], result)


def test_sizes_that_are_fed_to_a_resize():
    text = """(float[1, 2, H, W] x, int64[2] hw) => (float[1, 2, A, C] y) {
        s = Concat<axis = 0>(nc, hw)  y = Resize<mode = "linear">(x, , , s) }"""
    original, x, hw = model(text, 1, nc=np.int64([1, 2])), rand(3, 2, 4, 4), np.int64([5, 6])
    expected = np.concatenate([run(original, {"x": one[None], "hw": hw})[0] for one in x])
    assert_agree([expected], run(shapeopt.optimize(original, dynamic_batch=True).model, {"x": x, "hw": hw}))


def test_a_constant_output_is_repeated_if_it_has_the_batch():
    text = "(float[2, 4] x) => (float[2, 4] y, float[2, 3] same, float[2, 3] table) { y = Relu(x) }"
    original = model(text, 2, same=np.ones((2, 3), "f"), table=rand(2, 3))
    result = shapeopt.optimize(original, dynamic_batch=True).model
    assert shapes(result.graph.output) == [["batch", 4], ["batch", 3], [2, 3]]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("s = Shape(x)  y = Cast<to = 1>(s)", "the output 'y' is computed from the number of samples"),
        ("n = RandomNormal<shape = [1, 1, 4]>()  y = Add(x, n)", "same random numbers"),
        ("k = Constant<value = float[3] {1.5, 1, 2}>()  y = Resize(x, , k)", "Resize that makes 'y' is not known"),
        (
            """m = ReduceMax<keepdims = 0>(x, axes)  c = Cast<to = 9>(m)
               y = If(c) <then_branch = t () => (a) { a = Sin(x) }, else_branch = e () => (b) { b = Cos(x) }>""",
            "may take another course for each sample",
        ),
        ("y = Softmax<axis = 0>(x)", "mixes"),  # and the second axis does not stand in for the first
    ],
)
def test_refusals(body, reason):
    original = model(f"(float[1, 1, 4] x) => (y) {{ {body} }}", 1, axes=np.int64([1, 2]))
    with pytest.raises(shapeopt.BadInput, match=reason):
        shapeopt.optimize(onnx.shape_inference.infer_shapes(original), dynamic_batch=True, verify=False)


def test_feeds_of_one_sample_are_not_enough(monkeypatch):
    def flipped(*arguments):
        freed = emit(*arguments)
        freed.proto.graph.node[-1].attribute[0].i = 0
        return freed

    from shapeopt.pipeline.batch import emit

    monkeypatch.setattr("shapeopt.pipeline.batch.emit", flipped)
    original = model("(float[1, 1] x) => (float[1, 1] y) { y = Softmax<axis = 1>(x) }", 1)
    with pytest.raises(shapeopt.CheckFailed, match="sample by sample"):
        shapeopt.optimize(original, dynamic_batch=True, input_data=[{"x": rand(1, 1)}])
