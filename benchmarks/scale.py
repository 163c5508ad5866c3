"""Time every command and the API on generated models, small and large: python benchmarks/scale.py [--peers]"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from tools import PEERS, SHAPEOPT, Usage, measured

# A mixer block: ten nodes, among them a size computation and views that cancel.
BLOCK = """
    n{i} = LayerNormalization(x{i}, gain)  t{i} = Transpose<perm = [0, 2, 1]>(n{i})  a{i} = Tanh(t{i})
    b{i} = Transpose<perm = [0, 2, 1]>(a{i})  f{i} = Reshape(b{i}, rows)  m{i} = MatMul(f{i}, w{i})
    s{i} = Shape(x{i})  r{i} = Reshape(m{i}, s{i})  h{i} = Mul(r{i}, half)  x{j} = Add(x{i}, h{i})"""
FORK = "a{i} = MatMul(x0, w{i})  t{i} = Transpose<perm = [0, 1, 2]>(a{i})  b{i} = Tanh(t{i})  x{j} = Add(x{i}, b{i})"
BRANCH = """x{j} = If(flag) <
    then_branch = yes () => (float[] p{i}) {{ m{i} = MatMul(x{i}, w{i})  p{i} = Tanh(m{i}) }},
    else_branch = no () => (float[] q{i}) {{ q{i} = Neg(x{i}) }}>"""
MODELS = {  # the block, how many, and the width
    "100 nodes": (BLOCK, 10, 64),
    "10,000 nodes": (BLOCK, 1000, 8),
    "100,000 nodes": (BLOCK, 10000, 8),
    "a fork of 2,500": (FORK, 2500, 8),
    "1,000 Ifs": (BRANCH, 1000, 8),
    "2.7 GB of weights": (BLOCK, 40, 4096),
}
API = "import sys, shapeopt; shapeopt.optimize(sys.argv[1], sys.argv[2], verify=False)"


def write(path: Path, block: str, count: int, width: int) -> None:
    kind, body = f"float[batch, length, {width}]", " ".join(block.format(i=i, j=i + 1) for i in range(count))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]> stack ({kind} x0, bool flag) => ({kind} x{count})
        <int64[2] rows = {{-1, {width}}}, float half = {{0.5}}, float[{width}] gain = {{{"1," * (width - 1)} 2}}>
        {{ {body} }}""")
    rng = np.random.default_rng(0)
    with path.with_suffix(".data").open("wb") as data:
        for i in range(count):
            weight = rng.standard_normal((width, width), np.float32) / (width * count) ** 0.5
            tensor = model.graph.initializer.add(name=f"w{i}", data_type=onnx.TensorProto.FLOAT, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", Path(data.name).name), ("offset", data.tell()), ("length", weight.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            weight.tofile(data)
    path.write_bytes(model.SerializeToString())


def cell(usage: Usage | None) -> str:
    return f"{usage.seconds:.1f} s, {usage.megabytes:,.0f} MB" if usage else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="also time the peers, which takes many minutes")
    parser.add_argument("--limit", type=int, default=60, help="seconds after which a command is stopped")
    args = parser.parse_args()
    for row, (title, recipe) in enumerate(MODELS.items()):
        with tempfile.TemporaryDirectory() as folder:
            model, out = Path(folder, "model.onnx"), lambda name: Path(folder, f"{name}.onnx")
            write(model, *recipe)
            commands = {
                "`optimize --no-verify`": [SHAPEOPT, "optimize", model, "-o", out("plain"), "--no-verify"],
                "API": [sys.executable, "-c", API, model, out("api")],
                "`inspect`": [SHAPEOPT, "inspect", model],
                "`optimize`": [SHAPEOPT, "optimize", model, "-o", out("verified")],
                "`verify`": [SHAPEOPT, "verify", model, out("plain")],
                "`bench`": [SHAPEOPT, "bench", model, "--seconds", 1],
            } | {name: [*command, model, out(name)] for name, command in PEERS.items() if args.peers}
            if not row:
                print(f"| Model | {' | '.join(commands)} |\n|---|{'--:|' * len(commands)}")
            cells = [cell(measured("timeout", args.limit, *command)) for command in commands.values()]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
    print(f"\n`shapeopt --help`: {measured(SHAPEOPT, '--help').seconds:.2f} s")


if __name__ == "__main__":
    main()
