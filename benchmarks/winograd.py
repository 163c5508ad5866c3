"""Fit the rates of Winograd's method in shapeopt/targets/cpu_time.py to random chains of layers.

python benchmarks/winograd.py [--target web] [--cases 150]

Each chain is timed directly and with two of its methods. Only the ratios count, so a machine's drift does not.
"""

import argparse
import math
import random
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx.parser
from onnx import ModelProto, numpy_helper

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.formats.writing import save
from shapeopt.ir.ops import Op
from shapeopt.rewrite.cost import elements
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.target import TARGETS
from shapeopt.runtime.session import Engine
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.stopwatch import Stopwatch, undisturbed
from shapeopt.targets.cpu_time import WINOGRAD, WINOGRAD_IN_WASM, WinogradWork
from shapeopt.targets.ort_cpu.winograd.choice import MARGIN, direct_time, timed_methods
from shapeopt.targets.ort_cpu.winograd.estimate import work_of

WIDTHS = (16, 32, 48, 64, 64, 80, 96, 128, 128, 160, 192, 256, 256, 320, 384, 512)
KERNELS = [(3, 3)] * 12 + [(5, 5), (2, 2), (1, 7), (1, 11), (7,), (3, 3, 3)]
EDGE = 16  # the channels before and after a chain, whose pointwise Convs bring it into NCHWc and out
MOST_WEIGHTS = 5e6
SKIPPED = ["specialize", "convolve_small_image_as_matmul"]  # so that the direct model keeps its Convs


class Setting(NamedTuple):
    provider: str
    threads: int
    products: tuple[float, float]  # the range of a chain's
    rates: WinogradWork


SETTINGS = {
    "cpu": Setting("CPUExecutionProvider", 2, (1e8, 3e9), WINOGRAD),
    "web": Setting("wasm", 1, (3e7, 6e8), WINOGRAD_IN_WASM),
}


class Case(NamedTuple):
    title: str
    shape: list[int]
    paths: list[Path]  # of the direct model, and then one for each of `works`
    works: list[WinogradWork]
    direct: float  # the estimated time of the whole direct model
    edges: float  # that of its pointwise Convs


class Sample(NamedTuple):
    title: str
    work: WinogradWork
    share: float  # of the direct model's time
    direct: float
    edges: float


def random_chain(rng: random.Random, products: tuple[float, float]) -> tuple[str, list[int], ModelProto]:
    while True:
        kernel, width, batch = rng.choice(KERNELS), rng.choice(WIDTHS), rng.choice([1, 1, 1, 2])
        widths = [rng.choice([width, width, width, rng.choice(WIDTHS)]), *[width] * rng.randint(1, 3)]
        weights = sum(a * b for a, b in pairwise(widths)) * math.prod(kernel)
        pixels = math.exp(rng.uniform(*map(math.log, products))) / weights / batch
        if weights <= MOST_WEIGHTS and pixels >= 36:
            break
    side = round(pixels ** (1 / sum(taps > 1 for taps in kernel)))
    shape, ones = [batch, EDGE, *(side if taps > 1 else 1 for taps in kernel)], (1,) * len(kernel)
    is_dynamic = rng.random() < 0.3
    declared = (
        ["N", EDGE, *(f"S{axis}" if taps > 1 else 1 for axis, taps in enumerate(kernel))] if is_dynamic else shape
    )
    layers = list(zip([*widths, EDGE], [EDGE, *widths], [ones, *[kernel] * (len(widths) - 1), ones]))
    body, constants, values = "", [], np.random.default_rng(0)
    for index, (outputs, inputs, taps) in enumerate(layers):
        pads = [(size - 1) // 2 for size in taps] + [size // 2 for size in taps]
        body += f"c{index} = Conv<pads = {pads}>(x{index}, w{index}, b{index}) x{index + 1} = Relu(c{index}) "
        filters = values.standard_normal((outputs, inputs, *taps), np.float32) / math.sqrt(inputs * math.prod(taps))
        bias = values.standard_normal(outputs, np.float32)
        constants += [numpy_helper.from_array(filters, f"w{index}"), numpy_helper.from_array(bias, f"b{index}")]
    signature = f"(float[{', '.join(map(str, declared))}] x0) => (float[] x{len(layers)})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> chain {signature} {{ {body} }}')
    model.graph.initializer.extend(constants)
    return f"{widths} kernel {kernel} at {[batch, *shape[2:]]}" + " dynamic" * is_dynamic, shape, model


def build(rng: random.Random, target_name: str, folder: Path) -> Case:
    title, shape, chain = random_chain(rng, SETTINGS[target_name].products)
    options = RewriteOptions(target=target_name, test_shapes={"x0": shape}, skip=SKIPPED, max_fold_size=1 << 20)
    model, target = load(chain), TARGETS[target_name](options)
    direct = pipeline.rewrite(model, options, picks={})
    first, *convs, last = (u for u in direct.after.order if u.op is Op.CONV)
    keys = [key for key, choice in direct.choices.items() if choice.rule == "winograd_convolution"]
    methods = [method for method, _ in timed_methods(convs[0], target)]
    ways = WinogradWork(entered=elements(convs[0].src[0]), left=elements(convs[-1]))
    results, works = [direct], []
    for method in dict.fromkeys([methods[0], rng.choice(methods[1:])]):
        result = pipeline.rewrite(model, options, picks=dict.fromkeys(keys, method.name))
        if all(result.choices[key].picked == method.name for key in keys):
            results.append(result)
            works.append(WinogradWork(*map(sum, zip(ways, *(work_of(u, method) for u in convs)))))
    paths = [save.write(result.model, folder / str(index) / "model.onnx") for index, result in enumerate(results)]
    edges = direct_time(first, target) + direct_time(last, target)
    return Case(title, shape, paths, works, edges + sum(direct_time(u, target) for u in convs), edges)


def measure(case: Case, setting: Setting, runs: int) -> list[Sample]:
    feed = {"x0": np.random.default_rng(0).standard_normal(case.shape, np.float32)}
    stopwatch = Stopwatch(Engine(setting.provider, optimized=True), VerifySettings(), setting.threads, feed)
    direct, *others = map(undisturbed, stopwatch.interleaved(case.paths, 0, runs))
    return [Sample(case.title, work, t / direct, case.direct, case.edges) for work, t in zip(case.works, others)]


def fit(samples: list[Sample]) -> WinogradWork:
    """Least relative squares. A rate that comes out negative is held at 0."""
    counts = np.array([np.array(each.work) / (each.share * each.direct) for each in samples])
    wanted = np.array([1 - each.edges / (each.share * each.direct) for each in samples])
    scales = np.linalg.norm(counts, axis=0)
    free, rates = scales > 0, np.zeros(len(scales))
    while True:
        rates[free] = np.linalg.lstsq(counts[:, free] / scales[free], wanted, rcond=None)[0] / scales[free]
        if rates.min() >= 0:
            return WinogradWork(*(float(f"{rate:.2g}") for rate in rates))
        free[worst := (rates * scales).argmin()], rates[worst] = False, 0


def judge(samples: list[Sample], rates: WinogradWork) -> str:
    times = [each.work.time(rates) for each in samples]
    errors = [abs(math.log((time + each.edges) / each.direct / each.share)) for time, each in zip(times, samples)]
    gains = [1 / each.share for time, each in zip(times, samples) if MARGIN * time < each.direct - each.edges]
    return (
        f"median error {statistics.median(errors):.0%}; it takes {len(gains)} of {len(samples)}, which gain "
        f"{statistics.geometric_mean(gains):.2f}x, and {sum(gain < 0.97 for gain in gains)} are under 0.97x, "
        f"the worst at {min(gains):.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=SETTINGS, default="cpu")
    parser.add_argument("--cases", type=int, default=150)
    parser.add_argument("--runs", type=int, default=8, help="of each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, setting, samples = random.Random(args.seed), SETTINGS[args.target], []
    for _ in range(args.cases):
        with tempfile.TemporaryDirectory() as folder:
            samples += measure(build(rng, args.target, Path(folder)), setting, args.runs)
    print(f"The present rates: {judge(samples, setting.rates)}")
    print(f"{(rates := fit(samples))}: {judge(samples, rates)}")


if __name__ == "__main__":
    main()
