import numpy as np
from helpers import Rewrite


def test_a_batch_that_is_typically_one_still_orders_the_strides():
    text = """g (float[batch, S] like, float[N, 96] x) => (float[batch, 2, S, 16] y, float[batch, 2, S, 16] z)
        <int64[2] parts = {3, 32}, int64[2] heads = {2, 16}, int64[2] back = {1, 0}, int64 i = {0}, int64 j = {1}> {
        sizes = Shape(like)  swapped = Gather(sizes, back)
        to_parts = Concat<axis = 0>(swapped, parts)  to_heads = Concat<axis = 0>(swapped, heads)
        a = Reshape<allowzero = 1>(x, to_parts)  t = Transpose<perm = [2, 0, 1, 3]>(a)
        b = Gather(t, i)  c = Reshape<allowzero = 1>(b, to_heads)  y = Transpose<perm = [1, 2, 0, 3]>(c)
        d = Gather(t, j)  e = Reshape<allowzero = 1>(d, to_heads)  z = Transpose<perm = [1, 2, 0, 3]>(e) }"""
    feed = {"like": np.zeros((2, 3), np.float32), "x": np.arange(6 * 96, dtype=np.float32).reshape(6, 96)}
    assert "compose_shared_view" in Rewrite(text, feeds=[feed], stable=False).fired
