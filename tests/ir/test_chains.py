"""Random chains of data movement give numpy's elements as Views, as every spelling, and as optimized models."""

import numpy as np
import pytest
from helpers import Rewrite, run
from ir.chains import accepted, concrete, random_chain, run_steps, to_onnx
from ir.sizes import m, n, p, seeded
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from shapeopt.ir import generate, steps
from shapeopt.schedule.summary import figures

TRADES_BYTES_FOR_SPEED = "split_slow_transpose"


def walk(view, x, at):
    """The View's definition, with every address checked."""
    shape = concrete(view.shape, at)
    assert concrete([view.extent], at) == (x.size,)
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    addresses = np.array(concrete([view.offset], at))
    for length, stride in (concrete(sub, at) for sub in view.subs):
        addresses = np.add.outer(addresses, stride * np.arange(length))
    assert addresses.min() >= 0
    return x.ravel()[addresses].reshape(shape)


def composed(links):
    """Each start of the chain that is one View. Lift makes none of a tensor that is always empty."""
    view = links[0].step.view
    for count, link in enumerate(links, 1):
        if 0 in link.step.shape or (view := view.then(link.step.view) if count > 1 else view) is None:
            return
        yield view, links[:count]


@seeded(200)
def test_views(rng):
    if links := random_chain(rng):
        for view, start in composed(links):
            for at, x, expected in accepted(start):
                np.testing.assert_array_equal(walk(view, x, at), expected, strict=True)
                if view.is_static:
                    np.testing.assert_array_equal(view.apply(x), expected, strict=True)
                if view.is_permutation:
                    np.testing.assert_array_equal(
                        walk(view.inverse(start[0].step.source), expected, at), x, strict=True
                    )


@seeded(200)
def test_every_spelling(rng):
    if links := random_chain(rng):
        for view, start in composed(links):
            source, known = start[0].step.source, tuple(link.step for link in start)
            for at, x, expected in accepted(start):
                for spelling in generate.spellings(view, source):
                    np.testing.assert_array_equal(run_steps(spelling, x, at), expected, str(spelling), strict=True)
            best = generate.cheapest(view, source, steps.Dialect(13, allowzero=False), known)
            assert steps.moved(best) <= steps.moved(known)


def is_literal(link, at):
    """Whether a computed size of 0 in a Reshape means 0, as the optimizer may assume, and a -1 has one meaning."""
    if link.operator != "Reshape":
        return True
    source, target, entries = concrete(link.step.source, at), concrete(link.step.target, at), link.operands["shape"]
    zeros = [axis for axis, size in enumerate(target) if size == 0 and entries[axis] != -1]
    return not zeros or (-1 not in entries and all(source[axis : axis + 1] == (0,) for axis in zeros))


def is_accepted(model, x, expected):
    """onnxruntime's own optimizations make some Reshapes fail on empty tensors."""
    np.testing.assert_array_equal(run(model, {"x": x})[0], expected, strict=True)
    try:
        run(model, {"x": x}, optimized=True)
    except (Fail, RuntimeException):
        return False
    return True


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("opset", [9, 11, 13, 18])
@seeded(30)
def test_optimized_models(opset, target, rng):
    if links := random_chain(rng, opset):
        model = to_onnx(links, opset)
        cases = [(x, expected) for at, x, expected in accepted(links) if all(is_literal(link, at) for link in links)]
        if feeds := [{"x": x} for x, expected in cases if is_accepted(model, x, expected)]:
            rewrite = Rewrite(model, feeds=feeds, tolerance=0, target=target)
            if TRADES_BYTES_FOR_SPEED in rewrite.fired:
                rewrite = Rewrite(model, feeds=feeds, tolerance=0, target=target, skip=[TRADES_BYTES_FOR_SPEED])
            assert figures(rewrite.result.after).bytes_moved <= figures(rewrite.result.before).bytes_moved


@pytest.mark.parametrize(
    ("source", "target", "operand"),
    [
        ((n, 4, p), (n, 2 * p, 2), (-1, 2 * p, 2)),
        ((n, 4, m), (n, 2 * m, 2), (n, 2 * m, 2)),
        ((n, m, 4), (n, m, 2, 2), (0, 0, 2, 2)),
    ],
)
def test_no_computed_size_stands_alone_beside_one_that_may_be_zero(source, target, operand):
    assert steps.Reshape(source, target).operand == operand


def test_expand_adds_leading_axes_without_a_reshape():
    view = steps.Tile((n, m), (3, 3)).view.reshape((9 * n * m,))
    spelling = generate.cheapest(view, (n, 1, m), steps.Dialect(13, allowzero=False))
    assert [step.operator for step in spelling] == ["Expand", "Reshape"]
