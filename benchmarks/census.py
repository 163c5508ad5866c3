"""Each operator of onnxruntime's CPU provider against the time that its work needs, before and after shapeopt.

    python benchmarks/census.py [WORD ...]

It prints the table of results/operators.md, or the rows whose names hold one of the words. The time that work needs is
that of its bytes at the rate of a Relu, or of its multiplications at the rate of a large Conv, whichever is longer.
"""

import argparse
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
from latency import latencies, session
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import shapeopt

Array = NDArray[Any]
RANDOM = np.random.default_rng(0)
LITERAL = re.compile(r"\$(-?[\w.+-]+|\[[^\]]*\])")
IMAGE, TOKENS, SOUND, VOLUME = (1, 64, 64, 64), (1, 512, 512), (1, 64, 4096), (1, 16, 16, 32, 32)


class Case(NamedTuple):
    """`body` is ONNX text from `inputs` to `y`, in which `$2` or `$[1.0, 2.0]` is a constant."""

    name: str
    body: str
    inputs: dict[str, Array]
    weights: dict[str, Array]
    products: float
    reads_all: bool  # otherwise it reads about as much as it writes
    opset: int

    def model(self) -> onnx.ModelProto:
        weights = dict(self.weights)

        def literal(match: re.Match[str]) -> str:
            words = match[1].strip("[]").split(",")
            is_whole = all(word.strip(" -").isdigit() for word in words)
            values = np.array(list(map(float, words)), np.int64 if is_whole else np.float32)
            weights[name := f"literal{len(weights)}"] = values if "[" in match[1] else values[0]
            return name

        nodes = LITERAL.sub(literal, self.body).replace(";", "\n")
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {self.opset}]> g () => () {{ {nodes} }}')
        for name, value in self.inputs.items():
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, value.shape))
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
        model.graph.output.add(name="y")
        (y,) = session(model.SerializeToString(), 1).run(None, self.inputs)
        kind = helper.np_dtype_to_tensor_dtype(y.dtype)
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", kind, [None] * y.ndim))
        return model


def floats(*shape: int) -> Array:
    return RANDOM.standard_normal(shape).astype(np.float32)


def whole(high: int, *shape: int, dtype: Any = np.int64) -> Array:
    return RANDOM.integers(0, high, shape).astype(dtype)


def case(
    name: str,
    body: str,
    x: tuple[int, ...] | Array = IMAGE,
    *,
    fed: dict[str, Array] | None = None,
    products: float = 0,
    reads_all: bool = True,
    opset: int = 17,
    **weights: Array,
) -> Case:
    inputs = {"x": floats(*x) if isinstance(x, tuple) else x} | (fed or {})
    return Case(
        name, body if re.search(r"\by(, \w+)* =", body) else f"y = {body}", inputs, weights, products, reads_all, opset
    )


def elementwise() -> Iterator[Case]:
    positive = abs(floats(*IMAGE)) + 0.1
    for op in (
        "Relu",
        "LeakyRelu",
        "Sigmoid",
        "Tanh",
        "HardSigmoid",
        "HardSwish",
        "Gelu",
        "Erf",
        "Softsign",
        "Softplus",
    ):
        yield case(op, f"{op}(x)", opset=20)
    for op in ("Mish", "Elu", "Selu", "Celu", "Exp", "Sin", "Cos", "Atan", "Abs", "Floor", "Round", "Sign", "IsNaN"):
        yield case(op, f"{op}(x)", opset=20)
    for op in ("Log", "Sqrt", "Reciprocal"):
        yield case(op, f"{op}(x)", positive)
    for exponent in (2.0, 3.0, 4.0, 0.5, -1.0, 0.3):
        yield case(f"Pow by {exponent:g}", f"Pow(x, ${exponent})", positive)
    yield case("Pow of 10", "Pow($10.0, x)")
    yield case("PRelu", "PRelu(x, s)", s=floats(64, 1, 1) / 8)
    yield case("Clip", "Clip(x, $0.0, $6.0)")
    yield case("Cast from uint8", "Cast<to = 1>(x)", whole(256, *IMAGE, dtype=np.uint8))
    yield case("Cast to float16", "Cast<to = 10>(x)")
    for op in ("Add", "Div", "Max", "Less"):
        yield case(op, f"{op}(x, z)", fed={"z": positive})
    yield case("Mul by channel", "Mul(x, s)", s=floats(64, 1, 1))
    yield case("Mul by channel, 3 channels last", "Mul(x, s)", (1, 256, 256, 3), s=floats(3))
    yield case("Mul by pixel", "Mul(x, z)", fed={"z": floats(1, 1, 64, 64)})
    yield case("Where", "Where(m, x, z)", fed={"z": positive, "m": whole(2, *IMAGE, dtype=bool)})
    scores = {"k": floats(1, 8, 16, 256), "m": np.tri(256, dtype=bool)}
    yield case("Where on scores", "s = MatMul(x, k); y = Where(m, s, $-inf)", (1, 8, 256, 16), fed=scores)


def movement() -> Iterator[Case]:
    yield case("Transpose to channels last", "Transpose<perm = [0, 2, 3, 1]>(x)")
    yield case("Transpose of 3 channels", "Transpose<perm = [0, 3, 1, 2]>(x)", (1, 256, 256, 3))
    yield case("Transpose of heads", "Transpose<perm = [0, 2, 1, 3]>(x)", (1, 512, 8, 64))
    yield case("Transpose of keys", "Transpose<perm = [0, 2, 3, 1]>(x)", (2, 256, 8, 64))
    yield case("DepthToSpace", 'DepthToSpace<blocksize = 2, mode = "CRD">(x)')
    yield case("SpaceToDepth", "SpaceToDepth<blocksize = 2>(x)")
    yield case("Concat of channels", "Concat<axis = 1>(x, x)")
    yield case("Concat of pairs", "Concat<axis = -1>(x, z)", (512, 256, 1), fed={"z": floats(512, 256, 1)})
    yield case("Split", "y, rest = Split<axis = 1>(x)")
    yield case("Slice of rows", "Slice(x, $[1], $[63], $[2])")
    yield case("Slice with a step", "Slice(x, $[0], $[64], $[3], $[2])")
    yield case("Tile", "Tile(x, $[1, 2, 1, 1])")
    yield case("Expand", "Expand(x, $[1, 64, 64, 64])", (1, 64, 1, 1))
    for mode in ("constant", "reflect", "edge"):
        yield case(f"Pad, {mode}", f'Pad<mode = "{mode}">(x, $[0, 0, 1, 1, 0, 0, 1, 1])')
    yield case("Pad, reflect, 1-D", 'Pad<mode = "reflect">(x, $[0, 0, 3, 0, 0, 3])', SOUND)
    yield case("Trilu", "Trilu(x)", TOKENS)
    yield case("Gather of rows", "Gather(t, x)", whole(4096, 512), reads_all=False, t=floats(4096, 512))
    yield case("Gather of elements", "Gather<axis = 2>(x, i)", TOKENS, fed={"i": whole(512, 512)})
    yield case("GatherElements", "GatherElements<axis = 2>(x, i)", TOKENS, fed={"i": whole(512, *TOKENS)})
    yield case("GatherND", "GatherND(x, i)", (64, 64, 64), fed={"i": whole(64, 4096, 2)})
    rows = {"i": np.arange(0, 512, 2)[:, None], "z": floats(256, 512)}
    yield case("ScatterND", "ScatterND(x, i, z)", (512, 512), fed=rows)
    updates = {"i": whole(512, 512, 512), "z": floats(512, 512)}
    yield case("ScatterElements", 'ScatterElements<reduction = "add">(x, i, z)', (512, 512), fed=updates)
    yield case("OneHot", "OneHot(x, $512, $[0.0, 1.0])", whole(512, 512))
    yield case("NonZero", "NonZero(x)", whole(2, 256, 256, dtype=bool))
    yield case("Col2Im", "Col2Im<pads = [1, 1, 1, 1]>(x, $[32, 32], $[3, 3])", (1, 288, 1024), opset=18)


def resampling() -> Iterator[Case]:
    small, picture = (1, 64, 32, 32), (1, 3, 128, 128)
    for name, attrs, x, scales in (
        ("nearest", 'mode = "nearest"', small, "2.0, 2.0"),
        ("nearest by 1.5", 'mode = "nearest"', small, "1.5, 1.5"),
        ("nearest, 1-D", 'mode = "nearest"', (1, 64, 1024), "4.0"),
        ("nearest, 3-D", 'mode = "nearest"', (1, 16, 8, 16, 16), "2.0, 2.0, 2.0"),
        ("linear", 'mode = "linear"', small, "2.0, 2.0"),
        ("linear, 1-D", 'mode = "linear"', (1, 64, 1024), "4.0"),
        ("linear, 3-D", 'mode = "linear"', (1, 16, 8, 16, 16), "2.0, 2.0, 2.0"),
        ("linear, antialiased", 'mode = "linear", antialias = 1', (1, 3, 256, 256), "0.5, 0.5"),
        ("cubic", 'mode = "cubic"', picture, "2.0, 2.0"),
        ("cubic by 1.5", 'mode = "cubic"', picture, "1.5, 1.5"),
    ):
        yield case(f"Resize, {name}", f"Resize<{attrs}>(x, , $[1.0, 1.0, {scales}])", x, opset=18)
    yield case("GridSample", "GridSample(x, g)", fed={"g": np.tanh(floats(1, 64, 64, 2))})
    boxes = {"b": np.sort(abs(floats(64, 4)) * 16), "i": whole(1, 64)}
    yield case("RoiAlign", "RoiAlign<output_height = 7, output_width = 7, sampling_ratio = 2>(x, b, i)", fed=boxes)
    for op in ("MaxPool", "AveragePool"):
        yield case(f"{op} 2x2", f"{op}<kernel_shape = [2, 2], strides = [2, 2]>(x)")
        yield case(f"{op} 3x3", f"{op}<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)")
        yield case(f"{op}, 1-D", f"{op}<kernel_shape = [2], strides = [2]>(x)", SOUND)
        yield case(f"{op}, 3-D", f"{op}<kernel_shape = [2, 2, 2], strides = [2, 2, 2]>(x)", VOLUME)
    yield case("AveragePool 2x2, opset 19", "AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)", opset=19)
    yield case("AveragePool, 1-D, opset 19", "AveragePool<kernel_shape = [2], strides = [2]>(x)", SOUND, opset=19)
    pools = [f"p{n} = MaxPool<kernel_shape = [{n}, {n}], pads = {[n // 2] * 4}>(x);" for n in (5, 9, 13)]
    yield case("MaxPools of 5, 9 and 13", "".join(pools) + "y = Concat<axis = 1>(p5, p9, p13)", (1, 256, 20, 20))


def reductions() -> Iterator[Case]:
    yield case("GlobalAveragePool", "GlobalAveragePool(x)")
    for op in ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp"):
        yield case(f"{op} of rows", f"{op}<axes = [-1]>(x)", TOKENS)
        yield case(f"{op} of channels", f"{op}<axes = [1]>(x)")
    for op in ("ArgMax", "Softmax", "LogSoftmax", "LpNormalization"):
        yield case(f"{op} of rows", f"{op}<axis = -1>(x)", TOKENS)
        yield case(f"{op} of channels", f"{op}<axis = 1>(x)")
    yield case("CumSum of rows", "CumSum(x, $2)", TOKENS)
    yield case("CumSum of columns", "CumSum(x, $1)", TOKENS)
    yield case("TopK", "y, i = TopK(x, $[300])", (1, 1 << 18))
    scores = {"s": abs(floats(1, 16, 2048)) / 4}
    yield case("NonMaxSuppression", "NonMaxSuppression(x, s, $[100], $[0.5], $[0.5])", (1, 2048, 4), fed=scores)
    wide, narrow = ({"s": floats(n), "b": floats(n)} for n in (512, 64))
    yield case("LayerNormalization", "LayerNormalization(x, s, b)", TOKENS, **wide)
    yield case("LayerNormalization of 64", "LayerNormalization(x, s, b)", (1, 4096, 64), **narrow)
    yield case("RMSNormalization", "RMSNormalization(x, s)", TOKENS, opset=23, s=floats(512))
    yield case("BatchNormalization", "BatchNormalization(x, s, b, b, v)", **narrow, v=abs(floats(64)))
    yield case("InstanceNormalization", "InstanceNormalization(x, s, b)", **narrow)
    yield case("GroupNormalization", "GroupNormalization<num_groups = 8>(x, s, b)", opset=21, **narrow)
    yield case("LRN", "LRN<size = 5>(x)")


def conv(name: str, x: tuple[int, ...], filters: tuple[int, ...], stride: int = 1, op: str = "Conv") -> Case:
    rank, group = len(x) - 2, x[1] // filters[1] if op == "Conv" else x[1] // filters[0]
    pads = [(size - stride + 1) // 2 for size in filters[2:]] * 2
    products = math.prod(filters) * math.prod(x[2:]) / (stride**rank if op == "Conv" else 1)
    body = f"{op}<group = {group}, strides = {[stride] * rank}, pads = {pads}>(x, w)"
    return case(f"{op}, {name}", body, x, products=products, w=floats(*filters))


def products() -> Iterator[Case]:
    small = (1, 64, 32, 32)
    yield conv("3x3", small, (64, 64, 3, 3))
    yield conv("1x1", IMAGE, (64, 64, 1, 1))
    yield conv("stem", (1, 3, 224, 224), (32, 3, 3, 3), 2)
    yield conv("patches", (1, 3, 224, 224), (192, 3, 16, 16), 16)
    yield conv("to 3 channels", IMAGE, (3, 64, 3, 3))
    yield conv("groups of 4", small, (64, 4, 3, 3))
    yield conv("depthwise 3x3", IMAGE, (64, 1, 3, 3))
    yield conv("depthwise 7x7", IMAGE, (64, 1, 7, 7))
    yield conv("1-D", (1, 128, 512), (128, 128, 3))
    yield conv("depthwise 1-D", (1, 256, 256), (256, 1, 31))
    yield conv("3-D", (1, 16, 8, 16, 16), (32, 16, 3, 3, 3))
    yield conv("depthwise 3-D", (1, 32, 8, 16, 16), (32, 1, 3, 3, 3))
    yield conv("2x2", small, (64, 32, 2, 2), 2, "ConvTranspose")
    yield conv("4x4", small, (64, 32, 4, 4), 2, "ConvTranspose")
    yield conv("1-D", (1, 128, 256), (128, 64, 16), 8, "ConvTranspose")
    yield conv("3-D", (1, 32, 8, 16, 16), (32, 16, 2, 2, 2), 2, "ConvTranspose")
    rows, square = (1, 128, 512), 128 * 512 * 512
    yield case("MatMul", "MatMul(x, w)", rows, products=square, w=floats(512, 512))
    yield case("MatMul of one row", "MatMul(x, w)", (1, 512), w=floats(512, 512))
    yield case("Gemm", "Gemm<transB = 1>(x, w, b)", rows[1:], products=square, w=floats(512, 512), b=floats(512))
    heads, keys = (1, 8, 128, 64), {"k": floats(1, 8, 128, 64)}
    scores = 8 * 128 * 128 * 64
    yield case("MatMul of heads", "MatMul(x, k)", heads, fed={"k": floats(1, 8, 64, 128)}, products=scores)
    yield case("MatMul of 4x4s", "MatMul(x, k)", (8192, 4, 4), fed={"k": floats(8192, 4, 4)})
    yield case("Attention", "Attention(x, k, k)", heads, fed=keys, products=2 * scores, opset=23)
    yield case("Einsum of heads", 'Einsum<equation = "bhld,bhrd->bhlr">(x, k)', heads, fed=keys, products=scores)
    relative = 'g = Gather(t, i); y = Einsum<equation = "bhld,lrd->bhlr">(x, g)'
    yield case(
        "Einsum of positions", relative, heads, fed={"i": whole(73, 128, 128)}, products=scores, t=floats(73, 64)
    )
    for op, gates in (("LSTM", 4), ("GRU", 3)):
        weights = {name: floats(1, gates * 128, 128) / 16 for name in "wr"}
        for batch in (1, 16):
            body, work = f"{op}<hidden_size = 128>(x, w, r)", 64 * batch * 2 * gates * 128 * 128
            yield case(f"{op}, batch {batch}", body, (64, batch, 128), products=work, **weights)
    for points in (400, 512, 2048):
        body, work = f"STFT(x, ${points // 4}, w)", 4 * 16000 * 2 * math.log2(points)
        yield case(f"STFT of {points}", body, (1, 16000, 1), products=work, w=floats(points))
    for name, attrs, x in (("400", "onesided", (100, 400, 1)), ("256, inverse", "inverse", (128, 256, 2))):
        yield case(f"DFT of {name}", f"DFT<{attrs} = 1>(x)", x, products=2 * math.prod(x) * math.log2(x[1]))


def integers() -> Iterator[Case]:
    image, zero = whole(256, 1, 64, 32, 32, dtype=np.uint8), np.array(128, np.uint8)
    yield case("QuantizeLinear", "QuantizeLinear(x, $0.02, z)", z=zero)
    yield case("DequantizeLinear", "DequantizeLinear(x, $0.02, z)", whole(256, *IMAGE, dtype=np.uint8), z=zero)
    yield case("DynamicQuantizeLinear", "y, s, z = DynamicQuantizeLinear(x)")
    rows, matrix = whole(256, 128, 512, dtype=np.uint8), whole(64, 512, 512, dtype=np.int8)
    yield case("MatMulInteger", "MatMulInteger(x, w, z)", rows, products=128 * 512 * 512, w=matrix, z=zero)
    for name, group in (("", 1), (", depthwise", 64)):
        attrs, filters = f"<pads = [1, 1, 1, 1], group = {group}>", whole(64, 64, 64 // group, 3, 3, dtype=np.int8)
        work, weights = filters.size * 32 * 32, {"w": filters, "z": zero}
        yield case(f"ConvInteger{name}", f"ConvInteger{attrs}(x, w, z)", image, products=work, **weights)
        body = f"QLinearConv{attrs}(x, $0.1, z, w, $0.1, o, $9.0, z)"
        yield case(f"QLinearConv{name}", body, image, products=work, o=np.array(0, np.int8), **weights)


def moved_bytes(each: Case, model: bytes) -> int:
    (y,) = session(model, 1).run(None, each.inputs)
    read = sum(value.nbytes for value in (each.inputs | each.weights).values())
    return int(y.nbytes + (read if each.reads_all else y.nbytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=0.03, help="for each row")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    def seconds(each: Case) -> float:
        return latencies({"": each.model().SerializeToString()}, each.inputs, 0.3, args.threads)[""]

    copy, large = case("", "Relu(x)"), conv("", (1, 256, 32, 32), (256, 256, 3, 3))
    per_byte, per_product = seconds(copy) / (2 * copy.inputs["x"].nbytes), seconds(large) / large.products
    print(f"The rates: {1e-9 / per_byte:.0f} GB and {1e-9 / per_product:.0f} billion multiplications a second.\n")
    print("| Operator | Microseconds | Times its need | After shapeopt |\n|---|--:|--:|--:|")
    for family in (elementwise, movement, resampling, reductions, products, integers):
        for each in family():
            if args.words and not any(word in each.name for word in args.words):
                continue
            original = each.model()
            result = shapeopt.optimize(original, verify=False)
            models = {"before": original.SerializeToString()}
            if result.report.status != "unchanged":
                models["after"] = result.model.SerializeToString()
            need = max(per_byte * moved_bytes(each, models["before"]), per_product * each.products)
            times = latencies(models, each.inputs, args.seconds, args.threads)
            after = f"{times['after'] / need:.1f}" if "after" in times else ""
            print(
                f"| {each.name} | {1e6 * times['before']:,.0f} | {times['before'] / need:.1f} | {after} |", flush=True
            )


if __name__ == "__main__":
    main()
