"""`--deploy` decides by estimate, so what it takes can be asserted."""

import numpy as np
import onnx
import pytest
from api.models import operators
from helpers import assert_agree, parse, rand, run
from targets.winograd.tiled import RULE, SAME, filters

import shapeopt
from shapeopt.runtime.stopwatch import Stopwatch


def chain(channels=192, side=32, between="Relu"):
    """Two 3x3 Convs."""
    image = f"float[1, {channels}, {side}, {side}]"
    weights = {name: filters(channels, channels, 3, 3, seed=seed) for seed, name in enumerate("vw")}
    body = f"a = {SAME}(x, v)  b = {between}(a)  y = {SAME}(b, w)"
    return parse(f"g ({image} x) => ({image} y) {{ {body} }}", **weights)


def sites(model, **options):
    deployment = shapeopt.inspect(model, deploy=True, **options).deployment
    return deployment.sites if deployment else {}


def test_it_is_verified_without_a_clock_and_says_what_it_gave_up(monkeypatch):
    monkeypatch.setattr(Stopwatch, "__init__", lambda *_, **__: pytest.fail("something was timed"))
    first, second = (shapeopt.optimize(chain(), deploy=True, verify=verify) for verify in (True, False))
    assert first.model.SerializeToString() == second.model.SerializeToString()
    assert RULE in first.report.deployment.sites and first.report.verification
    assert "more once loaded" in (text := shapeopt.as_text(first.report)) and "do not quantize or convert" in text


def test_the_default_leaves_the_convs_and_names_the_flag():
    done = shapeopt.optimize(chain(side=96), verify=False)
    assert operators(done.model) == ["Conv", "Relu", "Conv"]
    assert any("--deploy" in hint for hint in done.report.hints)


@pytest.mark.parametrize("limit", [0, 3 << 20, 64 << 20])
def test_it_keeps_within_its_memory(limit):
    deployment = shapeopt.inspect(chain(), deploy=True, tune_memory=limit).deployment
    assert deployment.extra_bytes <= limit and (RULE in deployment.sites) == bool(limit)


@pytest.mark.parametrize(("target", "is_taken"), [("cpu", False), ("web", True), ("portable", False), ("gpu", False)])
def test_narrow_layers_win_only_in_webassembly(target, is_taken):
    assert (RULE in sites(chain(channels=32), target=target)) == is_taken


def test_a_chain_must_repay_the_pools_that_it_takes_in():
    pool = "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>"
    assert RULE in sites(chain(channels=128)) and RULE not in sites(chain(channels=128, between=pool))


@pytest.mark.parametrize("flags", [{}, {"deploy": True}])
def test_a_second_run_leaves_the_result(tmp_path, flags):
    shapeopt.optimize(chain(), tmp_path / "once.onnx", deploy=True, verify=False)
    shapeopt.optimize(tmp_path / "once.onnx", tmp_path / "twice.onnx", verify=False, **flags)
    assert onnx.load(tmp_path / "once.onnx") == onnx.load(tmp_path / "twice.onnx")


def test_tune_with_no_time_ends_with_its_result_and_says_so():
    tuned = shapeopt.optimize(chain(), tune=True, tune_seconds=1e-3, verify=False)
    assert tuned.model.graph == shapeopt.optimize(chain(), deploy=True, verify=False).model.graph
    assert "no alternative could be timed" in shapeopt.as_text(tuned.report)


def test_a_given_outlier_does_not_spoil_its_neighbours(tmp_path):
    feed = {"x": rand(1, 192, 32, 32)}
    feed["x"][0, :, 13, 13] = -32768
    np.savez(tmp_path / "no_data.npz", **feed)
    original = chain(between="Tanh")
    unwarned = shapeopt.optimize(original, deploy=True, verify=False).model
    warned = shapeopt.optimize(original, deploy=True, input_data=[tmp_path / "no_data.npz"]).model
    (expected,), (spoiled,) = run(original, feed), run(unwarned, feed)
    assert np.abs(spoiled - expected).max() > 1e-3
    assert_agree([expected], run(warned, feed), 1e-4)


@pytest.mark.parametrize("deploy", [False, True])
def test_a_concat_of_a_dynamic_batch_as_channels_may_lie_between_two_convs(deploy):
    body = f"""a = {SAME}(x, v)  t = Transpose<perm = [1, 0, 2, 3]>(a)  r = Relu(t)  c = Concat<axis = 1>(r, z)
        b = Transpose<perm = [1, 0, 2, 3]>(c)  y = {SAME}(b, w)"""
    weights = {name: filters(192, 192, 3, 3, seed=seed) for seed, name in enumerate("vw")}
    model = parse(
        f"g (float[N, 192, 32, 32] x, float[192, M, 32, 32] z) => (float[K, 192, 32, 32] y) {{ {body} }}", **weights
    )
    feed = {"x": rand(2, 192, 32, 32), "z": rand(192, 1, 32, 32)}
    result = shapeopt.optimize(model, deploy=deploy, verify=False, skip=["layout"]).model
    assert_agree(run(model, feed), run(result, feed), 2e-5)
