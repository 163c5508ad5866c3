"""Choices files that 0.2.0 wrote must still find their sites.

`stored/` has a model and its choices file for each kind of site. Never write these files again: users have theirs.
A file's name is the rule, then `contrib` and the target where the run needs them.
"""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from helpers import rand
from onnx import helper, numpy_helper

import shapeopt
from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.rewrite.removed import REMOVED
from shapeopt.tuning import choices_file

STORED = Path(__file__).with_name("stored")


def stored_model(name):
    """Its inputs that are named `weight...` become constants."""
    model = onnx.parser.parse_model((STORED / f"{name}.onnxtxt").read_text())
    for seed, value in enumerate([value for value in model.graph.input if value.name.startswith("weight")]):
        tensor = value.type.tensor_type
        values = np.abs(rand(*(size.dim_value for size in tensor.shape.dim), seed=seed))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(dtype), value.name))
        model.graph.input.remove(value)
    return model


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("*.json")))
def test_a_stored_file_finds_its_sites_and_its_picks_are_taken(name):
    rule, *flags = name.split(".")
    options = {"contrib": "contrib" in flags, "target": next((flag for flag in flags if flag != "contrib"), "cpu")}
    model, file = stored_model(name), STORED / f"{name}.json"
    stored = choices_file.read(file)
    choices = pipeline.rewrite(
        load(model), RewriteOptions(test_shapes=stored.shapes, **options), picks=stored.picks
    ).choices
    assert {key: choice.picked for key, choice in choices.items()}.items() >= stored.picks.items()

    report = shapeopt.inspect(model, choices=file, **options)
    assert not any("found no site" in hint for hint in report.hints)
    assert (rule in report.rules) == (set(stored.picks.values()) != {"unchanged"})


def test_a_rule_that_is_gone_may_still_be_skipped():
    assert REMOVED.isdisjoint(rule.name for rule in shapeopt.rules())
    assert shapeopt.inspect(stored_model("elu_from_exp"), skip=sorted(REMOVED)).rules.keys() == {"elu_from_exp"}


def test_a_pick_for_a_rule_that_is_gone_spares_the_others(tmp_path):
    contents = json.loads((STORED / "winograd_convolution.json").read_text())
    contents["picks"]["a_deleted_rule: Relu(float32[1, 8]) -> float32[1, 8]"] = "unchanged"
    (file := tmp_path / "choices.json").write_text(json.dumps(contents))
    report = shapeopt.inspect(stored_model("winograd_convolution"), choices=file)
    assert report.tuning.changed == 1 and "winograd_convolution" in report.rules
