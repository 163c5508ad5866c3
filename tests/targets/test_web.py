"""The rules of the target `web`, and one of its results in a browser."""

import json
import subprocess
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import onnx
import pytest
from helpers import Rewrite, assert_agree, rand, run
from passes.building import model

IMAGE, TOKENS, SMALL = "float[1, 8, 32, 32] x", "float[N, 64, 128] x", "float[1, 128, 7, 7] x"
NORM = {"s": rand(128), "b": rand(128)}
WIDE = {"w": rand(256, 128, 3, 3) / 30}
CONV = "y = Conv<pads = [1, 1, 1, 1]>(x, w)"
CASES = {  # a model on which the rule fires, and a look-alike
    "activate_out_of_place": (
        model(IMAGE, "a = Sin(x); r = Relu(a); y = Cos(r)", 17),
        model(IMAGE, "a = Conv(x, w); r = Relu(a); y = Cos(r)", 17, w=rand(8, 8, 3, 3)),
    ),
    "swish_from_tanh": (
        model(IMAGE, "s = Sigmoid(x); y = Mul(x, s)", 17),
        model(IMAGE, "s = Sigmoid(x); m = Mul(x, s); y = Reciprocal(m)", 17),
    ),
    "normalize_rows_as_instances": (
        model(TOKENS, "y = LayerNormalization(x, s, b)", 17, **NORM),
        model("float[1, 2, 128] x", "y = LayerNormalization(x, s, b)", 17, **NORM),
    ),
    "convolve_small_image_as_matmul": (
        model(SMALL, CONV, 17, **WIDE),
        model("float[1, 128, 20, 20] x", CONV, 17, **WIDE),
    ),
}


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_fires_only_for_the_web_and_not_on_its_look_alike(rule):
    fitting, look_alike = CASES[rule]
    assert rule in Rewrite(fitting, target="web").fired
    assert rule not in Rewrite(fitting, target="cpu").fired
    assert rule not in Rewrite(look_alike, target="web").fired


PAGE = """<script src="dist/ort.wasm.min.js"></script><script type="module">
    const run = async () => {
        const session = await ort.InferenceSession.create("model.onnx");
        const { values, shape } = await (await fetch("feed.json")).json();
        return [...(await session.run({ x: new ort.Tensor("float32", values, shape) })).y.data];
    };
    fetch("result", { method: "POST", body: JSON.stringify(await run().catch(String)) });
</script>"""


class Handler(SimpleHTTPRequestHandler):
    extensions_map = {".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

    def do_POST(self):
        self.server.result = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_error(404)


def test_a_result_runs_in_a_browser(onnxruntime_web, chromium, tmp_path):
    body = """c = Conv<pads = [1, 1, 1, 1]>(x, w); t = Transpose<perm = [0, 2, 3, 1]>(c)
        n = LayerNormalization(t, s, s); r = LeakyRelu(n); g = Sigmoid(r); y = Mul(r, g)"""
    original, x = model(SMALL, body, 17, s=rand(256), **WIDE), rand(1, 128, 7, 7)
    done = Rewrite(original, target="web")
    assert done.fired >= CASES.keys()
    onnx.save(done.model, tmp_path / "model.onnx")
    (tmp_path / "feed.json").write_text(json.dumps({"values": x.ravel().tolist(), "shape": x.shape}))
    (tmp_path / "index.html").write_text(PAGE)
    (tmp_path / "dist").symlink_to(onnxruntime_web.package / "dist")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.timeout, server.handle_timeout = 60, lambda: pytest.fail("the page gave no result")
        with subprocess.Popen([*chromium, f"http://127.0.0.1:{server.server_port}/"]) as browser:
            try:
                while not hasattr(server, "result"):
                    server.handle_request()
            finally:
                browser.terminate()
    (expected,) = run(original, {"x": x})
    assert_agree([expected], [np.float32(server.result).reshape(expected.shape)])
