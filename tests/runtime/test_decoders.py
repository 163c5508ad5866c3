"""Each decoder below reads a cache, and verification must see what it does with it."""

import numpy as np
import pytest
from helpers import parse, rand
from runtime.checking import model, verify

from shapeopt.formats.walk import all_nodes
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.original.baseline import establish

CACHES = "float[B, 2, P, D] a, float[B, 2, P, D] b"
LENGTHS = """sum = ReduceSum<keepdims = 0>(m, ones)  less = Sub(sum, ones)  last = Cast<to = 6>(less)
    shape = Shape(m)  size = Gather(shape, one)  total = Cast<to = 6>(size)"""
GROUPED = 'y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(e, "", "", a, b, last, total)'
SPELLED = """r = Reshape(e, heads)  q = Transpose<perm = [0, 2, 1, 3]>(r)
    k = Concat<axis = 2>(a, q)  v = Concat<axis = -2>(b, q)
    t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)"""
MASKED = """f = Cast<to = 1>(m)  off = Sub(unit, f)  low = Mul(off, fill)  bias = Unsqueeze(low, between)
    z = Add(s, bias)  p = Softmax(z)  y = MatMul(p, v)"""
MULTI_HEAD = 'y, k, v = com.microsoft.MultiHeadAttention<num_heads = 2>(e, e, e, "", {}, a, b)'

DECODERS = {
    "grouped": (f"int64[B, T] x, int64[B, M] m, {CACHES}", f"e = Gather(wide, x) {LENGTHS} {GROUPED}"),
    "grouped, the cache first": (f"{CACHES}, int64[B, T] m, int64[B, T] x", f"e = Gather(wide, x) {LENGTHS} {GROUPED}"),
    "grouped, one token": (f"int64[B, 1] x, int64[B, M] m, {CACHES}", f"e = Gather(wide, x) {LENGTHS} {GROUPED}"),
    "grouped, lengths fed": (f"int64[B, T] x, {CACHES}, int32[B] last, int32 total", f"e = Gather(wide, x) {GROUPED}"),
    "grouped, an unseen width": (
        f"int64[B, T] x, int64[B, M] m, {CACHES}",
        f"h = Gather(table, x)  e = Concat<axis = 2>(h, h, h, h) {LENGTHS} {GROUPED}",
    ),
    "multi-head": (
        f"int64[B, T] x, int32[B, M] m, {CACHES}",
        "g = Gather(table, x)  e = MatMul(g, square)" + MULTI_HEAD.format('m, ""'),
    ),
    "multi-head, a bias": (f"float[B, T, 32] e, float[B, 2, T, M] m, {CACHES}", MULTI_HEAD.format('"", m')),
    "multi-head, an unseen width": (
        f"int64[B, T] x, {CACHES}",
        "g = Gather(table, x)  e = Sin(g)" + MULTI_HEAD.format('"", ""'),
    ),
    "standard": (
        f"float[B, T, 32] e, float[T, M] m, {CACHES}",
        "y, k, v = Attention<q_num_heads = 2, kv_num_heads = 2>(e, e, e, m, a, b)",
    ),
    "spelled out": (f"int64[B, T] x, int64[B, M] m, {CACHES}", f"e = Gather(table, x) {SPELLED} {MASKED}"),
    "spelled out, an encoder's mask": (
        f"int64[B, S] seen, int64[B, M] m, int64[B, T] x, float[B, S, 16] memory, {CACHES}",
        f"""e = Gather(table, x) {SPELLED} {MASKED.replace("y =", "o =")}
        keys = Transpose<perm = [0, 2, 1]>(memory)  head = Unsqueeze(keys, ones)  scores = MatMul(o, head)
        kept = Cast<to = 9>(seen)  where = Unsqueeze(kept, between)  y = Where(where, scores, unit)""",
    ),
}
WEIGHTS = {
    "wide": rand(50, 128), "table": rand(50, 32), "square": rand(32, 32) / 6, "ones": np.array([1]), "one": np.array(1),
    "heads": np.array([0, 0, 2, 16]), "between": np.array([1, 2]), "unit": np.float32(1), "fill": np.float32(-1e9),
}  # fmt: skip


def decoder(inputs, nodes, names=True, **weights):
    """Its only output is the attention's result, which shows a fault in the cache only if a feed reads that."""
    proto = parse(
        f"g ({inputs}) => (float[] y) {{ {nodes} }}", opset=23, domains=["com.microsoft"], **WEIGHTS | weights
    )
    for dim in (dim for value in proto.graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param and not names:
            dim.Clear()
    return proto


def swapped(proto):
    other = type(proto).FromString(proto.SerializeToString())
    for node in all_nodes(other.graph):
        node.input[:] = [{"a": "b", "b": "a"}.get(name, name) for name in node.input]
    return other


def search(proto, **settings):
    tries = []
    base = establish(Runnable.of(model(proto), None), Engine(), VerifySettings(**settings), tries.append)
    return [trial.feed for trial in base.trials], [step for step in tries if "(try" in step]


def counts(feeds):
    """Rows, new tokens and cached tokens."""
    return {(*feed["x" if "x" in feed else "e"].shape[:2], feed["a"].shape[2]) for feed in feeds}


@pytest.mark.recent_runtime
@pytest.mark.parametrize("names", [True, False])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_gets_a_prefill_and_a_step_at_once(kind, names):
    original = decoder(*DECODERS[kind], names)
    feeds, tries = search(original)
    found, (new, cached) = counts(feeds), (1, 5) if "one token" in kind else (5, 7)
    assert {(1, new, 0), (2, new, 0), (1, 1, cached), (2, 1, cached)} <= found
    assert any(rows > 4 and new == 1 and cached > 256 for rows, new, cached in found)
    assert "one token" in kind or any(new > 256 and not cached for _, new, cached in found)
    assert len(tries) < len(feeds) + 40
    assert verify(original).mismatch == ""
    assert verify(original, swapped(original)).mismatch.startswith("output 'y'")


@pytest.mark.recent_runtime
def test_keys_and_values_in_one_input():
    nodes = 'y, k = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(e, w, "", m, {})'
    inputs = "float[B, T, 32] e, int32[B, M] m, float[2, B, H, P, D] both"
    weights = {"w": rand(32, 96) / 6, "bias": rand(96), "back": np.array([1, 0])}
    original, wrong = (
        decoder(inputs, "c = Gather(both, back)" + nodes.replace('""', "bias").format(name), **weights)
        for name in ("both", "c")
    )
    feeds, _ = search(original)
    assert feeds[0]["both"].shape == (2, 2, 2, 7, 16)
    assert verify(original, wrong).mismatch.startswith("output 'y'")


@pytest.mark.recent_runtime
def test_a_cache_that_is_written_in_place_is_filled_to_its_end():
    original = decoder(
        f"float[B, 1, 32] e, {CACHES}, int32[1] used",
        """y, k, v = com.microsoft.DecoderMaskedMultiHeadAttention<num_heads = 2, past_present_share_buffer = 1>(
        e, e, e, "", "", a, b, used)""",
    )
    feed = search(original)[0][0]
    assert (feed["a"].shape, feed["used"]) == ((2, 2, 5, 16), 4)
    assert verify(original).mismatch == ""
    assert verify(original, swapped(original)).mismatch.startswith("output 'y'")


def test_layers_may_give_one_name_to_heads_of_two_sizes():
    second = (
        "y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(u, u, u, c, d, last, total)"
    )
    original = decoder(
        f"int64[B, T] x, int64[B, M] m, {CACHES}, float[B, H, P, D] c, float[B, H, P, D] d",
        f"e = Gather(wide, x) {LENGTHS} {GROUPED.replace('y,', 'o,')}  u = MatMul(o, w)  {second}",
        w=rand(64, 24) / 8,
    )
    feed = search(original)[0][0]
    assert (feed["a"].shape, feed["c"].shape) == ((1, 2, 7, 16), (1, 1, 7, 24))


def test_a_merged_decoder_gets_a_prefill_and_a_step_on_each_branch():
    branches = f"""then_branch = cached () => (float[] o) {{ {LENGTHS} {GROUPED.replace("y,", "o,")} }},
        else_branch = fresh () => (float[] n) {{ n = Neg(e) }}"""
    original = decoder(
        f"int64[B, T] x, int64[B, M] m, {CACHES}, bool[1] on", f"e = Gather(wide, x)  y = If<{branches}>(on)"
    )
    feeds, _ = search(original)
    for setting in (True, False):
        assert {(2, 5, 0), (2, 1, 7)} <= counts(feed for feed in feeds if feed["on"] == setting)
    assert verify(original, swapped(original)).mismatch.startswith("output 'y'")


@pytest.mark.parametrize(
    ("shapes", "wanted"),
    [
        ({"x": (1, 3)}, (1, 3, 5)),
        ({"x": (1, 2), "m": (1, 40)}, (1, 2, 38)),
        ({"m": (1, 9)}, (1, 1, 8)),
        ({"a": (1, 2, 30, 16)}, (1, 5, 30)),
    ],
)
def test_the_other_sizes_of_a_decoder_follow_a_test_shape(shapes, wanted):
    feed = search(decoder(*DECODERS["grouped"]), test_shapes=shapes)[0][0]
    assert counts([feed]) == {wanted}
    assert feed["m"].shape == (1, wanted[1] + wanted[2])


def test_positions_follow_the_cache():
    inputs = f"int64[B, T] x, int64[B, M] m, int64[B, T] position_ids, {CACHES}"
    nodes = f"g = Gather(table, x)  h = Gather(table, position_ids)  e = Add(g, h) {SPELLED} {MASKED}"
    feeds, _ = search(decoder(inputs, nodes))
    assert feeds[0]["position_ids"].tolist() == [[7, 8, 9, 10, 11]] * 2
    assert np.ptp(np.diff(feeds[1]["position_ids"]))  # so that a model which ignores them is caught


def test_two_pictures_that_are_joined_are_no_cache():
    text = "g (float[B, 3, H, W] a, float[B, 3, H, W] b) => (float[] y) { c = Concat<axis = 1>(a, b)  y = Conv(c, w) }"
    feeds, tries = search(parse(text, w=rand(2, 6, 1, 1)))
    assert "try 1: a[2,3,5,7] b[2,3,5,7]" in tries[0]
    assert feeds[0]["a"].shape == (2, 3, 5, 7)
