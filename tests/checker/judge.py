"""Optimize an example with verification off, and say whether the result is the same model.

What "the same" leaves free is in docs/architecture.md, and each freedom is named where it is granted.
"""

import copy
import re
import traceback
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import other_runtimes
from checker.feeds import feeds
from checker.noise import is_noise, noisy_outputs
from helpers import rewrite

import shapeopt
from shapeopt.formats.reading.load import load
from shapeopt.rewrite.options import RewriteOptions
from shapeopt.verification.comparing.compare import compare, peak
from shapeopt.verification.comparing.tolerance import Tolerance

RUNTIME = "onnxruntime"
RTOL = {"float16": 2e-2, "float32": 2e-5, "float64": 1e-10}
NUDGE = {"float16": 1e-3, "float32": 4e-6, "float64": 1e-11}  # about what regrouping a long sum does to each term
INEXACT = {rule.name for rule in shapeopt.rules() if not rule.exact}


class Trial:
    def __init__(self, example, model):
        self.example, self.original = example, model
        self.fired, self.keeps_promise = set(), True

    @cached_property
    def result(self):
        def pick(rule, alternatives):
            others = alternatives[1:]  # the first leaves the site as it is
            return others[(self.example.tuned - 1) % len(others)] if others and rule == self.example.rule else None

        done = rewrite(load(self.original), RewriteOptions(**self.example.options), self.example.tuned and pick)
        self.fired = {firing.rule for firing in done.trace.firings}
        self.keeps_promise = not any(choice.picked in choice.for_clock for choice in done.choices.values())
        if done.is_unchanged:
            return self.original
        onnx.checker.check_model(result := done.model.to_proto(), full_check=True)
        return result

    def fault(self):
        """What is wrong with the result, or None."""
        try:
            if self.result is self.original:
                return None
        except Exception:
            is_owed = any(self._is_valid(self.feeds[name]) for name in self.expected)
            return traceback.format_exc(-2) if is_owed else None
        result = self.result.SerializeToString()
        for name, expected in self.expected.items():
            feed = self.feeds[name]
            if (fault := self._difference(feed, expected, self._run(result, feed))) and self._is_promised(feed):
                return f"on {name}, {fault}"
        return None

    @cached_property
    def feeds(self):
        return feeds(self.example)

    @cached_property
    def expected(self):
        """The original's outputs for each feed that it accepts."""
        original = self.original.SerializeToString()
        results = {name: self._run(original, feed) for name, feed in self.feeds.items()}
        runs = {name: outputs for name, outputs in results.items() if not isinstance(outputs, str)}
        # onnxruntime also runs some models that ONNX rules out, such as a PRelu whose slopes widen it.
        ranks = [len(value.type.tensor_type.shape.dim) for value in self.original.graph.output]
        return {name: outputs for name, outputs in runs.items() if list(map(np.ndim, outputs)) == ranks}

    @property
    def tolerance(self):
        return Tolerance(max(RTOL[self._precision], self.example.tolerance))

    def _run(self, model, feed):
        return other_runtimes.run(RUNTIME, model, feed, self.example.outputs)

    def _difference(self, feed, expected, actual):
        if isinstance(actual, str):
            return f"the result fails where the original runs: {actual}"
        noisy, tolerance = None, self.tolerance
        for i, name in enumerate(self.example.outputs):
            if compare(expected[i], actual[i], tolerance).fault:
                noisy = noisy or list(noisy_outputs(self.original, feed, NUDGE[self._precision]))
                excused = self._excused(name, expected[i], actual[i], [each[i] for each in noisy])
                if fault := compare(*self._scaled(expected[i], excused), tolerance).fault:
                    return f"{name} {fault}"
        return None

    def _scaled(self, expected, actual):
        """An inexact kernel errs by a share of its large results too, which `compare` would take for a mask's."""
        is_large = self.example.tolerance and (scale := peak(expected) / 100) > 1
        return (expected / scale, actual / scale) if is_large else (expected, actual)

    def _is_promised(self, feed):
        """A window's spatial sizes are at least 1."""
        windows = (each for model in (self.original, self.result) for each in _operands(model, feed, "Conv|Pool"))
        return not any(0 in image.shape[2:] for _, (image, *_) in windows) and self._is_valid(feed)

    def _is_valid(self, feed):
        """Whether the sizes agree as ONNX says, those of the operands of a Concat too."""
        if any(_disagree(*each) for each in _operands(self.original, feed, "Concat$")):
            return False
        inputs = [replace(each, shape=feed[each.name].shape) for each in self.example.inputs]
        return replace(self.example, inputs=inputs).valid_model() is not None

    @cached_property
    def _precision(self):
        """The narrowest float that the example computes in."""
        named = re.findall(r"float16|float32|float\b", str(self.example).lower())
        if "float16" in named:
            return "float16"
        return "float64" if self.example.T == "float64" and not named else "float32"

    def _excused(self, name, expected, actual, noisy):
        """`actual`, but with the original's elements wherever it is free to differ."""
        noisy = [each for each in noisy if each.shape == expected.shape]
        if (expected.dtype, expected.shape) != (actual.dtype, actual.shape) or not noisy:
            return actual
        is_free = is_noise(expected, actual, noisy)
        if not self.fired.isdisjoint(INEXACT):  # a regrouped product may give an infinity where the original gave NaN
            is_inverse = any(node.op == "Div" and name in node.outputs for node in self.example.nodes)
            is_free |= np.isnan(expected) & (np.isinf(actual) | (is_inverse & (actual == 0)))
        return np.where(is_free, expected, actual)


def _operands(model, feed, op_types):
    """Each node whose operator matches that pattern, with the values that it reads."""
    for position, node in enumerate(model.graph.node):
        if re.search(op_types, node.op_type):
            before, names = copy.deepcopy(model), list(dict.fromkeys(filter(None, node.input)))
            del before.graph.node[position:], before.graph.output[:]
            before.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
            if not isinstance(values := other_runtimes.run(RUNTIME, before.SerializeToString(), feed, names), str):
                yield node, values


def _disagree(concat, parts):
    """onnxruntime lets an empty operand differ in its other sizes."""
    return len({tuple(np.delete(part.shape, concat.attribute[0].i)) for part in parts}) > 1


def report(trial, fault):
    """A text that can be pasted among the examples, or given to `python -m checker --file`."""
    lines = [*fault.splitlines(), f"fired: {', '.join(sorted(trial.fired))}"]
    return "".join(f"# {line}\n" for line in lines) + f"{trial.example}\n"
