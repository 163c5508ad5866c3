"""Verify and time the original against the result on a GPU, with models that are built here.

python benchmarks/gpu.py [--provider NAME] [--small] [MODEL ...]

It takes the first GPU provider that starts. The status is 1 if a result is wrong or falls back, and 3 without a GPU.
"""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnx.parser

import shapeopt

PROVIDERS = ("cuda", "dml", "nvtensorrtrtx", "migraphx", "rocm", "webgpu")
LOWEST = np.finfo(np.float32).min
Feed = dict[str, np.ndarray]
rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Scale:
    layers: int
    heads: int
    width: int  # of a head
    tokens: int
    side: int  # of a picture

    @property
    def channels(self) -> int:
        return self.heads * self.width


USUAL = Scale(layers=4, heads=8, width=64, tokens=256, side=224)  # CUDA changes its attention kernel at 256 tokens
SMALL = Scale(layers=1, heads=2, width=16, tokens=16, side=32)


def rand(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def build(text: str, **constants: object) -> onnx.ModelProto:
    """A name such as `w1_8x4` is a random constant of that shape."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    for name, sizes in dict.fromkeys(re.findall(r"\b(w\w*_([\dx]+))\b", text)):
        shape = list(map(int, sizes.split("x")))
        constants[name] = rand(*shape) / np.sqrt(np.prod(shape[1:]) if len(shape) == 4 else shape[0])
    used = {name for node in model.graph.node for name in node.input}
    for name, value in ((name, np.asarray(constants[name])) for name in sorted(used & constants.keys())):
        value = value.astype(np.float32) if value.dtype.kind == "f" else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def transformer(
    size: Scale, *, causal: bool, padded: bool, past: int = 0, memory: int = 0
) -> tuple[onnx.ModelProto, Feed]:
    """Layers as PyTorch exports them. The keys follow a cache of `past` tokens, or come from another sequence."""
    c, tokens = size.channels, 1 if past else size.tokens
    inputs, outputs = [f"float[B, {1 if past else 'S'}, {c}] x0"], [f"float[B, ?, {c}] x{size.layers}"]
    feed = {"x0": rand(2, tokens, c)}
    nodes = []
    if memory:
        inputs.append(f"float[B, M, {c}] memory")
        feed["memory"] = rand(2, memory, c)
    if padded:
        inputs.append(f"bool[B, 1, 1, {'T' if past else 'M' if memory else 'S'}] mask")
        feed["mask"] = np.arange(memory or past + tokens) >= np.reshape([0, 3], (2, 1, 1, 1))  # on the left
    if causal:
        nodes.append("""shape = Shape(x0)  count = Gather(shape, one)  columns = Range(none, count, one)
            rows = Unsqueeze(columns, second)  seen = LessOrEqual(columns, rows)""")
    shown = "And(seen, mask)" if causal and padded else "Identity(seen)" if causal else "Identity(mask)"
    nodes.append(f"shown = {shown}  bias = Where(shown, zero, lowest)")
    for n in range(size.layers):
        for name in "qkv":
            source = "memory" if memory and name != "q" else f"x{n}"
            heads = f"""p# = MatMul({source}, w#_{c}x{c})  b# = Add(p#, wb#_{c})  h# = Reshape(b#, by_head)
                # = Transpose<perm = [0, 2, 1, 3]>(h#)"""
            nodes.append(heads.replace("#", f"{name}{n}"))
        for name in "kv" * bool(past):
            inputs.append(f"float[B, {size.heads}, P, {size.width}] past_{name}{n}")
            outputs.append(f"float[B, {size.heads}, T, {size.width}] all_{name}{n}")
            nodes.append(f"all_{name}{n} = Concat<axis = 2>(past_{name}{n}, {name}{n})")
            feed[f"past_{name}{n}"] = rand(2, size.heads, past, size.width)
        whole = "all_" * bool(past)
        layer = f"""kt# = Transpose<perm = [0, 1, 3, 2]>({whole}k#)  s# = MatMul(q#, kt#)  t# = Mul(s#, scale)
            m# = Add(t#, bias)  p# = Softmax(m#)  o# = MatMul(p#, {whole}v#)  b# = Transpose<perm = [0, 2, 1, 3]>(o#)
            a# = Reshape(b#, by_token)  u# = MatMul(a#, wo#_{c}x{c})  r# = Add(u#, x#)
            n# = LayerNormalization(r#, gain)  f# = MatMul(n#, wf#_{c}x{4 * c})  g# = Add(f#, wg#_{4 * c})
            d# = Div(g#, root)  e# = Erf(d#)  i# = Add(e#, unit)  j# = Mul(g#, i#)  h# = Mul(j#, half)
            l# = MatMul(h#, wl#_{4 * c}x{c})  z# = Add(l#, n#)  x{n + 1} = LayerNormalization(z#, gain)"""
        nodes.append(layer.replace("#", str(n)))
    shapes = {"by_head": [0, 0, size.heads, size.width], "by_token": [0, 0, c], "none": 0, "one": 1, "second": [1]}
    numbers = {"zero": 0.0, "half": 0.5, "unit": 1.0, "root": 2**0.5, "lowest": LOWEST, "scale": size.width**-0.5}
    text = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    return build(text, gain=1 + rand(c) / 8, **shapes, **numbers), feed


def mobile_network(size: Scale) -> tuple[onnx.ModelProto, Feed]:
    """Convolutions with scales that were not folded, and hard-swishes and a pool that are spelled out."""
    c, half = size.width, size.side // 2
    block = f"""c# = Conv<group = {c}, pads = [1, 1, 1, 1]>(x#, wd#_{c}x1x3x3)  p# = Conv(c#, wp#_{c}x{c}x1x1)
        s# = Mul(p#, ws#_{c}x1x1)  b# = Add(s#, wb#_{c}x1x1)  a# = Add(b#, three)  l# = Clip(a#, zero, six)
        m# = Mul(b#, l#)  h# = Div(m#, six)  x@ = Add(h#, x#)"""
    blocks = " ".join(block.replace("#", str(n)).replace("@", str(n + 1)) for n in range(2 * size.layers))
    text = f"""g (float[B, 3, {size.side}, {size.side}] image) => (float[B, {c}, {half}, {half}] y) {{
        x0 = Conv<pads = [1, 1, 1, 1]>(image, w_{c}x3x3x3)  {blocks}
        windows = Reshape(x{2 * size.layers}, apart)  y = ReduceMax<keepdims = 0>(windows, inner) }}"""
    model = build(text, zero=0.0, three=3.0, six=6.0, apart=[0, c, half, 2, half, 2], inner=[3, 5])
    return model, {"image": rand(2, 3, size.side, size.side)}


MODELS: dict[str, Callable[[Scale], tuple[onnx.ModelProto, Feed]]] = {
    "encoder": partial(transformer, causal=False, padded=True),
    "decoder": partial(transformer, causal=True, padded=False),
    "padded_decoder": partial(transformer, causal=True, padded=True),
    "decoding_step": partial(transformer, causal=False, padded=True, past=22),
    "cross_attention": partial(transformer, causal=False, padded=True, memory=13),
    "mobile_network": mobile_network,
}


def first_gpu() -> str | None:
    probe = build("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    for provider in PROVIDERS:
        with suppress(shapeopt.CannotVerify):
            shapeopt.verify(probe, probe, providers=[provider])
            return provider
    return None


def compare(model: onnx.ModelProto, feed: Feed, provider: str, seconds: float, *, contrib: bool) -> str:
    """A cell of the table."""
    where = shapeopt.Options(providers=[provider], input_data=[feed])
    result = shapeopt.optimize(model, None, where, target="gpu", contrib=contrib, trust_dim_names=True, strict=True)
    (timed,) = shapeopt.bench(model, result.model, where, seconds=seconds, advice=False)
    before, after = (timing.milliseconds.value for timing in timed.timings)
    nodes = f"{result.report.before.nodes} to {result.report.after.nodes} nodes"
    return f"{timed.speedup.value:.2f}x: {before:.2f} to {after:.2f} ms, {nodes}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--provider")
    parser.add_argument("--small", action="store_true", help="sizes for a software GPU")
    parser.add_argument("--seconds", type=float, default=3, help="time spent timing each pair")
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    if not (provider := args.provider or first_gpu()):
        print(f"none of these providers starts: {', '.join(PROVIDERS)}", file=sys.stderr)
        return shapeopt.CannotVerify.exit_status
    status = 0
    print(f"| On {provider} | `--target gpu` | with `--contrib` |\n|---|---|---|")
    for name in args.models or MODELS:
        model, feed = MODELS[name](SMALL if args.small else USUAL)
        cells = []
        for contrib in (False, True):
            try:
                cells.append(compare(model, feed, provider, args.seconds, contrib=contrib))
            except (shapeopt.CheckFailed, shapeopt.CannotVerify) as error:
                cells.append(f"**failed**: {error}")
                status = status or error.exit_status
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
