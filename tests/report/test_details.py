import re

import pytest
from api.models import layers, named, plant
from helpers import parse

import shapeopt
from shapeopt.ir.ops import Op
from shapeopt.ir.uop import Declined
from shapeopt.report.data import Box, Movement, NearMiss

TENSOR = 4 * 8 * 4  # bytes


def drop_tanh(u):
    return u.src[0]


def tanh_layers():
    body = " ".join(f"x{n} = Tanh (c{n - 1})  c{n} = Cos (x{n})" for n in (1, 2, 3))
    return named(parse(f"g (float[4, 8] c0) => (float[4, 8] c3) {{ {body} }}"))


def shy(u):
    raise Declined("it is shy")


def test_repeated_layers_are_one_entry(monkeypatch):
    plant(monkeypatch, drop_tanh)
    (effect,) = shapeopt.inspect(tanh_layers(), only_rules="drop_t").rewrites
    (rewrite,) = effect.rewrites
    assert (effect.rule, effect.count, effect.bytes_saved) == ("drop_tanh", 3, 3 * 2 * TENSOR)
    assert rewrite.nodes == [["/net/x1"], ["/net/x2"], ["/net/x3"]]
    assert rewrite.before == [Box("input", "float32[4, 8]", []), Box("Tanh", "float32[4, 8]", [0])]
    assert rewrite.after == [Box("input", "float32[4, 8]", [])]


def test_rules_are_ordered_by_the_bytes_that_they_save(monkeypatch):
    plant(monkeypatch, drop_tanh)
    savings = [effect.bytes_saved for effect in shapeopt.inspect(layers(3)).rewrites]
    assert savings == sorted(savings, reverse=True)
    assert sum(savings) == 9 * 2 * TENSOR


@pytest.mark.parametrize(("pattern", "count"), [("x2", 1), ("/net/x[12]", 2), ("/net/*", 3), ("nowhere", 0)])
def test_nodes_are_chosen_by_text_or_glob(monkeypatch, pattern, count):
    plant(monkeypatch, drop_tanh)
    report = shapeopt.inspect(tanh_layers(), only_rules="drop_tanh", only_nodes=pattern)
    assert sum(effect.count for effect in report.rewrites) == count


def test_a_near_miss_is_told_once_though_its_sources_changed(monkeypatch):
    plant(monkeypatch, shy)
    report = shapeopt.inspect(layers(2), only_rules="shy")
    assert report.near_misses == [NearMiss("shy", "it is shy", ["/net/x1", "/net/x2"])]


def test_a_near_miss_goes_with_its_node(monkeypatch):
    def replace_first(u):
        return u.src[0].apply(Op.SIGMOID) if u.name == "x1" else None

    plant(monkeypatch, replace_first)
    plant(monkeypatch, shy)
    assert shapeopt.inspect(layers(2), only_rules="shy").near_misses == [NearMiss("shy", "it is shy", ["/net/x2"])]


def test_the_copies_that_remain_are_listed():
    (copy,) = shapeopt.inspect(named(parse("g (float[4, 8] x) => (float[8, 4] y) { y = Transpose (x) }"))).movement
    reason = "between an input and an output"
    assert copy == Movement("Transpose", "float32[4, 8]", "float32[8, 4]", reason, 1, 2 * TENSOR, ["/net/y"])


@pytest.mark.parametrize(
    ("settings", "kernels"),
    [({}, [["Tanh"]] * 2), ({"kernel_policy": "fused"}, [["Tanh"] * 2]), ({"fuse_level": 0}, [["Tanh"]] * 2)],
)
def test_kernels_follow_the_policy(settings, kernels):
    report = shapeopt.inspect(layers(2), show=["kernels", "uops"], **settings)
    assert [kernel.operators for kernel in report.kernels] == kernels
    assert report.uops.count("Tanh") == 2
    assert report.rewrites is None


@pytest.mark.parametrize(
    "settings", [{"show": "nope"}, {"only_rules": "nope"}, {"show": "kernels", "kernel_policy": "nope"}]
)
def test_an_unknown_name_is_refused(settings):
    with pytest.raises(shapeopt.BadInput, match="'nope'"):
        shapeopt.inspect(layers(1), **settings)


def test_a_long_size_is_given_as_its_typical_value():
    name = "a_name_that_is_too_long_to_print"
    model = parse(f"g (float[n, {name}] x) => (float[{name}, n] y) {{ y = Transpose (x) }}")
    assert re.fullmatch(r"float32\[n, ~\d+\]", shapeopt.inspect(model).movement[0].source)
