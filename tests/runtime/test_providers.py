import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import parse, rand
from runtime.checking import mismatch, model, verify

from shapeopt import Options
from shapeopt.errors import CannotVerify
from shapeopt.runtime import providers, session
from shapeopt.runtime.runnable import Runnable
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import Effort, benchmark
from shapeopt.verification.judging import fallbacks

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
    (found,) = benchmark([(model(MODEL), None)], VerifySettings(providers=["webgpu"]), Effort(0))
    assert (found.provider, found.timings[0].providers) == ("webgpu", {"webgpu": 2})


def test_webgpu_fails_a_model_that_newly_falls_back(webgpu):
    original = "g (float[2, 8] x) => (float[2, 8] y) { y = Neg(x) }"
    in_double = "d = Cast<to = 11>(x)  n = Neg(d)  m = Cast<to = 1>(n)  y = Min(m, m)"
    assert "fall back to the CPU" in mismatch(original, "y = Neg(x)", in_double, providers=["webgpu"])
    assert verify(original.replace("y = Neg(x)", in_double), providers=["webgpu"]).mismatch == ""


def test_webgpu_leaves_sizes_to_the_cpu_and_that_hides_no_other_fallback(webgpu):
    original = """g (float[N, 8] x) => (float[?] y) <int64[1] eight = {8}> {
        n = Shape<end = 1>(x)  count = Mul(n, eight)  t = Neg(x)  y = Reshape(t, count) }"""
    longer = original.replace("count = Mul(n, eight)", "a = Add(n, n)  b = Add(a, a)  count = Add(b, b)")
    found = verify(original, longer, providers=["webgpu"])
    assert found.mismatch == "" and found.providers["webgpu"]["cpu"] > 0
    in_double = "d = Cast<to = 11>(x)  m = Neg(d)  t = Cast<to = 1>(m)"
    assert "webgpu leaves Cast, Neg" in mismatch(original, "t = Neg(x)", in_double, providers=["webgpu"])


@pytest.mark.recent_runtime
@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        (
            "tensorrt",
            "cuda",
            "would fall back to cuda, and 0 of the original's: tensorrt leaves Softmax",
        ),
        ("cuda", "cpu", "fall back to the CPU"),
        ("cuda", "cuda", ""),
        ("cpu", "cuda", ""),
    ],
)
def test_tensorrt_may_leave_no_more_to_cuda_or_to_the_cpu(monkeypatch, before, after, fault):
    original, candidate = (Runnable.of(model(MODEL), None) for _ in range(2))
    place = {id(original): before, id(candidate): after}
    monkeypatch.setattr(fallbacks, "_assigned", lambda runnable, *_: {place[id(runnable)]: [("", "Softmax")]})
    found = fallbacks.new_fallback(original, candidate, session.Engine("TensorrtExecutionProvider"), VerifySettings())
    assert fault in found and bool(found) == bool(fault)


@pytest.mark.recent_runtime
@pytest.mark.parametrize(
    ("name", "package", "provider"),
    [
        ("qnn", "onnxruntime_qnn", "QNNExecutionProvider"),
        ("nv_tensorrt_rtx", "onnxruntime_ep_nv_tensorrt_rtx", "NvTensorRTRTXExecutionProvider"),
        ("my_npu", "onnxruntime_ep_my_npu", "MyNpuExecutionProvider"),
    ],
)
def test_a_plugin_is_registered_under_the_name_that_it_gives(monkeypatch, tmp_path, name, package, provider):
    (tmp_path / f"{package}.py").write_text(f"get_ep_name = lambda: {provider!r}\nget_library_path = lambda: 'a.so'")
    monkeypatch.syspath_prepend(tmp_path)
    devices = []
    monkeypatch.setattr(providers, "_register", providers._register.__wrapped__)
    monkeypatch.setattr(providers.versions, "devices", lambda: devices)
    register = lambda name, _: devices.append(SimpleNamespace(ep_name=name))  # noqa: E731
    monkeypatch.setattr(providers.ort, "register_execution_provider_library", register)
    assert providers.find_all([name, provider]) == [provider]
    del sys.modules[package]


def test_webgpu_may_refuse_only_an_empty_feed_that_the_cpu_takes(webgpu):
    original = "g (float[N, 1, 4] x) => (float[N, 1, 4] y) { y = Relu(x) }"
    attended = "r = Relu(x)  y = com.microsoft.MultiHeadAttention<num_heads = 1>(r, r, r)"
    feeds = [{"x": rand(n, 1, 4)} for n in (2, 0)]
    found = verify(original, original.replace("y = Relu(x)", attended), providers=["webgpu"], input_data=feeds)
    assert found.mismatch == ""
    assert "webgpu refuses the model on an empty feed" in found.notes[0]
    picks_first = attended + "  " + "i = Constant<value_ints = [0]>()  f = Gather(r, i)  z = Min(f, f)  y = Max(a, z)"
    broken = original.replace("y = Relu(x)", picks_first.replace("y = com", "a = com"))
    feeds[0] = {"x": rand(1, 1, 4)}
    assert "fails where" in verify(original, broken, providers=["webgpu"], input_data=feeds).mismatch


def test_the_providers_imply_the_target():
    assert Options().target == Options(providers=["openvino"]).target == "cpu"
    assert Options(providers="CUDAExecutionProvider").target == replace(Options(), providers=["webgpu"]).target == "gpu"
    assert Options(providers=["openvino"], provider_options={"device_type": "GPU.1"}).target == "gpu"
    assert replace(Options(target="cpu"), providers=["cuda"]).target == "cpu"
    assert Options(providers=["cpu", "nv_tensorrt_rtx"]).target == "gpu"
    for provider in ("CoreMLExecutionProvider", "qnn", "nnapi"):
        assert Options(providers=provider).target == Options(providers=["cuda", provider]).target == "portable"


@pytest.fixture
def nvidia(monkeypatch):
    """As if onnxruntime-gpu were installed. Gives the calls that preload its libraries."""
    calls = []
    monkeypatch.setattr(providers, "_BUILT_IN", ["TensorrtExecutionProvider", "CUDAExecutionProvider", providers.CPU])
    monkeypatch.setattr(providers.ort, "preload_dlls", lambda: calls.append(True))
    monkeypatch.setattr(os, "environ", {})
    return calls


def test_cuda_stands_behind_tensorrt_and_both_keep_float32(nvidia):
    chosen = {"device_id": "1", "trt_max_workspace_size": "9", "cuda:gpu_mem_limit": "8"}
    assert providers.attach("TensorrtExecutionProvider", None, chosen) == [
        ("TensorrtExecutionProvider", {"device_id": "1", "trt_max_workspace_size": "9"}),
        ("CUDAExecutionProvider", {"use_tf32": "0", "device_id": "1", "gpu_mem_limit": "8"}),
    ]
    assert (nvidia, os.environ["NVIDIA_TF32_OVERRIDE"]) == ([True], "0")
    assert providers.attach("CUDAExecutionProvider", None, {"use_tf32": "1"})[0][1] == {"use_tf32": "1"}


@pytest.mark.parametrize("raises", [False, True])
def test_the_reason_why_a_provider_did_not_start_is_passed_on(nvidia, monkeypatch, capfd, raises):
    on_cpu = session.ort.InferenceSession

    def start(model, options, *_, **__):
        if raises:
            raise RuntimeError("Require cuDNN 9.")
        os.write(2, b"\x1b[0;93m2027-01-02 10:00:00.5 [W:onnxruntime:Default, state.cc:9 Create] Require cuDNN 9.\n")
        return on_cpu(model, options)

    monkeypatch.setattr(session.ort, "InferenceSession", start)
    arguments = session.Engine("CUDAExecutionProvider"), VerifySettings(), session.ort.SessionOptions()
    with pytest.raises(CannotVerify, match=r"did not start: Require cuDNN 9; it needs onnxruntime-gpu\[cuda,cudnn\]"):
        session.Session(parse(MODEL).SerializeToString(), *arguments)
    assert capfd.readouterr().err == ""
