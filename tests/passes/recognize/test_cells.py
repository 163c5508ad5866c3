import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import portable
from passes.loop_models import FORMS, LoopBuilder, looped

INPUTS, WIDTH = 6, 8
KINDS = {"LSTM": 4, "GRU": 3, "GRU, reset first": 3, "RNN": 1}


def random_step(make, kind, rng, twist=""):
    """A cell with its gates in any order, and its sums and blends in any of the usual spellings."""
    gates, fused, blend = KINDS[kind], rng.random() < 0.5, rng.integers(4)
    order = list(rng.permutation(gates))
    w, r, joint = (make.weight(rows, gates * WIDTH) for rows in (INPUTS, WIDTH, INPUTS + WIDTH))
    bias, late, own = make.weight(gates * WIDTH), make.weight(gates * WIDTH), make.weight(WIDTH, WIDTH)

    def part(u, gate):
        return make("Slice", u, [order[gate] * WIDTH], [(order[gate] + 1) * WIDTH], [-1])

    def step(make, x, states):
        h, sigmoid = states[0], "HardSigmoid" if twist == "hard gates" else "Sigmoid"
        x = make("Add", x, make("Slice", h, [0], [INPUTS], [1])) if twist == "feedback" else x
        given, held = make("Add", make("MatMul", x, w), bias), make("Gemm", h, r, late)
        both = make("Gemm", make("Concat", x, h, axis=1), joint, bias) if fused else make("Add", given, held)
        if kind == "RNN":
            return [h := make(("Tanh", "Relu")[blend % 2], both)], h
        if kind == "LSTM":
            i, f, o = (make(sigmoid, part(both, gate)) for gate in range(3))
            c = make("Add", make("Mul", states[1], f), make("Mul", i, make("Tanh", part(both, 3))))
            h = make("Mul", o, make("Tanh", c))
            return [h, c], c if twist == "cell state read" else h
        z, reset = (make(sigmoid, make("Add", part(given, gate), part(held, gate))) for gate in range(2))
        kept = make("Mul", reset, part(held, 2)) if kind == "GRU" else make("MatMul", make("Mul", reset, h), own)
        a, b = [h, make("Tanh", make("Add", part(given, 2), kept))][:: 1 if blend % 2 else -1]
        if blend < 2:
            return [h := make("Add", make("Mul", z, a), make("Mul", make("Sub", 1.0, z), b))], h
        return [h := make("Add", make("Mul", make("Sub", a, b), z), b)], h

    return step


def cell_model(kind, form, seed, twist="", batch="B"):
    rng, make = np.random.default_rng(seed), LoopBuilder(opset=17)
    axis, length = int(rng.integers(2)), 4 if form == "unrolled" else "T"
    x = make.input([length, batch, INPUTS] if axis == 0 else [batch, length, INPUTS])
    zeros = make.zeros(x, 1 - axis, WIDTH)
    count = 1 + (kind == "LSTM")
    initial = [make("Add", zeros, make.input([WIDTH])) if rng.random() < 0.5 else zeros for _ in range(count)]
    step = random_step(make, kind, rng, twist)
    states, stack = looped(make, form, x, initial, step, [WIDTH] * (count + 1), length, axis)
    sizes = [{"T": 5, "B": 2}, {"T": 1, "B": 1}, {"T": 2, "B": 0}, *[{"T": 0, "B": 2}] * (form in FORMS[1:3])]
    return Rewrite(make.model(stack, *states, ranks=[3, 2, 2]), sizes=sizes, target=("cpu", "portable")[seed % 2])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_in_any_spelling_is_its_operator(kind, form):
    seed = [*KINDS].index(kind) * len(FORMS) + FORMS.index(form)
    done = cell_model(kind, form, seed, batch=2 if kind == "RNN" else "B")
    assert done.ops.count(kind.split(",")[0]) == 1 and not {"Loop", "Scan", "MatMul", "Gemm"} & set(done.ops)


@pytest.mark.parametrize("form", ["sequence", "unrolled"])
@pytest.mark.parametrize(("kind", "batch"), [("RNN", "B"), ("RNN", 32), ("GRU", 32)])
def test_a_cell_stays_at_a_batch_where_its_operator_is_slow(kind, batch, form):
    assert kind not in cell_model(kind, form, 0, batch=batch).ops


@pytest.mark.parametrize("form", ["sequence", "unrolled"])
@pytest.mark.parametrize("twist", ["hard gates", "feedback", "cell state read"])
def test_what_the_operator_cannot_do_stays(twist, form):
    assert "LSTM" not in cell_model("LSTM", form, 0, twist).ops


@pytest.mark.parametrize("form", ["sequence", "unrolled"])
def test_a_stack_of_cells_on_a_logarithm_is_recognized(form):
    rng, make, length = np.random.default_rng(0), LoopBuilder(opset=17), 4 if form == "unrolled" else "T"
    x = make.input([length, 2, INPUTS])
    zeros, x = make.zeros(x, 1, WIDTH), make("Log", make("Add", make("Abs", x), 1e-6))
    for _ in range(2):
        _, x = looped(make, form, x, [zeros, zeros], random_step(make, "LSTM", rng), [WIDTH] * 3, length)
        x = make("Slice", x, [0], [INPUTS], [2])
    assert Rewrite(make.model(x, ranks=[3]), sizes=[{"T": 5}]).ops.count("LSTM") == 2


def test_residual_layers_of_unlike_widths_are_no_steps():
    body = """a = Gemm(x, w, b); h = Relu(a); c = Gemm(h, r, d); e = MatMul(x, v); s = Add(c, e); y = Relu(s)"""
    weights = {"w": rand(3, 4), "b": rand(4), "r": rand(4, 6), "d": rand(6), "v": rand(3, 6)}
    assert "RNN" not in portable("float[N, 3] x", body, weights=weights).ops
