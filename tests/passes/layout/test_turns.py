"""Work that is the same in every turn of a loop, be it a Loop, a Scan or unrolled."""

import numpy as np
import pytest
from helpers import Rewrite, parse, rand
from passes.building import Builder
from passes.loop_models import FORMS, LoopBuilder, looped

WIDTH = 8
SIZES = [{"T": 5, "B": 2}, {"T": 1, "B": 1}, {"T": 2, "B": 0}]


def random_layers(make, rng):
    """A function from rows to rows, by the operators that can be batched."""
    w, b, filters, index = make.weight(WIDTH, WIDTH), make.weight(WIDTH), make.weight(2, 2, 3), rng.permutation(WIDTH)

    def as_image(x, layer):
        return make("Flatten", layer(make("Reshape", x, [0, 2, WIDTH // 2])))

    layers = [
        lambda x: make("Add", make("MatMul", x, w), b),
        lambda x: make("Relu", make("Gemm", x, w, b, transB=1)),
        lambda x: make("Softmax", x),
        lambda x: make("LayerNormalization", x, b, b),
        lambda x: make("Mul", x, make("ReduceMean", x, axes=[1])),
        lambda x: make("Gather", x, index, axis=1),
        lambda x: make(
            "Concat", make("Slice", x, [3], [WIDTH], [1]), make("Sin", make("Slice", x, [0], [3], [1])), axis=1
        ),
        lambda x: make("Pad", make("Slice", x, [2], [WIDTH], [1]), [0, 0, 0, 2]),
        lambda x: make("Squeeze", make("MatMul", w, make("Unsqueeze", x, [2])), [2]),
        lambda x: as_image(x, lambda image: make("Conv", image, filters, pads=[1, 1])),
    ]
    chosen = [layers[0], *(layers[n] for n in rng.integers(len(layers), size=2))]
    return lambda x: chosen[0](chosen[1](chosen[2](x)))


def turns(form, seed, *, recurs, goes_on=None, width=WIDTH):
    rng, make = np.random.default_rng(seed), LoopBuilder(opset=17)
    axis, length = int(rng.integers(2)), 12 if form == "unrolled" else "T"
    x = make.input([length, "B", width] if axis == 0 else ["B", length, width])
    before, after = random_layers(make, rng), random_layers(make, rng)

    def step(make, piece, states):
        state = make("Max", before(piece), make("Mul", states[0], 0.5)) if recurs else before(piece)
        return [state] * recurs, after(state)

    initial = [make.zeros(x, 1 - axis, WIDTH)] * recurs
    states, stack = looped(make, form, x, initial, step, [WIDTH] * (1 + recurs), length, axis, goes_on)
    sizes = [*SIZES, *[{"T": 0, "B": 2}] * (form in FORMS[1:3])]
    return Rewrite(make.model(stack, *states, ranks=[3, 2]), sizes=sizes, target=("cpu", "portable")[seed % 2])


def body_of(done):
    (loop,) = (node for node in done.model.graph.node if node.op_type in ("Loop", "Scan"))
    return [node.op_type for attribute in loop.attribute for node in attribute.g.node]


@pytest.mark.parametrize("seed", range(10))
def test_independent_turns_are_one(seed):
    done = turns(FORMS[seed % len(FORMS)], seed, recurs=False)
    assert "Conv" in done.ops or (len(done.ops) < 30 and not {"Loop", "Scan"} & set(done.ops))


@pytest.mark.parametrize("seed", range(10, 20))
def test_only_the_recurrence_is_left(seed):
    done = turns(form := FORMS[seed % len(FORMS)], seed, recurs=True)
    if form == "unrolled":
        assert done.ops.count("Max") >= 11 and done.ops.count("MatMul") + done.ops.count("Gemm") <= 6
    elif "Conv" in done.ops:
        assert "SequenceInsert" not in done.ops
    elif form in ("sequence", "scan"):
        assert set(body_of(done)) <= {"Gather", "Mul", "Max", "Identity"}
    else:  # after no turns, a scan output of the states would not have their shape
        assert body_of(done)[:3] in (["Gather", "Mul", "Max"], ["Mul", "Gather", "Max"])


@pytest.mark.parametrize("form", FORMS[:3])
def test_a_loop_that_the_data_may_end_keeps_its_turns(form):
    def goes_on(make, states):
        return make("Less", make("ReduceSum", make("Abs", states[0]), keepdims=0), 12.0)

    done = turns(form, 3, recurs=True, goes_on=goes_on)
    assert "MatMul" in body_of(done) or "Gemm" in body_of(done)
    assert "SequenceInsert" not in done.ops


@pytest.mark.parametrize("form", ["sequence", "unrolled"])
def test_slices_that_spare_memory_stay_slices(form):
    make = LoopBuilder(opset=17)
    x, up, down = make.input([64, 16, 4]), make.weight(4, 1024), make.weight(1024, 4)

    def step(make, piece, _):
        return [], make("MatMul", make("Relu", make("MatMul", piece, up)), down)

    done = Rewrite(make.model(looped(make, form, x, [], step, [4], 64)[1], ranks=[3]), stable=False)
    assert "Loop" in done.ops or done.ops.count("Relu") == 64


def test_random_numbers_are_drawn_in_each_turn():
    make = LoopBuilder(opset=17)
    x, w = make.input(["T", 2, 4]), make.weight(4, 4)

    def step(make, piece, _):
        return [], make("Add", make("MatMul", piece, w), make("RandomNormal", shape=[2, 4]))

    done = Rewrite(make.model(looped(make, "sequence", x, [], step, [4])[1], ranks=[3]), feeds=[])
    assert "RandomNormal" in body_of(done) and "MatMul" not in body_of(done)


def test_a_scan_keeps_its_axes_and_directions():
    text = """g (float[B, T, 4] x, float[B, 4] start) => (float[B, 4] last, float[B, 4, T] y) {
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[B, 4] s, float[B, 4] e) => (float[B, 4] n, float[B, 4] o) {
                p = MatMul(e, w)  q = Sin(p)  n = Max(s, q)  o = Cos(n) }>(start, x) }"""
    done = Rewrite(parse(text, w=rand(4, 4)), trust_dim_names=True)
    assert set(body_of(done)) <= {"Max", "Identity"} and "Scan" in done.ops


def test_unbound_slices_joined_along_an_axis_of_their_own():
    text = """g (float[B, T, 4] x) => (float[B, ?] y) {
        slices = SplitToSequence<axis = 1, keepdims = 0>(x, one)  count = SequenceLength(slices)
        empty = SequenceEmpty()
        all = Loop(count, true, empty) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
            d = Identity(c)  e = SequenceAt(slices, i)  p = MatMul(e, w)  t = SequenceInsert(s, p) }>
        y = ConcatFromSequence<axis = -1>(all) }"""
    assert Rewrite(parse(text, w=rand(4, 3), one=1, true=True)).ops == ["MatMul", "Flatten"]


@pytest.mark.parametrize("is_shared", [True, False])
def test_heads_with_weights_of_their_own_are_one(is_shared):
    make = Builder()
    x = make.input(["B", 6, 8])
    inputs = [x if is_shared else make("Slice", x, [head], [head + 1], [1]) for head in range(6)]
    heads = [
        make("Sin", make("Add", make("MatMul", u, rand(8, 4, seed=n)), rand(4, seed=n))) for n, u in enumerate(inputs)
    ]
    done = Rewrite(make.model(make("Concat", *heads, axis=2)), sizes=[{"B": 2}, {"B": 0}])
    assert done.ops.count("MatMul") == done.ops.count("Sin") == 1
