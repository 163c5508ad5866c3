import numpy as np
import pytest
from helpers import parse, rand
from onnx import TensorProto, helper
from runtime.checking import mismatch, model, verify

from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.original.baseline import establish


def values(source, name="x", **settings):
    trials = establish(Runnable.of(model(source), None), Engine(), VerifySettings(**settings)).trials
    return [trial.feed[name] for trial in trials]


def pooled(source, name="x", **settings):
    return np.concatenate([value.reshape(-1) for value in values(source, name, **settings)])


def test_indices_cover_the_table_that_they_reach():
    text = "g (int32[B, T] x) => (float[B, T, 2] y) { i = Cast<to = 7>(x)  y = Gather(table, i) }"
    assert set(pooled(parse(text, table=rand(7, 2)))) == set(range(7))


def test_a_mask_pads_all_rows_but_the_first():
    mask = values("g (int64[B, T] attention_mask) => (int64[B, T] y) { y = Neg(attention_mask) }", "attention_mask")
    assert mask[0].tolist() == [[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("int64", "b = Cast<to = 9>(x)  y = Where(b, one, big)"),
        ("int32", "f = Cast<to = 1>(x)  b = Equal(f, one)  y = Where(b, one, big)"),
        ("float", "off = Sub(one, x)  y = Mul(off, big)"),
    ],
)
def test_a_mask_is_told_by_its_readers(kind, body):
    text = f"g ({kind}[1, 6] x) => (float[1, 6] y) <float one = {{1}}, float big = {{-1e4}}> {{ {body} }}"
    assert {tuple(mask[0]) for mask in values(text)} == {(1, 1, 1, 1, 1, 1), (1, 1, 1, 1, 0, 0)}


def test_a_gate_gets_zeros_and_ones_besides_other_values():
    found = values("g (float[40] x) => (float[40] y) <float one = {1}> { y = Sub(one, x) }")
    assert {0, 1} in [set(value) for value in found]
    assert len(set(found[0])) == 40


def test_a_picture_is_fed_between_0_and_1():
    picture = values("g (float[1, 3, 300, 300] x) => (float[1, 3, 300, 300] y) { y = Neg(x) }")[1]
    assert 0 <= picture.min() < 0.01 and 0.99 < picture.max() <= 1


def test_a_length_is_told_by_the_range_that_it_ends():
    text = """g (float[B, T] x, int64[B] n) => (bool[B, T] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
        s = Shape(x)  t = Gather(s, one)  r = Range(zero, t, one)  u = Unsqueeze(n, last)  y = Less(r, u) }"""
    assert values(text, "n")[0].tolist() == [5, 4]


def test_lengths_fit_the_sequence():
    text = (
        "g (float[B, T] x, int64[B] n) => (float[B, T] y) { y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, n) }"
    )
    assert values(text, "n")[0].tolist() == [5, 4]


def test_integers_shrink_until_they_are_accepted():
    text = "g (int64[20] x) => (float[20] y) <int64 one = {1}> { i = Add(x, one)  y = Gather(table, i) }"
    assert set(values(parse(text, table=rand(11)))[0]) <= set(range(10))


def test_a_range_and_a_seed_are_obeyed():
    text = "g (float[50] x) => (float[50] y) { y = Neg(x) }"
    found = pooled(text, input_ranges={"x": (10, 11)})
    assert 10 <= found.min() < 10.1 and 10.9 < found.max() <= 11
    assert np.array_equal(pooled(text, seed=1), pooled(text, seed=1))
    assert not np.array_equal(pooled(text, seed=1), pooled(text, seed=2))


def test_a_logarithm_gets_positive_values():
    assert mismatch("g (float[9] x) => (float y) { l = Log(x)  y = ReduceSum<keepdims = 0>(l) }", "Sum", "Mean")


def test_strings_come_from_the_vocabulary():
    text = """g (string[N] x) => (int64[N] y) {
        y = ai.onnx.ml.CategoryMapper<cats_strings = ["cat", "dog"], cats_int64s = [1, 2]>(x) }"""
    assert set(pooled(text)) == {"cat", "dog"}
    assert "output 'y' differs" in mismatch(text, "[1, 2]", "[1, 3]")


BRANCH = """g (float[4] x, {} s) => (float[4] y) <{}> {{
    {}
    y = If(c) <then_branch = a () => (float[4] r) {{ r = Neg(x) }},
        else_branch = b () => (float[4] r) {{ r = Abs(x) }}> }}"""


@pytest.mark.parametrize("branch", ["Neg", "Abs"])
@pytest.mark.parametrize(
    "parts",
    [
        ("bool", "float k = {0}", "c = Identity(s)"),
        ("int64", "int64 k = {16000}", "c = Equal(s, k)"),
        ("float[300000]", "float k = {-2}", "m = ReduceMean<keepdims = 0>(s)  c = Less(m, k)"),
    ],
)
def test_both_branches_are_reached(parts, branch):
    assert mismatch(BRANCH.format(*parts), branch, "Exp")


def test_a_branch_that_is_not_reached_is_reported():
    found = verify(BRANCH.format("float", "float k = {0}", "c = IsNaN(s)"))
    assert found.notes == ["no feed reached the then_branch of If 'y'"]
    assert (found.coverage.nodes, found.coverage.nodes_run) == (4, 3)


def test_a_default_is_not_taken_for_a_constant():
    text = "g (float[3] x, float[3] gain) => (float[3] y) <float[3] gain = {1, 1, 1}> { y = Mul(x, gain) }"
    assert mismatch(text, "Mul(x, gain)", "Identity(x)")


def test_sequences_are_fed():
    text = "g (seq(float[N, 2]) x) => (float[M, 2] y) { y = ConcatFromSequence<axis = 0>(x) }"
    assert verify(text).mismatch == ""
    assert mismatch(text, "axis = 0", "axis = 1")


def test_maps_are_fed():
    text = """g (float x) => (float[1, 2] y) { y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }"""
    models = [parse(each, domains=["ai.onnx.ml"]) for each in (text, text.replace('"a", "b"', '"b", "a"'))]
    for each in models:
        number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
        each.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.STRING, number))
    assert verify(models[0]).mismatch == ""
    assert "output 'y' differs" in verify(*models).mismatch


def test_types_that_numpy_lacks_are_fed_and_compared():
    text = "g (bfloat16[9] x) => (bfloat16[9] y) { f = Cast<to = 1>(x)  n = Neg(f)  y = Cast<to = 16>(n) }"
    assert verify(text).mismatch == ""
    assert "output 'y' differs" in mismatch(text, "Neg", "Abs")
