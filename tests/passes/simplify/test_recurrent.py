import numpy as np
import pytest
from helpers import Rewrite, parse, rand
from passes.cases import fires, stays, table

X, RULE = "float[T, N, 3] x", "drop_zero_states"
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
SIZES = [{"T": 4, "N": 2}, {"T": 1, "N": 1}]
SHAPE = "n = Shape<start = 1, end = 2>(x); s = Concat<axis = 0>($[{}], n, $[2]); "
ZEROS = SHAPE.format(1) + "h = ConstantOfShape(s); "
ONES = "<value = float[1] {1}>"


def layer(op="LSTM", states="h, h", outputs="y"):
    return f'{outputs} = {op}<hidden_size = 2>(x, w, r, "", "", {states})'


def weights(op="LSTM", **others):
    return {"weights": {"w": rand(1, 2 * GATES[op], 3), "r": rand(1, 2 * GATES[op], 2), **others}, "sizes": SIZES}


test_states = table(
    fires(RULE, X, ZEROS + layer(), "LSTM", **weights()),
    fires(RULE, X, ZEROS + layer("GRU", "h", '"", y'), "GRU", **weights("GRU")),
    fires(RULE, X, ZEROS + layer("RNN", "h"), "RNN", **weights("RNN")),
    fires(RULE, X, SHAPE.format(1) + "h = Expand($0.0, s); " + layer(outputs="a, b, y"), "LSTM", **weights()),
    fires(RULE, "float[T, 2, 3] x", layer(), "LSTM", **weights(h=np.zeros((1, 2, 2), np.float32))),
    fires(
        RULE,
        X,
        SHAPE.format(2)
        + "z = Expand(c, s); h = Slice(z, $[0], $[1]); g = Slice(z, $[1], $[2]); "
        + layer(states="h, g"),
        "LSTM",
        **weights(c=np.zeros((2, 1, 2), np.float32)),
    ),
    fires(RULE, f"{X}, float[1, N, 2] c", ZEROS + layer(states="h, c"), "LSTM", **weights()),
    stays(RULE, X, SHAPE.format(1) + f"h = ConstantOfShape{ONES}(s); " + layer(), **weights()),
    stays(RULE, X, SHAPE.format(1) + "h = Expand($[0.0, 1e-9], s); " + layer(), **weights()),
    stays(RULE, f"{X}, float[1, N, 2] c", "h = Mul(c, $0.0); " + layer(), **weights()),
)


@pytest.mark.parametrize(("value", "ops"), [("", ["LSTM"]), (ONES, ["ConstantOfShape", "LSTM"])])
def test_a_state_whose_shape_only_the_run_knows(value, ops):
    text = f"g ({X}, int64[3] s) => (float[T, 1, N, 2] y) {{ h = ConstantOfShape{value}(s) {layer()} }}"
    feed = {"x": rand(4, 2, 3), "s": np.array([1, 2, 2])}
    assert Rewrite(parse(text, **weights()["weights"]), feeds=[feed]).ops == ops


def test_a_state_that_can_be_fed_stays():
    text = f"g (float[4, 2, 3] x, float[1, 2, 2] h) => (float[4, 1, 2, 2] y) {{ {layer()} }}"
    assert RULE not in Rewrite(parse(text, **weights(h=np.zeros((1, 2, 2), np.float32))["weights"])).fired
