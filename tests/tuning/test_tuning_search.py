"""The search, on a made-up machine whose times are exact. tests/api/test_tune.py has the real clock."""

import pytest
from helpers import parse

from shapeopt.formats.reading.load import load
from shapeopt.runtime.session import Refused
from shapeopt.tuning.search import Search
from shapeopt.tuning.trials import OpenChoice, Trial, TrialRunner
from shapeopt.tuning.usage import Neighbourhood, Usage, total_seconds


def chain(length):
    nodes = "  ".join(f"t{index + 1} = Relu(t{index})" for index in range(length))
    return Neighbourhood(load(parse(f"g (float[1] t0) => (float[1] t{length}) {{ {nodes} }}")))


class MadeUp(TrialRunner):
    """Each layer has its alternatives' seconds and bytes. A `fast` one pays `toll` for each neighbour that is not."""

    def __init__(self, layers, toll=0.0, most_trials=99, drift=1.0, sees_kernels=True):
        self.layers, self.toll, self.most_trials, self.drift = layers, toll, most_trials, drift
        self.layout, self.trials, self.sees_kernels = chain(len(layers) + 1), 0, sees_kernels

    def has_time_for(self, trials):
        return self.trials + trials <= self.most_trials

    def keep_only(self, *trials):
        pass

    def measure(self, picks):
        slowness, self.trials = self.drift**self.trials, self.trials + 1
        names = [picks.get(str(index), "plain") for index in range(len(self.layers))]
        sites, usages = {}, {f"node {len(names)}": Usage(0, {"last": [10 * slowness]})}
        for index, (layer, name) in enumerate(zip(self.layers, names)):
            if layer[name] is None:
                raise Refused("no kernel")
            (seconds, nbytes), place = layer[name], f"node {index}"
            tolls = sum(other != "fast" for other in names[max(index - 1, 0) : index + 2]) * (name == "fast")
            usages[place] = Usage(nbytes, {name: [seconds * slowness], "toll": [self.toll * slowness] * tolls})
            share = layer["plain"][0] / 100
            sites[str(index)] = OpenChoice("rule", "plain", name, list(layer), list(layer)[1:], 1, [place], share)
        return Trial(picks, sites, usages, total_seconds(usages), 0, None)


def searched(runner, extra_bytes=1000):
    search = Search(runner, runner.measure({}), extra_bytes, lambda _: None)
    search.run()
    return [site.picked for site in search.best.sites.values()], search


def layer(plain=10, **others):
    return {"plain": (plain, 0)} | {name: (v, 0) if isinstance(v, int) else v for name, v in others.items()}


@pytest.mark.parametrize("drift", [1, 1.3, 0.7])
def test_each_site_gets_its_own_winner_in_few_trials_however_the_machine_drifts(drift):
    runner = MadeUp([layer(a=5, b=7), layer(a=20, b=4), layer(a=30, b=40)] * 10, drift=drift)
    runner.layers.append(layer(200))
    assert searched(runner)[0] == ["a", "b", "plain"] * 10 + ["plain"] and runner.trials <= 5


def test_a_chain_is_found_although_no_layer_gains_alone():
    assert searched(MadeUp([layer(), *[layer(fast=6)] * 6, layer()], toll=5))[0] == ["plain", *["fast"] * 6, "plain"]


def test_a_slow_layer_joins_a_chain_that_it_would_break():
    layers = [layer(fast=3), layer(fast=11), layer(fast=3), layer(fast=40)]
    assert searched(MadeUp(layers, toll=2))[0] == ["fast", "fast", "fast", "plain"]


@pytest.mark.parametrize(
    ("extra_bytes", "expected"),
    [(0, "plain plain plain"), (100, "plain a plain"), (350, "b a plain"), (500, "a a plain"), (1400, "a a a")],
)
def test_memory_goes_where_it_gains_most(extra_bytes, expected):
    layers = [layer(a=(2, 400), b=(5, 200)), layer(a=(4, 100)), layer(a=(3, 900))]
    assert searched(MadeUp(layers), extra_bytes)[0] == expected.split()


def test_sites_that_take_no_time_are_not_tried():
    runner = MadeUp([layer(10_000), layer(5, a=1), layer(5, a=1)])
    assert searched(runner)[0] == ["plain"] * 3 and runner.trials == 1


def test_an_alternative_that_cannot_run_is_left():
    assert searched(MadeUp([layer(a=None, b=5)]))[0] == ["b"]


def test_without_a_view_of_the_kernels_the_costliest_site_is_tried_first():
    picked, search = searched(MadeUp([layer(10, a=5), layer(50, a=40)], most_trials=2, sees_kernels=False))
    assert picked == ["plain", "a"] and search.ran_out
    assert searched(MadeUp([layer(10, a=5), layer(50, a=60)], sees_kernels=False))[0] == ["a", "plain"]
