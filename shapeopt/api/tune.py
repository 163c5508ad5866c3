"""Time the choices whose gain depends on the machine, instead of guessing."""

import time
from collections import Counter
from dataclasses import replace

from shapeopt import pipeline
from shapeopt.api.options import Options, Progress
from shapeopt.formats.model import Model
from shapeopt.formats.wiring import same_model
from shapeopt.report.data import Report
from shapeopt.rewrite.registry import RULES
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.timing import benchmark

# The other stages only remove work.
COSTED_STAGES = ("layout", "specialize", "lower", "fuse")
LEAST_GAIN = 1.01
LONGEST_TIMING = 3.0


def tuned(reference: Model, options: Options, report: Report, progress: Progress) -> Options:
    """`options`, skipping each rule without which the result is surely faster."""
    deadline = time.monotonic() + options.tune_seconds
    settings = replace(options.part(VerifySettings), providers=options.providers[:1])
    best = pipeline.rewrite(reference, options)
    fired = Counter(firing.rule for firing in best.trace.firings if RULES[firing.rule].stage in COSTED_STAGES)
    untried, slowest = [rule for rule, _ in fired.most_common()], 0.0
    while untried and (start := time.monotonic()) + slowest < deadline:
        seconds = min(LONGEST_TIMING, (deadline - start) / len(untried) / 2)
        progress(f"tuning: without {(rule := untried.pop(0))}")
        without = replace(options, skip=(*options.skip, rule))
        rival = pipeline.rewrite(reference, without)
        if not same_model(best.model, rival.model):
            (timed,) = benchmark([(best.model, None), (rival.model, None)], settings, seconds=seconds)
            if timed.speedup and timed.speedup.low > 1 and timed.speedup.value > LEAST_GAIN:
                best, options = rival, without
                report.hints.append(f"tuning found --skip {rule} {timed.speedup.value:.2f}x as fast here")
        slowest = max(slowest, time.monotonic() - start)
    if untried:
        report.hints.append(f"--tune-seconds ran out before these were tried: {', '.join(untried)}")
    return options
