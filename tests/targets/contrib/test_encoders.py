"""Whole encoders, whose kernels are counted."""

from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from helpers import Rewrite, parse, rand, run

LOWEST = np.finfo(np.float32).min
MASK = """u = Unsqueeze(mask, middle)  f = Cast<to = 1>(u)  inverted = Sub(one, f)  is_hidden = Cast<to = 9>(inverted)
    bias = Where(is_hidden, fill, inverted)"""
LAYER = """b# = Shape<end = 1>(@)  heads# = Concat<axis = 0>(b#, by_head)  tokens# = Concat<axis = 0>(b#, by_token)
    qp# = MatMul(@, wq#)  qh# = Reshape(qp#, heads#)  q# = Transpose<perm = [0, 2, 1, 3]>(qh#)
    kp# = MatMul(@, wk#)  kh# = Reshape(kp#, heads#)  k# = Transpose<perm = [0, 2, 3, 1]>(kh#)
    vp# = MatMul(@, wv#)  vh# = Reshape(vp#, heads#)  v# = Transpose<perm = [0, 2, 1, 3]>(vh#)
    s# = MatMul(q#, k#)  m# = Add(s#, bias)  w# = Softmax(m#)  o# = MatMul(w#, v#)
    back# = Transpose<perm = [0, 2, 1, 3]>(o#)  a# = Reshape(back#, tokens#)  p# = MatMul(a#, wo#)
    r# = Add(p#, @)  n# = LayerNormalization(r#, scale, shift)
    h# = MatMul(n#, wh#)  g# = Relu(h#)  t# = Add(g#, n#)  x# = LayerNormalization(t#, scale, shift)"""
KERNELS = ["Attention", "MatMul", "SkipLayerNormalization", "MatMul", "Relu", "SkipLayerNormalization"]


def encoder(layers, is_classifier):
    """As DistilBERT is exported: each Reshape takes its batch from the tokens, and leaves their number to a -1."""
    body = "  ".join(LAYER.replace("@", f"x{n}").replace("#", str(n + 1)) for n in range(layers))
    last = f"Gather<axis = 1>(x{layers}, first)" if is_classifier else f"Identity(x{layers})"
    text = f"""g (float[B, S, 16] x0, int64[M, T] mask) => (float[{"?" if is_classifier else "?, ?"}, 16] y)
        <int64[3] by_head = {{-1, 2, 8}}, int64[2] by_token = {{-1, 16}}, int64[2] middle = {{1, 2}},
         int64 first = {{0}}, float one = {{1}}> {{ {MASK}  {body}  y = {last} }}"""
    weights = {f"w{n}{k + 1}": rand(16, 16, seed=i) / 4 for i, (n, k) in enumerate(product("qkvoh", range(layers)))}
    return parse(text, fill=LOWEST, scale=rand(16), shift=rand(16, seed=1), **weights)


def accepted(model):
    """Each feed of small sizes that the model takes, with masks that have holes and other values than 0 and 1."""
    feeds = []
    for b, s, m, t in product((0, 1, 2, 3), repeat=4):
        feed = {"x0": rand(b, s, 16), "mask": np.resize([0, 1, 1, 1, 2, 1, -1], (m, t))}
        with suppress(Exception):
            run(model, feed)
            feeds.append(feed)
    return feeds


def test_a_classifier_has_no_kernel_for_a_mask_that_cannot_widen_its_batch():
    model = encoder(2, is_classifier=True)
    done = Rewrite(model, feeds=accepted(model), target="gpu", contrib=True, providers=["cuda"])
    mask = ["Unsqueeze", "Equal", "Where", "Shape", "Concat", "Expand"]
    assert done.ops == [*mask, *KERNELS, *KERNELS[:3], "Gather", *KERNELS[3:]]


@pytest.mark.parametrize("options", [{}, {"target": "portable"}, {"target": "gpu", "contrib": True}])
@pytest.mark.parametrize(("layers", "is_classifier"), [(1, True), (2, True), (2, False), (3, False)])
def test_a_mask_keeps_each_batch_that_the_model_takes(layers, is_classifier, options):
    model = encoder(layers, is_classifier)
    feeds = sorted(accepted(model), key=lambda feed: -feed["x0"].size - feed["mask"].size)
    is_widened = any(len(feed["x0"]) == 1 != len(feed["mask"]) for feed in feeds)
    assert is_widened == ((layers, is_classifier) != (2, True))
    assert Rewrite(model, feeds=feeds, **options).fired


def test_without_contrib_the_first_token_is_picked_before_its_query_is_made():
    model = encoder(2, is_classifier=True)
    ops = Rewrite(model, feeds=accepted(model)[-1:], target="gpu").ops
    assert ops[ops.index("Gather") :].count("Softmax") == 1


@pytest.mark.parametrize(
    ("kind", "one", "other", "ops"),
    [
        ("int64", 1, "inverted", ["Equal", "Where"]),
        ("bool", 1, "inverted", ["Where"]),
        ("float16", 1, "inverted", None),
        ("int64", 2, "inverted", None),
        ("int64", 1, "f", None),
    ],
)
def test_an_inverted_mask_that_is_filled_is_one_choice(kind, one, other, ops):
    text = f"""g (T[4] mask) => (float[4] y) <float one = {{{one}}}, float fill = {{-1e9}}> {{
        f = Cast<to = 1>(mask)  inverted = Sub(one, f)  is_hidden = Cast<to = 9>(inverted)
        y = Where(is_hidden, fill, {other}) }}"""
    feed = {"mask": np.array([0, 1, 2, -1]).astype(kind)}
    done = Rewrite(text.replace("T[", f"{kind}["), feeds=[feed], target="gpu")
    assert done.ops == ops if ops else "select_by_mask" not in done.fired
