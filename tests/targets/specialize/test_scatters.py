import numpy as np
import pytest
from helpers import Rewrite, rand
from passes.building import model

from helpers import ort  # isort: skip

RULE = "gather_rows_to_scatter"
MESSAGES = """s = Gather(edges, $0); t = Gather(edges, $1); m = Gather(x, s); size = Shape(m); c = Unsqueeze(t, $[1]);
    i = Expand(c, size); all = Shape(x); e = ConstantOfShape(all); y = ScatterElements<reduction = "add">(e, i, m)"""


def graph(nodes, edges, width=32):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (nodes, width)).astype(np.float32)  # so that every order gives the same sums
    return {"x": x, "edges": rng.integers(-nodes, nodes, (2, edges))}


def passing(width=32, **options):
    feeds = [graph(*sizes, width) for sizes in ((40, 200), (1, 7), (9, 0), (50, 3))]
    return Rewrite(model(f"float[N, {width}] x, int64[2, E] edges", MESSAGES), feeds=feeds, **options)


def test_no_term_is_lost_on_several_threads():
    done, feed, options = passing(), graph(5, 20000), ort.SessionOptions()
    options.intra_op_num_threads = 2
    expected = np.zeros_like(feed["x"])
    np.add.at(expected, feed["edges"][1], feed["x"][feed["edges"][0]])
    assert RULE in done.fired
    np.testing.assert_array_equal(
        ort.InferenceSession(done.model.SerializeToString(), options).run(None, feed)[0], expected
    )


@pytest.mark.parametrize("options", [{"width": 4}, {"exact": True}, {"target": "portable"}])
def test_narrow_rows_stay_and_so_does_the_order_under_exact(options):
    assert RULE not in passing(**options).fired


@pytest.mark.parametrize("seed", range(12))
def test_random_scatters(seed):
    """With repeated and negative indices, rows that get nothing, a batch, and the channels first or last."""
    rng, reduction = np.random.default_rng(seed), ["add", "max", "min", "none"][seed % 4]
    axis, arranged = [(0, "{}, {}"), (1, "B, {}, {}"), (2, "2, {1}, {0}")][seed // 4]
    shapes = {"x": arranged.format("N", 32), "z": arranged.format("E", 32), "i": arranged.format("E", 1)}
    inputs = ", ".join(f"{'int64' if name == 'i' else 'float'}[{shape}] {name}" for name, shape in shapes.items())
    scatter = f"wide = Expand(i, $[{arranged.format(1, 32).replace('B', '1')}]);"
    scatter += f'y = ScatterElements<axis = {axis}, reduction = "{reduction}">'
    feeds = []
    for nodes, edges in ((20, 90), (30, 4), (1, 5), (3, 0)):
        sizes = {name: eval(shape, {"B": 2, "N": nodes, "E": edges}) for name, shape in shapes.items()}
        feeds.append({"x": rand(*sizes["x"]), "z": rand(*sizes["z"]), "i": rng.integers(-nodes, nodes, sizes["i"])})
    assert RULE in Rewrite(model(inputs, scatter + "(x, wide, z)"), feeds=feeds, trust_dim_names=seed % 3 == 0).fired
