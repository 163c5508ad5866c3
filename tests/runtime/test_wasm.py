"""The provider `wasm`. A new Node process takes a second, so the tests that end one come last."""

import os
from contextlib import closing

import numpy as np
import onnx
import pytest
from helpers import parse, rand
from onnx import TensorProto, helper
from runtime.checking import mismatch, verify
from shapeopt_cli.main import run as main

import shapeopt
from shapeopt.errors import CannotVerify
from shapeopt.runtime import providers
from shapeopt.runtime.session import Engine, Refused, open_session, ort
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Stopwatch
from shapeopt.runtime.wasm.node import Installation

MODEL = "g (float[N, 8] x) => (float[N, 8] y) { t = Relu(x)  y = Softmax<axis = 1>(t) }"
ENDLESS = """g (float[1] x) => (float[1] y) {
    go = Constant<value = bool {1}>()
    y = Loop<body = b (int64 i, bool c, float[1] s) => (bool d, float[1] t) { d = Identity(c)  t = Neg(s) }>("", go, x)
}"""


@pytest.fixture
def opened(onnxruntime_web, tmp_path):
    def session(model, **storage):
        onnx.save(model, tmp_path / "model.onnx", **storage)
        return closing(open_session(tmp_path / "model.onnx", Engine("wasm"), VerifySettings(), ort.SessionOptions()))

    return session


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder with a `node` that runs nothing, and no package."""
    (tmp_path / "app").mkdir()
    (tmp_path / "node").touch(0o755)
    monkeypatch.chdir(tmp_path / "app")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("NODE_PATH", raising=False)
    return tmp_path


def install(folder, code=""):
    (package := folder / "onnxruntime-web").mkdir(parents=True)
    (package / "package.json").write_text('{"version": "1.2.3"}')
    (package / "index.js").write_text(code)
    return package


@pytest.mark.parametrize("missing", ["Node", "onnxruntime-web"])
def test_what_is_missing_is_status_3_with_the_command_to_run(folder, missing, capsys):
    if missing == "Node":
        (folder / "node").unlink()
    onnx.save(parse(MODEL), "model.onnx")
    assert main(["verify", "model.onnx", "model.onnx", "--provider", "wasm"]) == 3
    said = " ".join("".join(capsys.readouterr()).split())
    assert f"needs {missing}" in said and "npm install onnxruntime-web" in said


def test_the_package_is_found_as_node_finds_it(folder, monkeypatch):
    monkeypatch.setenv("NODE_PATH", os.pathsep.join(["absent", str(folder / "global")]))
    for nearer in ("global", "node_modules", "app/node_modules"):
        assert install(folder / nearer) == Installation.find().package
    assert providers.runtime_of("wasm") == "onnxruntime-web 1.2.3"


def test_a_broken_package_is_not_the_models_fault(opened, tmp_path, monkeypatch):
    install(tmp_path / "node_modules", "throw new Error('half installed')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CannotVerify, match=r"onnxruntime-web 1\.2\.3 in .* does not start: half installed"):
        opened(parse(MODEL))


def test_the_provider_implies_its_target():
    assert shapeopt.Options(providers=["cpu", "wasm"]).target == "web"


def test_a_result_is_verified_and_a_fault_is_found(onnxruntime_web):
    found = verify(MODEL, providers=["wasm"])
    assert (found.mismatch, found.notes, list(found.providers)) == ("", [], ["wasm"])
    assert "(wasm, optimizations off" in mismatch(MODEL, "axis = 1", "axis = 0", providers=["wasm"])


def test_a_model_that_no_page_can_run_is_never_a_pass(onnxruntime_web):
    with pytest.raises(CannotVerify, match=r"the original does not run \(wasm"):
        verify("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }", providers=["wasm"])


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2)])
def test_every_type_crosses_the_border(opened, shape):
    types = [
        "float16",
        "float32",
        "float64",
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
    ]
    feed = {name: np.arange(np.prod(shape)).reshape(shape[::-1]).T.astype(name) for name in types}
    feed["text"] = np.full(shape, 'né\n"', object)
    feed["int64"] = np.asarray(feed["int64"] + 2**62 + 1)

    def values(suffix):
        codes = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in feed.items()}
        return [helper.make_tensor_value_info(name + suffix, code, None) for name, code in codes.items()]

    model = parse(MODEL)
    copies = [helper.make_node("Identity", [name], [f"{name} again"]) for name in feed]
    model.graph.CopyFrom(helper.make_graph(copies, "g", values(""), values(" again")))
    with opened(model) as session:
        outputs = session.run(feed)
    for name, value in feed.items():
        np.testing.assert_array_equal(outputs[f"{name} again"], value, strict=True)


def test_external_data_is_given_to_the_runtime(opened):
    model = parse("g (float[1, 32] x) => (float[1, 32] y) { t = MatMul(x, v)  y = MatMul(t, w) }")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(rand(32, 32, seed=ord(n)), n) for n in "vw")
    with opened(model, save_as_external_data=True, all_tensors_to_one_file=False) as session:
        assert all(weight.data_location == TensorProto.EXTERNAL for weight in model.graph.initializer)
        result = session.run({"x": rand(1, 32)})["y"]
    np.testing.assert_allclose(result, rand(1, 32) @ rand(32, 32, seed=118) @ rand(32, 32, seed=119), atol=1e-4)


def test_a_refusal_gives_the_reason_and_leaves_the_session_usable(opened):
    with opened(parse("g (float[N] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=rand(2))) as session:
        with pytest.raises(Refused, match=r"^axis == 1 .* 2 by 3$"):
            session.run({"x": rand(3)})
        with pytest.raises(Refused, match="cannot feed the input 'b', which has a default"):
            session.run({"x": rand(2), "b": rand(2)})
        np.testing.assert_array_equal(session.run({"x": rand(2)})["y"], 2 * rand(2))


def test_a_profile_has_each_kernel_in_each_run(onnxruntime_web, tmp_path):
    onnx.save(parse(MODEL), path := tmp_path / "model.onnx")
    stopwatch = Stopwatch(Engine("wasm", optimized=True), VerifySettings(), 0, {"x": rand(4, 8)})
    for runs in (3, 2):
        kernels = stopwatch.profile(path, 0, runs).kernels
        assert [(kernel.operator, len(kernel.seconds)) for kernel in kernels] == [("Relu", runs), ("Softmax", runs)]
    assert stopwatch.footprint(path)[0] > 0


def test_a_crash_is_a_refusal(opened):
    with opened(parse(MODEL)) as session:
        session._node._process.kill()
        for _ in range(2):
            with pytest.raises(Refused, match="onnxruntime-web crashed"):
                session.run({"x": rand(1, 8)})


def test_node_ends_with_its_parent_even_in_an_endless_run(opened):
    with opened(parse(ENDLESS)) as session:
        session._feed({"x": rand(1)})
        session._node._send([b'{"method": "run"}'])
        session._node._process.stdin.close()  # as when the parent is killed
        assert session._node._process.wait(60)
