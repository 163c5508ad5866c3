"""An excuse covers only the tensor that earned it."""

import pytest
from helpers import parse, rand
from runtime.checking import mismatch, verify

import shapeopt

CALM, WILD = {"x": rand(999)}, {"x": rand(999) * 1e5}
SINE = "g (float[999] x) => (float[999] y) <float k = {3}> { t = Mul(x, k)  y = Sin(t) }"


def test_a_feed_on_which_the_original_is_chaotic_tells_nothing():
    found = verify(SINE, SINE.replace("{3}", "{3.00001}"), input_data=[CALM, WILD])
    assert (found.mismatch, found.doubt) == ("", "")
    assert found.notes[0].startswith("feed 2 tells nothing of output 'y'")
    assert found.largest_error < 1e-3


def test_a_difference_on_chaotic_feeds_alone_proves_neither_agreement_nor_a_fault():
    assert mismatch(SINE, "{3}", "{3.00001}", input_data=[WILD])  # so `optimize` backs off
    with pytest.raises(shapeopt.CannotVerify, match="--input-data"):
        shapeopt.verify(parse(SINE), parse(SINE.replace("{3}", "{3.00001}")), input_data=[WILD])


@pytest.mark.parametrize(
    ("outputs", "tail"), [("float[999] c, float[999] s", ""), ("float[1998] y", "y = Concat<axis = 0>(c, s)")]
)
def test_chaos_does_not_excuse_what_lies_beside_it(outputs, tail):
    text = f"""g (float[999] x) => ({outputs}) <float k = {{3}}, float top = {{1e9}}> {{
        c = Min(x, top)  t = Mul(x, k)  s = Sin(t)  {tail} }}"""
    rounded = text.replace("{3}", "{3.00001}")
    assert verify(text, rounded, input_data=[CALM, WILD]).mismatch == ""
    assert verify(text, rounded.replace("{1e9}", "{6}"), input_data=[CALM, WILD]).mismatch


def test_noise_in_one_part_does_not_excuse_another():
    text = """g (float[999] x) => (float[1998] y) <float k = {300}, float j = {1}> {
        t = Mul(x, k)  s = Sin(t)  u = Mul(x, j)  y = Concat<axis = 0>(s, u) }"""
    assert mismatch(text, "{300}", "{300.001}", input_data=[CALM]) == ""
    assert mismatch(text, "{1}", "{1.002}", input_data=[CALM])


@pytest.mark.parametrize(
    ("outputs", "tail"), [("float[999] c, float[999] r", ""), ("float[1998] y", "y = Concat<axis = 0>(c, r)")]
)
def test_a_flipped_decision_excuses_only_what_follows_from_it(outputs, tail):
    text = f"""g (float[999] x) => ({outputs}) <float up = {{1000}}, float down = {{1000}}> {{
        t = Add(x, up)  r = Round(t)  c = Sub(t, down)  {tail} }}"""
    assert " differs in " in mismatch(text, "up = {1000}", "up = {1000.1}", input_data=[CALM])


@pytest.mark.parametrize("spoiled", ["y = Compress(s, small)", "n = Div(zero, zero)  y = Where(small, s, n)"])
def test_chaotic_values_do_not_excuse_another_shape_or_a_nan(spoiled):
    text = """g (float[999] x) => (float[?] y) <float k = {3}, float top = {1e4}, float zero = {0}> {
        t = Mul(x, k)  s = Sin(t)  small = Less(x, top)  y = Identity(s) }"""
    assert mismatch(text, "y = Identity(s)", spoiled, input_data=[CALM, WILD])


def test_one_chaotic_item_of_a_sequence_does_not_excuse_the_others():
    text = """g (float[999] x) => (seq(float[999]) y) <float k = {3}, float top = {1e9}> {
        c = Min(x, top)  t = Mul(x, k)  s = Sin(t)  y = SequenceConstruct(s, c) }"""
    assert mismatch(text, "{3}", "{3.00001}", input_data=[CALM, WILD]) == ""
    assert mismatch(text, "{1e9}", "{6}", input_data=[CALM, WILD])
