"""A rule's test is a few lines of ONNX text in, the expected operators out, and both run in onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import other_runtimes
import pytest
from onnx import helper, numpy_helper

from shapeopt import pipeline
from shapeopt.formats.reading.load import load
from shapeopt.formats.walk import all_nodes
from shapeopt.pipeline.requested import prepared
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.verification.comparing.compare import compare
from shapeopt.verification.comparing.tolerance import Tolerance

import onnxruntime as ort  # isort: skip (after shapeopt, which turns its telemetry off)

IS_OLD = tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24)  # as on the lowest versions; see conftest.py


def parse(text, opset=18, domains=(), **weights):
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run(model, feed, optimized=False):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def random_feed(model, sizes):
    """`sizes` gives each named size. Integers are 0 or 1, so that they can index."""
    rng, feed = np.random.default_rng(1), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes[size.dim_param] if size.dim_param else size.dim_value for size in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feed[value.name] = np.asarray(
            rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape), dtype
        )
    return feed


def assert_agree(expected, actual, tolerance=1e-4):
    """As verification judges: the tolerance is a share of each element plus the typical one, not of the largest."""
    assert not (fault := compare(list(expected), list(actual), Tolerance(tolerance)).fault), fault


def rewrite(model, options, pick=None):
    """`pick` takes the place of `--tune`'s clock: given a rule and its alternatives at a site, it names one or None."""
    if not pick:
        return pipeline.rewrite(model, options)
    choices = pipeline.rewrite(model, options, picks={}).choices.items()
    picks = {key: name for key, each in choices if (name := pick(each.rule, each.alternatives))}
    return pipeline.rewrite(model, options, picks=picks)


class Rewrite:
    """Optimizes a model, and asserts that the result is valid, agrees with it, and is left alone by a second run.

    It must also agree in OpenVINO and OpenCV, wherever the model does.
    """

    def __init__(self, model, sizes=None, feeds=None, tolerance=1e-4, stable=True, picks=None, flaky=False, **options):
        """`picks` names an alternative, or several, for some rules. Each site that has one takes it, as if tuned.

        `flaky` says that another runtime fails on either model now and then, so that a fault must show twice.
        """
        self.original = parse(model) if isinstance(model, str) else model
        options = RewriteOptions(**options)
        reference, _ = prepared(load(self.original), options)

        def pick(rule, alternatives):
            return next((name for name in reversed(alternatives) if name in np.atleast_1d(picks.get(rule, []))), None)

        self.result = rewrite(reference, options, pick if picks else None)
        self.model = self.result.model.to_proto()
        self.ops = [node.op_type for node in all_nodes(self.model.graph) if node.op_type != "Constant"]
        self.fired = {firing.rule for firing in self.result.trace.firings}
        self.refusals = {refusal.rule: refusal.reason for refusal in self.result.trace.refusals.values()}
        assert not self.result.trace.caps
        reference = reference.to_proto()
        if feeds is None:
            names = sorted({d.dim_param for v in reference.graph.input for d in v.type.tensor_type.shape.dim} - {""})
            default = [dict(zip(names, range(2, 99))), dict.fromkeys(names, 1)] if names else [{}]
            feeds = [random_feed(reference, each) for each in sizes or default]
        if IS_OLD:
            feeds = _usable_on_old_runtime(reference, feeds, tolerance, options)
        if _is_valid(self.original):
            onnx.checker.check_model(self.model, full_check=True)
        for feed in feeds:
            expected = run(reference, feed)
            for optimized in (False, True):
                assert_agree(expected, run(self.model, feed, optimized), tolerance)
        if feeds and not (picks or options.contrib or self.result.is_unchanged):
            case = reference, self.model, feeds[0], run(reference, feeds[0]), 10 * tolerance
            assert not (faults := other_runtimes.faults(*case)) or (flaky and not other_runtimes.faults(*case)), faults
        if stable:
            again = pipeline.rewrite(load(self.model), options)
            second = again.model.to_proto()
            assert again.is_unchanged and second == self.model, "\n".join(
                map(onnx.printer.to_text, (self.model, second))
            )


def _usable_on_old_runtime(original, feeds, tolerance, options):
    """It crashes on some empty tensors. The test is skipped if it gets the original itself wrong."""
    if options.contrib:
        pytest.skip("onnxruntime's own operators have changed since")
    feeds = [feed for feed in feeds if all(map(np.size, feed.values()))]
    try:
        for feed in feeds:
            assert_agree(run(original, feed), run(original, feed, optimized=True), tolerance)
    except Exception:
        pytest.skip("this onnxruntime does not run the original, or not alike with its optimizations")
    return feeds


def _is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True
