import pytest
from helpers import parse, rand
from runtime.checking import mismatch, model, verify

from shapeopt.errors import CannotVerify
from shapeopt.runtime import providers
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import benchmark

MODEL = "g (float[2, 8] x) => (float[2, 8] y) { t = Relu(x)  y = Softmax<axis = 1>(t) }"


@pytest.fixture
def webgpu():
    try:
        providers.find_all(["webgpu"])
    except CannotVerify as error:
        pytest.skip(str(error))


def test_providers_have_short_and_full_names():
    assert providers.find_all(["CPU", "CPUExecutionProvider"]) == ["CPUExecutionProvider"]


@pytest.mark.parametrize("name", ["absent", "a.b", ""])
def test_a_missing_provider_is_never_a_pass(name):
    with pytest.raises(CannotVerify, match="is not among onnxruntime's"):
        verify(MODEL, providers=["cpu", name])


def test_a_provider_that_ran_nothing_is_never_a_pass():
    with pytest.raises(CannotVerify, match="fell back to the CPU"):
        providers.require_work("CUDAExecutionProvider", {"cpu": 3})


def test_webgpu_agrees_with_the_cpu(webgpu):
    text = "g (float[2, 64] x) => (float[2, 64] y) { t = MatMul(x, w)  u = Tanh(t)  y = MatMul(u, w) }"
    found = verify(parse(text, w=rand(64, 64) / 8), providers=["cpu", "WebGpuExecutionProvider"])
    assert (found.mismatch, found.notes) == ("", [])
    assert found.providers == {"cpu": {"cpu": 3}, "webgpu": {"webgpu": 3}}
    assert 0 < found.largest_error < 1e-4


def test_webgpu_finds_a_fault(webgpu):
    assert "(webgpu, optimizations off" in mismatch(MODEL, "axis = 1", "axis = 0", providers=["webgpu"])


def test_webgpu_that_falls_back_is_never_a_pass(webgpu):
    with pytest.raises(CannotVerify, match="fell back to the CPU"):
        verify("g (double[2] x) => (double[2] y) { y = Neg(x) }", providers=["webgpu"])


@pytest.mark.parametrize("key", ["forceCpuNodeNames", "webgpu:forceCpuNodeNames"])
def test_webgpu_takes_options(webgpu, key):
    named = parse(MODEL)
    named.graph.node[0].name = "first"
    found = verify(named, providers=["webgpu"], provider_options={key: "first"})
    assert found.providers == {"webgpu": {"cpu": 1, "webgpu": 1}}


def test_webgpu_is_timed(webgpu):
    (found,) = benchmark([(model(MODEL), None)], VerifySettings(providers=["webgpu"]), seconds=0)
    assert (found.provider, found.timings[0].providers) == ("webgpu", {"webgpu": 2})
