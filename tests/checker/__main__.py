"""Check the rules on fresh seeds. In the folder `tests`: python -m checker --minutes 20"""

import random
import sys
import time
from collections import Counter
from itertools import islice

import click
from checker.example import examples, parse
from checker.judge import Trial, report
from checker.variations import variants

BATCH = 60  # variants of one example in a row


@click.command()
@click.argument("rules", nargs=-1, type=click.Choice(sorted(examples())), metavar="[RULE]...")
@click.option("--minutes", default=1.0, help="How long to go on.")
@click.option("--seed", default=lambda: random.randrange(1 << 30), type=int, help="By default, a fresh one.")
@click.option("--file", type=click.File(), help="Check the examples in this file as they are, such as printed faults.")
def main(rules, minutes, seed, file):
    """Vary the examples of these rules, or of all, and print each variant that shapeopt gets wrong."""
    chosen = [example for rule in rules or examples() for example in examples()[rule]]
    cases = ((each, each.model()) for each in parse(file.read())) if file else _until(minutes, chosen, seed)
    counts = Counter()
    for example, model in cases:
        trial = Trial(example, model)
        if fault := trial.fault():
            print(report(trial, fault), flush=True)
        counts.update(models=1, fired=example.rule in trial.fired, faults=bool(fault))
    print("# seed {}: {models} models, {fired} fired their rule, {faults} faults".format(seed, **counts))
    sys.exit(counts["faults"] > 0)


def _until(minutes, chosen, seed):
    end, rng = time.monotonic() + 60 * minutes, random.Random(seed)
    while True:
        for example in rng.sample(chosen, len(chosen)):
            yield from islice(variants(example, rng.getrandbits(32), most_at_once=3), BATCH)
            if time.monotonic() > end:
                return


main()
