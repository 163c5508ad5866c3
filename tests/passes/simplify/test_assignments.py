import numpy as np
import pytest
from helpers import Rewrite
from passes.building import END, Builder
from passes.cases import fires, stays, table

ROWS = "float[2, 3] x, float[2, 3] z"
INTO_ZEROS = "e = Expand($0.0, $[5, 3]); y = ScatterND(e, i, z)"

test_assignments = table(
    fires("assign_by_joining", ROWS, "a = ScatterND(x, i, z); y = Abs(a)", "Abs", weights={"i": [[0], [1]]}),
    fires("assign_by_joining", ROWS, 'y = ScatterND<reduction = "add">(x, i, z)', "Add", weights={"i": [[0], [1]]}),
    fires("assign_by_joining", ROWS, INTO_ZEROS, "Pad", weights={"i": [[-3], [-2]]}),
    fires("assign_by_joining", ROWS, "a = ScatterElements<axis = 1>(x, i, z); y = Abs(a)", "Abs",
          weights={"i": [[0, 1, 2]] * 2}),
    stays("assign_by_joining", ROWS, "y = ScatterND(x, i, z)", weights={"i": [[1], [0]]}),
    stays("assign_by_joining", ROWS, 'y = ScatterND<reduction = "add">(x, i, z)', weights={"i": [[1], [1]]}),
    stays("assign_by_joining", ROWS, INTO_ZEROS, weights={"i": [[-1], [0]]}),
    # One copy of a large tensor is quicker than its Slices and their Concat.
    stays("assign_by_joining", "float[64, 512] x, float[1, 512] z", "y = ScatterND(x, i, z)", weights={"i": [[5]]}),
)  # fmt: skip


def positions(build, x, axis, cut):
    size = build("Gather", build("Shape", x), axis)
    return build("Slice", build("Range", 0, size, 1), [cut.start], [cut.stop], [0], [cut.step])


def sliced(build, x, cuts):
    starts, ends, steps = zip(*((cut.start, cut.stop, cut.step) for cut in cuts.values()))
    return build("Slice", x, starts, ends, list(cuts), steps)


def assign_at_grid(build, x, cuts, updates):
    """As TorchScript exports it."""
    shape, whole = build("Shape", updates), slice(0, END, 1)
    ranges = (positions(build, x, axis, cuts.get(axis, whole)) for axis in range(3))
    lines = (build("Reshape", each, [-1, *[1] * (2 - axis)]) for axis, each in enumerate(ranges))
    grid = build("Concat", *(build("Unsqueeze", build("Expand", line, shape), [-1]) for line in lines), axis=-1)
    return build("ScatterND", x, grid, updates)


def assign_axis_by_axis(build, x, cuts, updates):
    """As dynamo exports it."""
    (axis, cut), *rest = cuts.items()
    if rest:
        updates = assign_axis_by_axis(build, sliced(build, x, {axis: cut}), dict(rest), updates)
    perm = [axis if each == 0 else 0 if each == axis else each for each in range(3)]
    x_first, updates_first = (build("Transpose", each, perm=perm) for each in (x, updates))
    index = build("Unsqueeze", positions(build, x, axis, cut), [-1])
    return build("Transpose", build("ScatterND", x_first, index, updates_first), perm=perm)


def shifted_model(assign, frames):
    build = Builder()
    x = build.input([frames, 8, 64])
    out = build("ConstantOfShape", build("Shape", x))
    early, late, every = slice(0, -1, 1), slice(1, END, 1), slice(0, END, 1)
    for to, start, channels in ((early, late, (0, 2)), (late, early, (2, 4)), (every, every, (4, 8))):
        part = {1: slice(*channels, 1)}
        out = assign(build, out, {0: to} | part, sliced(build, x, {0: start} | part))
    return build.model(out)


@pytest.mark.parametrize("assign", [assign_at_grid, assign_axis_by_axis])
def test_a_temporal_shift_is_two_pads_and_a_concat(assign):
    done = Rewrite(shifted_model(assign, 6), target="portable")
    assert sorted(done.ops) == ["Concat", "Pad", "Pad", "Slice", "Slice", "Slice"]
    assert done.model.ByteSize() < 2000


@pytest.mark.parametrize("assign", [assign_at_grid, assign_axis_by_axis])
def test_a_shift_of_any_number_of_frames(assign):
    done = Rewrite(shifted_model(assign, "T"), [{"T": 5}, {"T": 2}, {"T": 1}], target="portable")
    assert "assign_by_joining" in done.fired


@pytest.mark.parametrize("seed", range(16))
def test_random_chains(seed):
    """The slices overlap and step, and later ones read what earlier ones wrote."""
    rng, build = np.random.default_rng(seed), Builder()
    x = build.input(["N" if seed % 4 > 1 else 4, 6, 12])
    out = build("ConstantOfShape", build("Shape", x)) if seed % 3 else build("Abs", x)
    for turn in range(3):
        cuts = {}
        for axis in sorted(rng.choice([1, 2], rng.integers(1, 3), replace=False).tolist()):
            start = int(rng.integers(3))
            cuts[axis] = slice(start, int(rng.choice([start + 1, start + 3, -1, END])), int(rng.choice([1, 1, 1, 2])))
        updates = build("Add", sliced(build, [x, out][rng.integers(2)], cuts), turn + 1.0)
        out = [assign_at_grid, assign_axis_by_axis][seed % 2](build, out, cuts, updates)
    done = Rewrite(build.model(out), [{"N": 3}, {"N": 1}], target="portable")
    assert "assign_by_joining" in done.fired
