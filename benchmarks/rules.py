"""What each rule of the `cpu` target gains: the time without the rule over the time with it.

python benchmarks/rules.py FOLDER ... [--enough 1.05]   on the models NAME.onnx that it fires on, fed NAME.0.npz
python benchmarks/rules.py                              on its examples, at small, usual and very large sizes

Where only `--deploy` or `--tune` takes a rule, all its sites in a model are taken. To time another onnxruntime, run
this in an environment that has it.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from latency import latencies
from rule_examples import SCALES, Feed, freed_examples

from shapeopt import pipeline
from shapeopt.formats.model import Model
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.registry import RULES
from shapeopt.rewrite.target import TARGETS, Target

TARGET_RULES = [
    rule.name for rule in RULES.values() if rule.target is not Target and issubclass(TARGETS["cpu"], rule.target)
]
Pair = Callable[[], tuple[pipeline.Rewritten, pipeline.Rewritten]]  # the model without a rule, and with it


def pairs(model: Model, options: RewriteOptions) -> Iterator[tuple[str, Pair]]:
    default = pipeline.rewrite(model, options)

    def skipped(rule: str) -> tuple[pipeline.Rewritten, pipeline.Rewritten]:
        return pipeline.rewrite(model, replace(options, skip=[rule])), default

    def picked(picks: dict[str, str]) -> tuple[pipeline.Rewritten, pipeline.Rewritten]:
        return default, pipeline.rewrite(model, options, picks=picks)

    fired = {firing.rule for firing in default.trace.firings}
    for rule in (name for name in TARGET_RULES if RULES[name].contrib == options.contrib):
        sites = {key: each for key, each in default.choices.items() if each.rule == rule and each.for_clock}
        if rule in fired:
            yield rule, partial(skipped, rule)
        elif sites:
            yield rule, partial(picked, {key: each.for_clock[0] for key, each in sites.items()})


def gain(pair: tuple[pipeline.Rewritten, ...], feed: Feed, args: argparse.Namespace) -> float:
    without, with_it = (result.model.to_proto().SerializeToString() for result in pair)
    times = latencies({"without": without, "with": with_it}, feed, args.seconds, blocked=not args.without_nchwc)
    return times["without"] / times["with"]


def on_models(wanted: list[str], args: argparse.Namespace) -> None:
    gains: dict[str, dict[str, float]] = defaultdict(dict)
    untimed: dict[str, list[str]] = defaultdict(list)
    paths = (path for folder in args.folders for path in folder.glob("*.onnx"))
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        for rule, pair in pairs(load(path), RewriteOptions(contrib=args.contrib)):
            if max(gains[rule].values(), default=0) >= args.enough:
                untimed[rule].append(path.stem)
            elif rule in wanted:
                gains[rule][path.stem] = gain(pair(), dict(np.load(path.with_suffix(".0.npz"))), args)
    print("| Rule | Gains | Also fires on |\n|---|---|---|")
    for rule in sorted(wanted, key=lambda rule: -max(gains[rule].values(), default=0)):
        timed = (f"{name} {ratio:.2f}" for name, ratio in sorted(gains[rule].items(), key=lambda item: -item[1]))
        print(f"| `{rule}` | {', '.join(timed)} | {', '.join(untimed[rule])} |")


def on_examples(wanted: list[str], args: argparse.Namespace) -> None:
    """The rule decides at the guessed size, and the model then runs at others."""
    print(f"| Rule | Free size | {' | '.join(SCALES)} |\n|---|---|{'--:|' * len(SCALES)}")
    for rule in wanted:
        for inputs, model, feeds in freed_examples(rule):
            results = [pipeline.rewrite(load(model), RewriteOptions(skip=skip)) for skip in ([rule], [])]
            if any(firing.rule == rule for firing in results[1].trace.firings):
                gains = (f"{gain(tuple(results), feed, args):.2f}" if feed else "" for feed in feeds())
                print(f"| `{rule}` | `{inputs}` | {' | '.join(gains)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--rule", action="append", choices=TARGET_RULES, metavar="NAME", help="time only this rule")
    parser.add_argument("--enough", type=float, default=np.inf, help="stop timing a rule once it has gained this much")
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each figure")
    parser.add_argument("--without-nchwc", action="store_true", help="turn onnxruntime's blocked layout off")
    parser.add_argument("--contrib", action="store_true", help="time the rules of --contrib instead")
    args = parser.parse_args()
    wanted = args.rule or [name for name in TARGET_RULES if RULES[name].contrib == args.contrib]
    (on_models if args.folders else on_examples)(wanted, args)


if __name__ == "__main__":
    main()
