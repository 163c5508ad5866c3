"""Find a fault that is large inside a model, but too small at its outputs to be told from rounding by its size.

An inner tensor that differs proves nothing: a tool may keep a name on another value and make up for it later, or the
rest of the model may cancel the change. It is a fault only if it explains the error that the outputs do have.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from shapeopt.ir.tensor import Array
from shapeopt.runtime.dataflow import MOVES, Dataflow
from shapeopt.runtime.runnable import Runnable, probe_label
from shapeopt.runtime.session import Refused, Values
from shapeopt.verification.comparing.compare import MOST_NOISE, compare, magnitudes
from shapeopt.verification.comparing.probes import is_shared
from shapeopt.verification.comparing.tolerance import Tolerance
from shapeopt.verification.excuses import decisions
from shapeopt.verification.excuses.reference import Reference

_SUMS = {"Add", "Sum"}
_NORMS = {"GroupNormalization", "InstanceNormalization", "LayerNormalization"}
_FAR = 10  # times a tensor's tolerance
_GAINS = (2.5, 2.25, 2, 1.75, 1.5, 1.25)  # each rounds anew, so a few outputs do not match them all by chance


def places(original: Dataflow, candidate: Dataflow) -> list[str]:
    """Tensors of both models whose errors the next node may damp: branches that join, and what is normalized."""

    def damped(node: NodeProto) -> Sequence[str]:
        if node.op_type in _SUMS and original.varying.issuperset(node.input):
            return node.input
        if node.op_type == "Softmax":
            return [*unmasked(node.input[0]), node.input[0]]
        return node.input[:1] if node.op_type in _NORMS else ()

    def unmasked(scores: str) -> Sequence[str]:
        """Beside the large values of a mask, an error looks small."""
        while (node := original.maker.get(scores)) and node.op_type in MOVES:
            scores = node.input[0]
        return node.input if node and node.op_type in _SUMS else ()

    names = dict.fromkeys(name for node in original.graph.node for name in damped(node))
    return [name for name in names if is_shared(original, candidate, name)]


def changed_weights(original: Dataflow, candidate: Dataflow) -> list[str]:
    """Dequantized constants that are stored otherwise. One unit of a bias is far below any tolerance of its sum."""

    def stored(flow: Dataflow) -> dict[str, NodeProto]:
        return {node.output[0]: node for node in flow.graph.node if flow.is_quantized_weight(node.output[0])}

    def same(old: str, new: str) -> bool:
        a, b = original.constant(old), candidate.constant(new)
        return a is b or (a is not None and b is not None and np.array_equal(a.array(), b.array()))

    before, after = stored(original), stored(candidate)
    return [name for name in before if name in after and not all(map(same, before[name].input, after[name].input))]


def suspects(reference: Reference, candidate: Runnable, names: Sequence[str]) -> list[str]:
    """Those of `names` that are far from the original's, on the reference's one feed. Raises Refused."""
    if not names:
        return []
    want = reference.digests(names)
    got = candidate.digests(reference.home, reference.settings, reference.feeds[0], names)

    def is_far(name: str) -> bool:
        if name not in want or name not in got or want[name].shape != got[name].shape:
            return False
        return bool(compare(want[name].sums, got[name].sums, _far(reference, name)).fault)

    return list(filter(is_far, names))


def fault(reference: Reference, candidate: Runnable, names: Sequence[str]) -> str:
    """How one of `names` differs, if they explain the candidate's error on the reference's one feed."""
    if not names:
        return ""
    home, settings, feeds = reference.home, reference.settings, reference.feeds
    (want,) = reference.runnable.probing(names).run(home, settings, feeds).results
    (got,) = candidate.probing(names).run(home, settings, feeds).results
    if isinstance(want, Refused) or isinstance(got, Refused):
        return ""
    with suppress(Refused), np.errstate(all="ignore"):
        # The later ones may only echo the first, too faintly to be measured well.
        for causes in dict.fromkeys([tuple(names[:1]), tuple(names)]):
            if label := _explained(reference, causes, want, got):
                own = Reference(reference.runnable.probing(causes), feeds, settings, home, reference.pins)
                found = own.fault(0, got, home, MOST_NOISE)
                return found and f"{found}, which shows faintly in {label}"
    return ""


def _far(reference: Reference, name: str) -> Tolerance:
    tolerance = reference.tolerances.of([name])
    return replace(tolerance, rtol=_FAR * tolerance.rtol)


def _explained(reference: Reference, names: Sequence[str], want: Values, got: Values) -> str:
    """A result whose error is mostly what the original makes of the candidate's values of `names`."""
    labels = (label for label in reversed(list(reference.runnable.watched)) if label in want)
    errors = {label: error for label in labels if (error := _change(want[label], got.get(label))).any()}
    own = {name: want[probe_label(name)] for name in names}
    changes = {name: _coarse_change(own[name], got[probe_label(name)], _far(reference, name)) for name in names}

    def pushed(gain: float) -> Values:
        moved = {name: np.asarray(own[name] + gain * changes[name], own[name].dtype) for name in names}
        return decisions.with_pins(reference.feeds[0], moved)

    runnable = decisions.pinned(reference.runnable, names, pushed(0))
    with runnable.session(reference.home, reference.settings) as session:
        for gain in _GAINS:  # pushed both ways, the original's rounding is none of that in either model's result
            down, up = (runnable.labelled(session.run(pushed(sign * gain))) for sign in (-1, 1))
            errors = {
                label: error
                for label, error in errors.items()
                if np.linalg.norm(error - _change(down[label], up[label]) / (2 * gain)) < np.linalg.norm(error) / 2
            }
            if not errors:
                break
    return next(iter(errors), "")


def _coarse_change(old: Array, new: Array, far: Tolerance) -> Array:
    """In steps above any rounding. Else the rounding on top of a harmless change would explain the error."""
    step = far.rtol / 2 * magnitudes(np.nan_to_num(old.astype(np.float64), posinf=0, neginf=0))
    return np.nan_to_num(np.round(_change(old, new) / step) * step, posinf=0, neginf=0)


def _change(old: object, new: object) -> Array:
    """`new - old` where these are finite floats of one shape, and else 0."""
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.dtype.kind == "f" and old.shape == new.shape:
        return np.nan_to_num(new.astype(np.float64) - old, posinf=0, neginf=0)
    return np.zeros(())
