"""The work on sizes grows with the model, however deeply they nest. It is counted in terms, not in seconds."""

import random

import pytest
from helpers import Rewrite, rand
from ir.sizes import m, n, p
from passes.building import END, Builder

from shapeopt.ir import dim
from shapeopt.ir.dim import Symbol
from shapeopt.ir.implied import ImpliedSizes

TERMS_PER_NODE = 20_000


def forget():
    for function in vars(dim).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture
def allow(monkeypatch):
    """Fails the test as soon as more terms are written than it allows, so that it cannot hang."""
    left, polynomial = [0], dim.polynomial

    def counted(parts):
        parts = list(parts)
        left[0] -= len(parts)
        assert left[0] >= 0, "too much work on sizes"
        return polynomial(parts)

    def start(terms):
        forget()
        left[0] = terms
        monkeypatch.setattr(dim, "polynomial", counted)

    return start


def image(rank, opset=18):
    b = Builder(opset)
    return b, b.input([1, 1, *"DHW"[:rank]])


def conv(b, x, rank, stride=1):
    return b("Conv", x, rand(1, 1, *[3] * rank), pads=[1] * 2 * rank, strides=[stride] * rank)


def random_step(rng, b, x, rank):
    axes, each = list(range(2, 2 + rank)), lambda value: [value] * rank
    match rng.randrange(7):
        case 0 | 1:
            kernel, ceil_mode = rng.choice((2, 3)), rng.randrange(2)
            return b(
                "MaxPool", x, kernel_shape=each(kernel), strides=each(2), ceil_mode=ceil_mode, pads=each(kernel - 2) * 2
            )
        case 2:
            return conv(b, x, rank, stride=2)
        case 3:
            return b("Pad", x, [0, 0, *each(rng.randint(1, 3))] * 2)
        case 4:
            padded = b("Pad", x, [0, 0, *each(2)] * 2)
            return b(
                "Slice",
                padded,
                each(rng.choice((1, -9))),
                each(rng.choice((-1, 40, END))),
                axes,
                each(rng.randint(1, 2)),
            )
        case 5:
            return b("Concat", x, b("Slice", x, [0], [rng.randint(2, 9)], axes[-1:]), axis=-1)
    return b("Reshape", b("Relu", b("Flatten", x, axis=2)), b("Shape", x))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_nests_of_pools_pads_and_crops(allow, rank, seed):
    rng, (b, x) = random.Random(seed), image(rank)
    for _ in range(24):
        x = random_step(rng, b, x, rank)
    allow(TERMS_PER_NODE * len(b.nodes))
    Rewrite(b.model(x), sizes=[{"D": 37, "H": 12, "W": 9}, {"D": 4, "H": 5, "W": 6}])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_deep_u_net(allow, rank):
    (b, x), skips = image(rank), []
    for _ in range(5):
        skips.append(x := conv(b, x, rank))
        x = b("MaxPool", x, kernel_shape=[2] * rank, strides=[2] * rank)
    for skip in reversed(skips):
        x = conv(b, b("Add", b("Resize", x, "", [1.0, 1, *[2] * rank]), skip), rank)
    allow(TERMS_PER_NODE * len(b.nodes))
    Rewrite(b.model(x), sizes=[dict.fromkeys("DHW", 32)])


@pytest.mark.parametrize("reduction", ["ReduceProd", "ReduceMax"])
def test_a_reduction_of_many_sizes(allow, reduction):
    b = Builder()
    sizes = b("Concat", *(b("Shape", b.input([f"N{index}"])) for index in range(30)), axis=0)
    y = b(reduction, b("Add", sizes, [1]))
    allow(TERMS_PER_NODE * len(b.nodes))
    Rewrite(b.model(y), sizes=[{f"N{index}": index % 2 for index in range(30)}])


def test_a_broadcast_of_many_sizes_in_an_opset_without_where(allow):
    b = Builder(opset=8)
    y = b("Shape", b("Sum", *(b.input([f"N{index}"]) for index in range(24))))
    allow(TERMS_PER_NODE * len(b.nodes))
    sizes = [{f"N{index}": size if index == 7 else 1 for index in range(24)} for size in (0, 3)]
    Rewrite(b.model(y), sizes=sizes)


def test_many_sums_multiplied_out(allow):
    b = Builder()
    x = b.input([f"N{axis}" for axis in range(8)])
    for axis in range(8):
        x = b("Pad", x, b("Concat", *[b("Shape", b.input([f"P{axis}"]))] * 2, axis=0), "", [axis])
        x = b("Pad", x, [1, 0], "", [axis])
    y = b("Flatten", x)
    allow(TERMS_PER_NODE * len(b.nodes))
    Rewrite(b.model(y), sizes=[{f"{name}{axis}": int(name == "N") for name in "NP" for axis in range(8)}])


def test_definitions_that_build_on_one_another(allow):
    implied = ImpliedSizes()
    sizes = [implied.size(index, "n") for index in range(40)]
    allow(100_000)
    for index in reversed(range(2, 40)):
        implied.equal(sizes[index], sizes[index - 1] + sizes[index - 2])
    assert implied.size(39, "n") == 39088169 * sizes[0] + 63245986 * sizes[1]


def test_halving_again_and_again_stays_short():
    size = p
    for _ in range(10):
        size = dim.truncdiv(size - 2, 2) + 1
    assert size is dim.maximum(p // 1024, 1)


def test_a_product_of_clamped_sizes_is_positive():
    sizes = [dim.symbol(Symbol(index, name)) // 4 for index, name in enumerate("dhw")]
    assert dim.at_most(8, 8 * dim.product(dim.maximum(size, 1) for size in sizes))
    assert not dim.at_most(1, sizes[0] * dim.product(dim.maximum(size, 1) for size in sizes[1:]))


def test_an_answer_does_not_depend_on_earlier_questions(monkeypatch):
    monkeypatch.setattr(dim, "PROOF_EFFORT", 20)
    gaps = [dim.product(dim.maximum(size // 2, 1) for size in (n, m, p)[:count]) - 1 for count in (1, 2, 3)]
    answers = []
    for order in (gaps, gaps[::-1]):
        forget()
        answers.append({gap: dim.at_most(0, gap) for gap in order})
    forget()
    assert answers[0] == answers[1] and set(answers[0].values()) == {True, False}
