#!/usr/bin/env python3
"""Plant one fault at a time in each model, and count how many of them verification catches.

    python benchmarks/mutations.py MODEL.onnx ... [--each 4] [--seed 0]

Verification gets no flags. Whether a fault changes the function is judged apart from it: the mutant and the
original run without optimizations on the feeds MODEL.*.npz, or else on feeds of another seed, and any
difference of a single bit counts. Its effect is the largest error as a share of that output's largest value.
A second figure leaves out the mutants that only round otherwise: in float64, in onnx's reference evaluator, their
difference is gone.
"""

import argparse
import copy
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from shapeopt.formats.model import Model
from shapeopt.formats.reading.load import load
from shapeopt.formats.walk import all_nodes, all_tensors
from shapeopt.ir.tensor import Array, Tensor
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.runnable import Result, Runnable
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.original.baseline import establish
from shapeopt.verification.verifier import Verifier

ROUNDING = 1e-5  # correct optimizers move float32 outputs by up to this much
ROUNDING_64 = 1e-12  # and float64 outputs by up to this much


@dataclass
class Site:
    """A node of a copy of the model, which a mutation may change."""

    node: NodeProto
    flow: Dataflow
    rng: random.Random
    sizes: Values
    """What each Shape node gave on the first feed."""

    def ints(self, name: str) -> list[int]:
        return next((list(a.ints) or [a.i] for a in self.node.attribute if a.name == name), [])

    def set(self, name: str, values: list[int]) -> None:
        attribute = next(a for a in self.node.attribute if a.name == name)
        attribute.CopyFrom(helper.make_attribute(name, values if attribute.ints else values[0]))

    def constants(self, kinds: str) -> dict[int, Tensor]:
        direct = (
            name for name in self.node.input if self.flow.maker.get(name, NodeProto()).op_type in ("", "Constant")
        )
        found = {list(self.node.input).index(name): self.flow.constant(name) for name in direct}
        return {i: tensor for i, tensor in found.items() if tensor and tensor.size and tensor.dtype.kind in kinds}

    def caches(self) -> dict[int, list[str]]:
        """By position, the operands that are inputs with heads and tokens, each with the other inputs of its type."""
        fed = {value.name: value.type for value in self.flow.graph.input if len(value.type.tensor_type.shape.dim) == 4}
        read = {position: name for position, name in enumerate(self.node.input) if name in fed}
        alike = {i: [other for other in fed if other != name and fed[other] == fed[name]] for i, name in read.items()}
        return {position: others for position, others in alike.items() if others}

    def feed(self, position: int, values: Array) -> None:
        self.node.input[position] = "planted"
        self.flow.graph.initializer.append(self.flow.model.store("planted", Tensor.of(values)))


def permutation(site: Site) -> bool:
    if len(perm := site.ints("perm")) < 2:
        return False
    i, j = site.rng.sample(range(len(perm)), 2)
    perm[i], perm[j] = perm[j], perm[i]
    site.set("perm", perm)
    return True


def axis(site: Site) -> bool:
    def moved(axes: list[int]) -> list[int]:
        return [axes[0] - 1 if axes[0] else 1, *axes[1:]]

    for name in ("axis", "axes"):
        if axes := site.ints(name):
            site.set(name, moved(axes))
            return True
    if site.node.op_type.startswith("Reduce") and (tensor := site.constants("i").get(1)):
        site.feed(1, np.array(moved(tensor.array().reshape(-1).tolist())))
        return True
    return False


def pad(site: Site) -> bool:
    """Move one unit of padding to the other end of its axis, which keeps the shape."""
    operand = site.constants("i").get(1) if site.node.op_type == "Pad" else None
    pads = operand.array().tolist() if operand else site.ints("pads")
    if not any(pads):
        return False
    end = site.rng.choice([i for i, size in enumerate(pads) if size])
    pads[end] -= 1
    pads[end - len(pads) // 2] += 1
    site.feed(1, np.array(pads)) if operand else site.set("pads", pads)
    return True


def constant(site: Site) -> bool:
    """A float operand is a tenth too large, or one element of an integer operand is off by one."""
    if not (found := site.constants("fi")):
        return False
    position, tensor = site.rng.choice(list(found.items()))
    values = tensor.array().copy()
    with np.errstate(over="ignore"):
        if values.dtype.kind == "f":
            values *= 1.1
        else:
            values.reshape(-1)[site.rng.randrange(values.size)] += 1
    site.feed(position, values)
    return True


def frozen_size(site: Site) -> bool:
    if (sizes := site.sizes.get(name := site.node.output[0])) is None:
        return False
    site.node.CopyFrom(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(sizes)))
    return True


def other_cache(site: Site) -> bool:
    """A node reads cached values in place of cached keys, or the cache of another layer."""
    if site.node.op_type == "Shape" or not (caches := site.caches()):
        return False
    position, alike = site.rng.choice(list(caches.items()))
    site.node.input[position] = site.rng.choice(alike)
    return True


def cache_last(site: Site) -> bool:
    """The new tokens go in front of the cached ones."""
    if site.node.op_type != "Concat" or not site.caches():
        return False
    site.node.input.reverse()
    return True


MUTATIONS: list[Callable[[Site], bool]] = [permutation, axis, pad, constant, frozen_size, other_cache, cache_last]


@dataclass(frozen=True)
class Outcome:
    mutation: str
    effect: float
    """Infinite if the mutant does not run, or gives another shape or another discrete value."""
    caught: bool
    same_function: bool


def mutants(model: Model, sizes: Values, each: int, rng: random.Random) -> Iterator[tuple[str, NodeProto, Model]]:
    for mutation in MUTATIONS:
        order = list(range(len(Dataflow(model).nodes)))
        rng.shuffle(order)
        for _ in range(each):
            flow = Dataflow(replace(model, proto=copy.deepcopy(model.proto), weights=dict(model.weights)))
            while order:
                if mutation(Site(node := flow.nodes[order.pop()], flow, rng, sizes)):
                    yield mutation.__name__, node, flow.model
                    break


def effect(expected: Result, actual: Result) -> float:
    if isinstance(expected, Refused) or isinstance(actual, Refused):
        return 0.0 if isinstance(expected, Refused) else math.inf
    return max(_distance(np.asarray(expected[label]), np.asarray(actual[label])) for label in expected)


def _distance(want: Array, got: Array) -> float:
    if want.shape != got.shape or want.dtype.kind != "f":
        return 0.0 if np.array_equal(want, got) else math.inf
    if np.array_equal(want, got, equal_nan=True):
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(got - want).max() / np.abs(want).max(), nan=math.inf, posinf=math.inf))


def windows(x: Array, kernel: list[int], fill: float, **given: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each place in the kernel, with the values that it meets."""
    rank = len(kernel)
    pads, strides, gaps = (
        given["pads"] or [0] * 2 * rank,
        given["strides"] or [1] * rank,
        given["dilations"] or [1] * rank,
    )
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])], constant_values=fill)
    spare = ((n - (k - 1) * gap - 1) % stride for n, k, gap, stride in zip(x.shape[2:], kernel, gaps, strides))
    if given["auto_pad"] != "NOTSET" or (given.get("ceil_mode") and any(spare)):
        raise NotImplementedError("auto_pad, or a window past the edge")
    for place in itertools.product(*map(range, kernel)):
        axes = zip(place, kernel, gaps, strides, x.shape[2:])
        yield place, x[:, :, *(slice(i * gap, n - (k - 1 - i) * gap, stride) for i, k, gap, stride, n in axes)]


# The evaluator's own versions of these loop over pixels in Python, or round to float32.
class Conv(OpRun):
    def _run(self, x: Array, w: Array, bias: Array | None = None, *, group: int, **given: Any) -> tuple[Array]:
        y = 0 if bias is None else bias.reshape(group, -1, 1)
        for place, seen in windows(x, list(w.shape[2:]), 0, **given):
            y = y + w[:, :, *place].reshape(group, -1, w.shape[1]) @ seen.reshape(len(x), group, w.shape[1], -1)
        return (np.reshape(y, (len(x), len(w), *seen.shape[2:])),)


class MaxPool(OpRun):
    def _run(self, x: Array, **given: Any) -> tuple[Array]:
        return (np.max([seen for _, seen in windows(x, given["kernel_shape"], -np.inf, **given)], axis=0),)


class AveragePool(OpRun):
    def _run(self, x: Array, **given: Any) -> tuple[Array]:
        def total(values: Array, fill: int) -> Any:
            return sum(seen for _, seen in windows(values, given["kernel_shape"], fill, **given))

        return (total(x, 0) / total(np.ones_like(x), given["count_include_pad"]),)


class Erf(OpRun):
    def _run(self, x: Array) -> tuple[Array]:
        return (np.vectorize(math.erf, [x.dtype])(x),)


class DynamicQuantizeLinear(OpRun):
    def _run(self, x: Array) -> tuple[Array, ...]:
        scale = np.array((x.max(initial=0) - x.min(initial=0)) / 255 or 1.0)
        zero = np.array(np.rint(-x.min(initial=0) / scale), np.uint8)
        return np.clip(np.rint(x / scale) + zero, 0, 255).astype(np.uint8), scale, zero


class DequantizeLinear(OpRun):
    def _run(self, x: Array, scale: Array, zero: Array | int = 0, *, axis: int, **_: Any) -> tuple[Array]:
        along = (-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if scale.size > 1 else ()
        return ((x.astype(np.float64) - np.reshape(zero, along)) * scale.reshape(along),)


def in_float64(model: Model, feeds: list[Values]) -> list[Values]:
    proto = model.to_proto()
    for tensor, _ in all_tensors(proto):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    for attribute in (attribute for node in all_nodes(proto.graph) for attribute in node.attribute):
        if (attribute.name, attribute.i) == ("to", TensorProto.FLOAT):
            attribute.i = TensorProto.DOUBLE
    evaluator = ReferenceEvaluator(
        proto, new_ops=[Conv, MaxPool, AveragePool, Erf, DynamicQuantizeLinear, DequantizeLinear]
    )
    wide = ({name: x.astype(np.float64) if x.dtype == np.float32 else x for name, x in feed.items()} for feed in feeds)
    with np.errstate(all="ignore"):
        return [dict(zip(evaluator.output_names, evaluator.run(None, feed))) for feed in wide]


def same_function(original: Callable[[], list[Values]], mutant: Model, feeds: list[Values]) -> bool:
    try:
        pairs = list(zip(original(), in_float64(mutant, feeds)))
    except Exception as error:  # the evaluator's errors have no base class
        print(f"no float64 result, so the next mutant counts: {error!r:.100}")
        return False
    narrow = any(x.dtype in (np.float16, np.float32) for want, _ in pairs for x in map(np.asarray, want.values()))
    return not narrow and max(effect(*pair) for pair in pairs) < ROUNDING_64


def outcomes(path: Path, each: int, seed: int) -> Iterator[Outcome]:
    model, settings = load(path), VerifySettings()
    original, verifier = Runnable.of(model, path), Verifier(model, settings, path)
    judge = VerifySettings(input_data=sorted(path.parent.glob(f"{path.stem}.*.npz")), seed=1)
    feeds = [trial.feed for trial in establish(original, Engine(), judge).trials]
    expected = original.run(Engine(), settings, feeds).results
    shapes = {node.output[0]: node.output[0] for node in model.proto.graph.node if node.op_type == "Shape"}
    (sizes,) = original.watching(shapes).run(Engine(), settings, feeds[:1]).results
    assert not isinstance(sizes, Refused)
    exact = cache(partial(in_float64, model, feeds))
    for mutation, node, mutant in mutants(model, sizes, each, random.Random(f"{seed}{path.stem}")):
        with Runnable.of(mutant, None).on_disk() as file:
            actual = Runnable.of(mutant, file).run(Engine(), settings, feeds).results
            if size := max(map(effect, expected, actual)):
                caught = bool(verifier.check(mutant, file).mismatch)
                # The oracle is slow. Asking it about caught mutants too shows whether any is a false alarm.
                same = (not caught or size < ROUNDING) and same_function(exact, mutant, feeds)
                if same or not caught:
                    verdict = "FALSE ALARM on" if caught else "rightly passed" if same else "missed"
                    print(f"{path.stem}: {verdict} {mutation} in {node.op_type} '{node.name}', effect {size:.1e}")
                yield Outcome(mutation, size, caught, same)


def rate(found: list[Outcome]) -> str:
    caught = sum(outcome.caught for outcome in found)
    return f"{caught} of {len(found)} ({caught / len(found):.1%})" if found else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--each", type=int, default=4, help="mutants of each kind in each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    found = [outcome for path in args.models for outcome in outcomes(path, args.each, args.seed)]
    print(f"all that change any bit: {rate(found)}")
    found = [outcome for outcome in found if not outcome.same_function]
    for mutation in MUTATIONS:
        print(f"{mutation.__name__}: {rate([o for o in found if o.mutation == mutation.__name__])}")
    print(f"all that change the function: {rate(found)}")
    print(f"of these, only the values change: {rate([o for o in found if o.effect < math.inf])}")
    print(f"of these, by more than {ROUNDING:g}: {rate([o for o in found if ROUNDING < o.effect < math.inf])}")


if __name__ == "__main__":
    main()
