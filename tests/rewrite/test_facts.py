"""Every value that onnxruntime computes lies within its facts."""

import numpy as np
import pytest
from helpers import rand, run
from onnx import TensorProto, printer
from passes.building import Builder, model

from shapeopt.formats.reading.load import load
from shapeopt.ir.tensor import Tensor
from shapeopt.pipeline.configure import lift_to_edit
from shapeopt.rewrite.facts import facts, local_facts, may_be_infinite, may_make_nan

SHAPE = (1, 4, 4)
LOWEST = float(np.finfo(np.float32).min)
NUMBERS = [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 0.5, -2.5, 1e-6, 1e-30, -1e4, -1e9, LOWEST, np.inf, -np.inf, np.nan]
UNARY = "Neg Abs Relu Sqrt Reciprocal Exp Log Erf Tanh Sigmoid HardSigmoid HardSwish LeakyRelu Softmax LogSoftmax"
UNARY += " Floor Ceil Round Sign Sin Cos Atan Asinh Acos Cosh Elu Selu Softplus Softsign ThresholdedRelu Identity"
BINARY = "Add Sub Mul Div Pow Max Min MatMul Mean PRelu"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp"


def random_graph(rng):
    """All of its values are outputs, and have one shape."""
    b = Builder()
    values = [b.input(SHAPE), b.input(SHAPE)]

    def word(words):
        return str(rng.choice(words.split()))

    def number():
        return float(rng.choice(NUMBERS))

    def value():
        return values[-1 - min(rng.geometric(0.5) - 1, len(values) - 1)]

    def operand():
        few = rng.choice(rng.choice(NUMBERS, 2), SHAPE).astype(np.float32)
        return [value(), value(), few, rand(*SHAPE)][rng.integers(4)]

    def cast(x):
        to = rng.choice([TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.BOOL])
        return b("Cast", b("Cast", x, to=int(to)), to=TensorProto.FLOAT)

    window = {"kernel_shape": [3], "pads": [1, 1]}
    steps = [
        *[lambda x: b(word(UNARY), x)] * 5,
        *[lambda x: b(word(BINARY), *[x, operand()][:: rng.choice([1, -1])])] * 5,
        lambda x: b(word("Add Sub Mul Div Pow"), x, number()),
        lambda x: b("Mul", x, x if rng.integers(2) else b("Sub", number(), x)),
        lambda x: b("Clip", x, *[rng.choice([number(), ""], p=[0.8, 0.2]) and number() for _ in range(2)]),
        lambda x: b("Where", b("Less", values[0], 0.0), *[x, operand()][:: rng.choice([1, -1])]),
        lambda x: b("Expand", b(f"Reduce{word(REDUCTIONS)}", x, [2]), SHAPE),
        lambda x: b("AveragePool", x, count_include_pad=1, **window),
        lambda x: b("MaxPool", x, **window),
        lambda x: b("Pad", b("Slice", x, [1], [4], [2]), [0, 0, 0, 0, 0, 1], number()),
        lambda x: b("Conv", x, rand(4, 4, 3), rand(4), **window),
        lambda x: b("LayerNormalization", x, rand(4), rand(4)),
        cast,
    ]
    for _ in range(8):
        values.append(steps[rng.integers(len(steps))](value()))
    return b.model(*values[2:])


def assert_within(values, known):
    numbers = values[~np.isnan(values)].astype(np.float64)
    assert known.nan or numbers.size == values.size
    low, high = (end + side * (1e-6 + 1e-5 * min(abs(end), 1e38)) for side, end in ((-1, known.low), (1, known.high)))
    assert ((low <= numbers) & (numbers <= high)).all()
    assert known.zero or numbers.all()
    assert known.negative_zero or not np.signbit(numbers[numbers == 0]).any()
    assert not known.whole or (np.trunc(numbers) == numbers).all()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed, exact):
    """Without `--exact` only the graph's own constants overflow, so its inputs are moderate."""
    rng = np.random.default_rng(seed)
    fed = [*NUMBERS, 1e30, -3e38] if exact else [0.0, -0.0, 1.0, -1.0, 0.25, -3.0]
    for _ in range(40):
        proto = random_graph(rng)
        graph, arena = lift_to_edit(load(proto), (), skip=["decide_where"])
        arena.finite_inputs = not exact
        feeds = [{name: rng.choice(rng.choice(fed, n), SHAPE).astype("f") for name in ("x0", "x1")} for n in (1, 2, 9)]
        for feed in feeds:
            for u, values in zip(graph.outputs, run(proto, feed)):
                try:
                    assert_within(values, facts(u))
                    assert_within(values, local_facts(u))
                except AssertionError as error:
                    error.add_note(f"{u.name} of {printer.to_text(proto.graph)}")
                    raise


def result_of(body, inputs="float[N, 4] x, bool[N, 4] keep", **weights):
    return lift_to_edit(load(model(inputs, body, **weights)), ())[0].outputs[0]


@pytest.mark.parametrize(
    ("body", "is_infinite"),
    [
        ("y = Cast<to = 10>(x)", True),
        ("t = Tanh(x); y = Cast<to = 10>(t)", False),
        ("t = Tanh(x); w = Where(keep, t, $-1e9); y = Cast<to = 10>(w)", True),
        ("d = Cast<to = 11>(x); y = Cast<to = 1>(d)", False),
        ("d = Cast<to = 11>(x); s = Mul(d, d); y = Cast<to = 1>(s)", True),
        ("i = Cast<to = 7>(x); y = Cast<to = 10>(i)", True),
        ("w = Where(keep, x, $-1e30); y = Mul(w, $1e10)", True),
        ("w = Where(keep, x, $-1e30); y = Div(w, $1e-10)", True),
        ("w = Where(keep, x, $-1e9); y = Mul(w, $8.0)", False),
    ],
)
def test_what_overflows(body, is_infinite):
    assert may_be_infinite(result_of(body)) == is_infinite


def test_a_row_that_is_all_masked_is_told_from_other_nans():
    weights = result_of("w = Where(keep, x, $-inf); y = Softmax(w)")
    assert may_make_nan(weights)
    assert facts(result_of("y = Sqrt(x)")).nan
    assert not facts(result_of("r = Sqrt(x); n = IsNaN(r); y = Where(n, x, r)")).nan
    assert facts(result_of("r = Sqrt(x); n = IsNaN(r); y = Where(n, r, x)")).nan


def test_a_long_chain_needs_no_stack():
    body = "t0 = Abs(x); " + "".join(f"t{i + 1} = Sqrt(t{i}); " for i in range(1500)) + "y = Neg(t1500)"
    assert facts(result_of(body)).high == 0


def test_local_facts_read_no_large_weight(monkeypatch):
    u = result_of("e = Gather(w, x); h = MatMul(e, w); y = Relu(h)", "int64[N] x", w=rand(300, 300))
    monkeypatch.setattr(Tensor, "bounds", property(lambda _: pytest.fail("it was read")))
    assert local_facts(u).low == 0 and local_facts(u.src[0].src[0]).exactness
