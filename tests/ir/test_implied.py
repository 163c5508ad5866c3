"""What ImpliedSizes learns from true statements about sizes is true."""

from ir.sizes import evaluate, seeded

from shapeopt.ir import dim
from shapeopt.ir.implied import ImpliedSizes

FORMS = [
    lambda a, b, k: a,
    lambda a, b, k: a + k,
    lambda a, b, k: k * a,
    lambda a, b, k: a + b,
    lambda a, b, k: a - b,
    lambda a, b, k: a * b,
    lambda a, b, k: a * b + a,
    lambda a, b, k: (a + 1) // k,
    lambda a, b, k: a // (b + 1) - k,
    lambda a, b, k: dim.minimum(a, k),
    lambda a, b, k: dim.minimum(a, b) * a,
    lambda a, b, k: dim.maximum(a - k, 0),
]


def lift(implied, names="abcd"):
    """Start over, and meet the sizes one after another."""
    implied.start_over()
    sizes = []
    for name in names:
        sizes.append(implied.size(name, name))
        implied.now += 1
    return sizes


def random_size(rng, truth):
    """A function of the sizes, and its true value."""
    form, i, j, k = rng.choice(FORMS), rng.randrange(4), rng.randrange(4), rng.randint(2, 4)
    if rng.randrange(6) == 0 and (truth[i] == truth[j] or 1 in (truth[i], truth[j])):
        return lambda sizes: dim.broadcast(sizes[i], sizes[j]), dim.broadcast(truth[i], truth[j])
    return lambda sizes: form(sizes[i], sizes[j], k), form(truth[i], truth[j], k)


def random_statement(rng, truth):
    (left, x), (right, y), kind = random_size(rng, truth), random_size(rng, truth), rng.randrange(4)
    if kind == 0:
        return lambda implied, sizes: implied.at_least(left(sizes), x)
    if kind == 1 and x >= 0 and y > 0 and x % y == 0:
        return lambda implied, sizes: implied.equal(implied.quotient(left(sizes), right(sizes)), x // y)
    return lambda implied, sizes: implied.equal(left(sizes), right(sizes) + (x - y))


@seeded(200)
def test_the_true_sizes_satisfy_all_that_is_learned(rng):
    truth = [rng.choice((0, 1, 1, 2, 3, 4, 6, 12)) for _ in range(4)]
    statements = [random_statement(rng, truth) for _ in range(rng.randint(1, 5))]
    implied = ImpliedSizes()
    for _ in range(4):
        sizes = lift(implied)
        for index, size in enumerate(sizes):
            bound = {symbol: truth[symbol.serial] for symbol in dim.symbols(size)}
            assert evaluate(size, bound) == truth[index], (sizes, truth)
            assert all(symbol.low <= value and symbol.serial <= index for symbol, value in bound.items()), (
                sizes,
                truth,
            )
        for statement in statements:
            statement(implied, sizes)


def test_the_newer_size_is_defined_by_the_older():
    implied = ImpliedSizes()
    a, b, c = lift(implied, "abc")
    implied.equal(2 * a + 1, b)
    implied.equal(3 * c, 12)
    assert implied.learned
    assert lift(implied, "abc") == [a, 2 * a + 1, 4]
    assert not implied.learned


def test_a_lower_bound_reaches_the_symbols():
    implied = ImpliedSizes()
    a, b, c = lift(implied, "abc")
    implied.at_least((a - 3) // 2 + 1, 1)
    implied.at_least(b * c, 5)
    assert [dim.low(size) for size in lift(implied, "abc")] == [3, 1, 1]


def test_nothing_is_learned_inside_a_body():
    implied = ImpliedSizes()
    a, b = lift(implied, "ab")
    implied.listening = False
    implied.equal(a, b)
    implied.at_least(a, 2)
    half = implied.quotient(a, 2)
    implied.listening = True
    implied.equal(half, 3)
    assert not implied.learned and lift(implied, "ab") == [a, b]


def test_an_exact_quotient_does_not_make_an_earlier_division_exact():
    """Every other element, reshaped to [-1, 2]: one row comes from 3 elements as well as from 4."""
    implied = ImpliedSizes()
    (a,) = lift(implied, "a")
    implied.equal(implied.quotient((a + 1) // 2, 2), 1)
    assert lift(implied, "a") == [a]
    implied.equal(implied.quotient(a, 2), 3)
    assert lift(implied, "a") == [6]


def test_a_size_may_be_all_that_it_broadcasts_to():
    implied = ImpliedSizes()
    a, b = lift(implied, "ab")
    with implied.in_branch("then"):
        implied.equal(dim.broadcast(a, b) // a, 1)
        assert dim.broadcast(*lift(implied, "ab")) == lift(implied, "ab")[0]
    assert lift(implied, "ab") == [a, b]
    implied.equal(dim.broadcast(a, b) // a, 2)
    assert dim.broadcast(*lift(implied, "ab")) not in lift(implied, "ab")
