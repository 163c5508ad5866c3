"""Every rule is right on its examples and on their variants. docs/checking-rules.md says what to do if this fails."""

from itertools import islice

import other_runtimes
import pytest
from checker.example import FOLDER, examples, parse
from checker.judge import Trial, report
from checker.places import broken_promises
from checker.variations import VARIATIONS, variants

import shapeopt

VARIANTS = len(VARIATIONS)  # so that each that applies has its turn
FIXED_FAULTS = parse((FOLDER.parent / "fixed_faults.txt").read_text(encoding="utf-8"))
EXAMPLES = [pytest.param(example, id=rule) for rule, some in examples().items() for example in some]


@pytest.fixture
def runtimes(onnxruntime_web):
    return [*other_runtimes.INSTALLED, "wasm"]


def test_each_rule_has_an_example_and_each_example_a_rule():
    assert {rule.name for rule in shapeopt.rules()} == examples().keys()


@pytest.mark.recent_runtime
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_fires_its_rule(example):
    trial = Trial(example, example.model())
    assert not (fault := trial.fault()), report(trial, fault)
    assert example.rule in trial.fired
    assert trial.expected, "onnxruntime does not run the example"


@pytest.mark.recent_runtime
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_variants_of_an_example_stay_the_same_model(example):
    cases = islice(variants(example, seed=0, most_at_once=2), VARIANTS)
    trials = (Trial(variant, model) for variant, model in cases)
    if reports := [report(trial, fault) for trial in trials if (fault := trial.fault())]:
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.mark.recent_runtime
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_keeps_the_promises(example, runtimes):
    if reports := [report(trial, fault) for trial, fault in broken_promises(example, runtimes)]:
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.mark.recent_runtime
@pytest.mark.parametrize("example", FIXED_FAULTS, ids=lambda example: example.rule)
def test_a_fault_stays_fixed(example):
    trial = Trial(example, example.model())
    assert not (fault := trial.fault()), report(trial, fault)
    assert trial.expected, "onnxruntime does not run the example"
