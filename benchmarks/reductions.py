"""Time seeded random reductions and spelled-out pools, before and after shapeopt.

python benchmarks/reductions.py --cases 400 --seed 0
"""

import argparse
import itertools
import math
import random
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx.parser
from latency import latencies, session

import shapeopt

KINDS = ("Sum", "Mean", "Max", "Min") * 3 + ("Prod", "L1", "L2", "SumSquare", "LogSumExp", "ArgMax", "ArgMin")
FOLDS = {"Max": "Max", "Min": "Min", "Sum": "Add"}


class Case(NamedTuple):
    family: str
    title: str
    shape: list[int]
    body: str


def ints(name: str, values: object) -> str:
    return f"{name} = Constant<value_ints = {values}>() "


def random_shape(rng: random.Random, rank: int) -> list[int]:
    """About 1k to 16M elements, evenly on a log scale, with round and odd lengths alike."""
    bits, weights = rng.uniform(10, 24), [rng.random() ** 2 for _ in range(rank)]
    lengths = [2 ** (bits * weight / sum(weights)) for weight in weights]
    return [2 ** round(math.log2(n)) if rng.random() < 0.5 else round(n) for n in lengths]


def reduction(rng: random.Random) -> Case:
    shape, kind = random_shape(rng, rng.randint(1, 5)), rng.choice(KINDS)
    axes = sorted(rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 3))))
    if kind.startswith("Arg"):
        return Case(kind, f"{shape} over {axes[-1]}", shape, f"y = {kind}<axis = {axes[-1]}>(x)")
    body = f"{ints('axes', axes)} y = Reduce{kind}<keepdims = {rng.randint(0, 1)}>(x, axes)"
    return Case(f"Reduce{kind}", f"{shape} over {axes}", shape, body)


def pool(rng: random.Random) -> Case:
    rank, spelling = rng.choice((1, 2, 2, 2, 3)), rng.choice(("blocks", "gathers", "slices"))
    kind = rng.choice(list(FOLDS) if spelling == "slices" else ("Max", "Min", "Mean", "Sum"))
    kernel = [rng.choice((2, 2, 3) if spelling == "slices" or rank == 3 else (2, 3, 4, 8)) for _ in range(rank)]
    strides = kernel if spelling == "blocks" else [rng.randint(1, k) for k in kernel]
    batch, channels, is_last = rng.choice((1, 1, 2, 8)), rng.choice((1, 3, 16, 30, 64, 256)), rng.random() < 0.3
    side = (2 ** rng.uniform(10, 24 if spelling == "blocks" else 21) / batch / channels) ** (1 / rank)
    counts = [max(2, round(side / stride)) for stride in strides]
    sizes = [(n - 1) * stride + k for n, stride, k in zip(counts, strides, kernel)]
    lead, trail = ([batch], [channels]) if is_last else ([batch, channels], [])
    first = len(lead)
    taps = ints("taps", [first + 2 * axis + 1 for axis in range(rank)])
    if spelling == "blocks":
        blocks = ints("blocks", [*lead, *itertools.chain(*zip(counts, kernel)), *trail])
        body = f"{blocks}{taps} t = Reshape(x, blocks) y = Reduce{kind}<keepdims = 0>(t, taps)"
    elif spelling == "gathers":
        body = "t0 = Identity(x) "
        for axis, (n, stride, k) in enumerate(zip(counts, strides, kernel)):
            at = ",".join(str(i * stride + tap) for i in range(n) for tap in range(k))
            body += f"i{axis} = Constant<value = int64[{n}, {k}] {{{at}}}>() "
            body += f"t{axis + 1} = Gather<axis = {first + 2 * axis}>(t{axis}, i{axis}) "
        body += f"{taps} y = Reduce{kind}<keepdims = 0>(t{rank}, taps)"
    else:
        body = ints("axes", list(range(first, first + rank))) + ints("steps", strides)
        for lane, starts in enumerate(itertools.product(*map(range, kernel))):
            ends = [start + (n - 1) * stride + 1 for start, n, stride in zip(starts, counts, strides)]
            body += f"{ints(f's{lane}', list(starts))}{ints(f'e{lane}', ends)}"
            body += f"l{lane} = Slice(x, s{lane}, e{lane}, axes, steps) "
            body += f"f{lane} = {FOLDS[kind]}(f{lane - 1}, l{lane}) " if lane else "f0 = Identity(l0) "
        body += f"y = Identity(f{lane})"
    shape = [*lead, *sizes, *trail]
    return Case(f"pool as {spelling}", f"{kind} {shape} kernel {kernel} strides {strides}", shape, body)


def speedup(case: Case, opset: int, threads: int, seconds: float) -> float | None:
    """None if shapeopt leaves the case as it is."""
    dtype = "int64" if case.family.startswith("Arg") else "float"
    header = f'<ir_version: 10, opset_import: ["": {opset}]> case (float{case.shape} x) => ({dtype}[] y)'
    model = onnx.parser.parse_model(f"{header} {{ {case.body} }}")
    result = shapeopt.optimize(model, verify=False)
    if result.report.status == "unchanged":
        return None
    # Near 1, so that a long product stays finite.
    feed = {"x": 1 + np.random.default_rng(0).standard_normal(case.shape, np.float32) / 1000}
    models = {"before": model.SerializeToString(), "after": result.model.SerializeToString()}
    want, got = (session(each, 2).run(None, feed)[0] for each in models.values())
    np.testing.assert_allclose(got, want, rtol=0.1, err_msg=case.title)  # one long float32 loop drifts this far
    times = latencies(models, feed, seconds, threads)
    return times["before"] / times["after"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent timing each case")
    parser.add_argument("--opset", type=int, default=18, help="18 or later; AveragePool has another kernel from 19")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    results: dict[str, list[float | None]] = defaultdict(list)
    for index in range(args.cases):
        draws = (pool(rng) if index % 3 == 0 else reduction(rng) for _ in itertools.count())
        case = next(case for case in draws if 1000 <= math.prod(case.shape) <= 2**24)
        ratio = speedup(case, args.opset, args.threads, args.seconds)
        if ratio is not None and ratio < 1:  # the least of hundreds of short timings is too low: time it at length
            ratio = speedup(case, args.opset, args.threads, 10 * args.seconds)
            print(f"{ratio:.2f}x {case.family}: {case.title}", flush=True)
        results[case.family].append(ratio)
        results["~all"].append(ratio)
    print("| Family | Cases | Rewritten | Geomean | Worst | Best |\n|---|--:|--:|--:|--:|--:|")
    for family, ratios in sorted(results.items()):
        timed = [ratio for ratio in ratios if ratio is not None]
        figures = [f"{f(timed):.2f}x" if timed else "" for f in (statistics.geometric_mean, min, max)]
        print(f"| {family.lstrip('~')} | {len(ratios)} | {len(timed)} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
