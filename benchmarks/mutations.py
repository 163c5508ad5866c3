#!/usr/bin/env python3
"""Plant one fault at a time in each model, and count how many of them verification catches.

    python benchmarks/mutations.py MODEL.onnx ... [--each 4] [--seed 0]

Verification gets no flags. Whether a fault changes the function is judged apart from it: the mutant and the
original run without optimizations on the feeds MODEL.*.npz, or else on feeds of another seed, and any
difference of a single bit counts. Its effect is the largest error as a share of that output's largest value.
"""

import argparse
import copy
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from shapeopt.formats.load import load
from shapeopt.formats.model import Model
from shapeopt.ir.tensor import Array, Tensor
from shapeopt.runtime.baseline import establish
from shapeopt.runtime.dataflow import Dataflow
from shapeopt.runtime.rig import Result, Rig
from shapeopt.runtime.session import Engine, Refused, Values
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.verify import Verifier

ROUNDING = 1e-5  # correct optimizers move float32 outputs by up to this much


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


MUTATIONS: list[Callable[[Site], bool]] = [permutation, axis, pad, constant, frozen_size]


@dataclass(frozen=True)
class Outcome:
    mutation: str
    effect: float
    """Infinite if the mutant does not run, or gives another shape or another discrete value."""
    caught: bool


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


def outcomes(path: Path, each: int, seed: int) -> Iterator[Outcome]:
    model, settings = load(path), VerifySettings()
    original, verifier = Rig.of(model, path), Verifier(model, settings, path)
    judge = VerifySettings(input_data=sorted(path.parent.glob(f"{path.stem}.*.npz")), seed=1)
    feeds = [trial.feed for trial in establish(original, Engine(), judge).trials]
    expected = original.run(Engine(), settings, feeds).results
    shapes = {node.output[0]: node.output[0] for node in model.proto.graph.node if node.op_type == "Shape"}
    (sizes,) = original.watching(shapes).run(Engine(), settings, feeds[:1]).results
    assert not isinstance(sizes, Refused)
    for mutation, node, mutant in mutants(model, sizes, each, random.Random(f"{seed}{path.stem}")):
        with Rig.of(mutant, None).on_disk() as file:
            actual = Rig.of(mutant, file).run(Engine(), settings, feeds).results
            if size := max(map(effect, expected, actual)):
                caught = bool(verifier.check(mutant, file).mismatch)
                if not caught:
                    print(f"{path.stem}: missed {mutation} in {node.op_type} '{node.name}', effect {size:.1e}")
                yield Outcome(mutation, size, caught)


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
    for mutation in MUTATIONS:
        print(f"{mutation.__name__}: {rate([o for o in found if o.mutation == mutation.__name__])}")
    print(f"all that change the function: {rate(found)}")
    print(f"of these, only the values change: {rate([o for o in found if o.effect < math.inf])}")
    print(f"of these, by more than {ROUNDING:g}: {rate([o for o in found if ROUNDING < o.effect < math.inf])}")


if __name__ == "__main__":
    main()
