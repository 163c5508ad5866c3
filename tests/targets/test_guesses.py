"""A rule's guess at whether it gains sets the default, and the clock may still pick the other way."""

import onnx
import pytest
from helpers import Rewrite, rand
from passes.building import model

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions

DOUBLED = (
    'up = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , $[1.0, 1.0, 2.0, 2.0]);'
)
ATTENTION = "s = MatMul(q, k); p = Softmax(s); y = MatMul(p, v)"
GATE = "c = Conv(x, w); p = GlobalAveragePool(c); e = Conv(p, excite); g = Sigmoid(e); y = Mul(c, g)"
NORM = """c = Conv(x, w); t = Transpose<perm = [0, 2, 3, 1]>(c); n = LayerNormalization(t, scale, shift);
    y = Transpose<perm = [0, 3, 1, 2]>(n)"""
DOUBTED = {
    "attend_head_by_head": model("float[N, 3, 5, 4] q, float[N, 3, 4, 6] k, float[N, 3, 6, 4] v", ATTENTION),
    "average_by_convolving": model("float[N, 3, 9, 9] x", "y = AveragePool<kernel_shape = [4, 4]>(x)", 19),
    "convolve_rows_before_doubling": model(
        "float[N, 3, 4, 5] x", DOUBLED + "y = Conv<pads = [1, 1, 1, 1]>(up, w)", w=rand(16, 3, 3, 3)
    ),
    "convolve_upsampled_parts_apart": model(
        "float[N, 4, 2, 3] x, float[N, 4, 4, 6] skip",
        DOUBLED + "c = Concat<axis = 1>(up, skip); y = Conv(c, w)",
        w=rand(16, 8, 1, 1),
    ),
    "mish_from_one_exp": model("float[N, 8] x", "y = Mish(x)"),
    "split_slow_transpose": model("float[2, 3, 4, 5] x", "y = Transpose<perm = [3, 2, 1, 0]>(x)"),
    "gate_in_blocks": model("float[N, 3, 20, 20] x", GATE, w=rand(16, 3, 1, 1), excite=rand(16, 16, 1, 1)),
    "normalize_channels_in_blocks": model(
        "float[N, 3, 4, 4] x", NORM, w=rand(128, 3, 1, 1), scale=rand(128), shift=rand(128, seed=1)
    ),
}
ROOM = {"max_fold_size": 1 << 16}


@pytest.mark.parametrize("rule", DOUBTED)
def test_what_a_rule_expects_to_lose_is_left_to_the_clock(rule):
    untuned = Rewrite(DOUBTED[rule], **ROOM)
    assert rule not in untuned.fired
    tuning = pipeline.rewrite(load(DOUBTED[rule]), RewriteOptions(**ROOM), picks={})
    assert tuning.model.to_proto() == untuned.model
    sizes = [{"N": 2}, {"N": 1}, {"N": 0}]
    assert rule in Rewrite(DOUBTED[rule], sizes, picks={rule: ["rewritten", "phases"]}, stable=False, **ROOM).fired


def test_the_clock_may_leave_out_a_pool_that_is_made_by_default():
    spelled = model(
        "float[2, 16, 128, 128] x", "r = Reshape(x, $[2, 16, 64, 2, 64, 2]); y = ReduceMax<keepdims = 0>(r, $[3, 5])"
    )
    default = Rewrite(spelled)
    (rule,) = {choice.rule for choice in default.result.choices.values()}
    assert default.ops == ["MaxPool"] and "MaxPool" not in Rewrite(spelled, picks={rule: "unchanged"}, stable=False).ops


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_clock_may_pick_other_divisors_unless_they_are_given(target):
    tall = model("float[16384, 16] x", "y = ReduceMax(x, $[0])")
    done = Rewrite(tall, picks={"split_reduction": "2 to 4 pieces"}, stable=False, target=target)
    assert [4, 4096, 16] in [onnx.numpy_helper.to_array(tensor).tolist() for tensor in done.model.graph.initializer]
    given = pipeline.rewrite(load(tall), RewriteOptions(target=target, split_divisors=(8, 8)), picks={})
    assert not any("pieces" in name for choice in given.choices.values() for name in choice.alternatives)
