"""What is said of a benchmark whose figures the tests choose."""

from dataclasses import replace
from html.parser import HTMLParser

import pytest

import shapeopt
from shapeopt.runtime.benchmark import Benchmark, Estimate, Layer, LayerChange, Limit, Step, Timing

HOSTILE = '"><img src=x>\x1b[2J'
CONV = Layer(["/a/Conv", "/b/Conv"], "Conv", ["float[1,8]", "float[8,8]"], ["float[1,8]"], 6, 10**9, 5, False)
SORT = Layer([HOSTILE], "TopK", ["int64[9]"], ["int64[9]"], 4, 0, 0.1, True)
IDLE = [Step("optimize", "shapeopt optimize m", "no faster", None, "")]


def one(limit=5.0, advice=IDLE):
    timing = Timing(Estimate(10, 9, 11), 9, {"Conv": 6}, {"cpu": 3}, 20.0, 10**6, [CONV, SORT])
    timing = replace(timing, limit=Limit(limit, "multiplications", 10**9, 2e11, 10**6, 1e10))
    return Benchmark("cpu", {"x": [1, 8]}, [timing], None, advice=advice)


def two():
    changes = [LayerChange([HOSTILE], ["float[9]"], ["TopK"], ["ArgMax"], 14, 4), LayerChange(["c"], [], [], [], 6, 6)]
    (after,) = one().timings
    before = replace(after, milliseconds=Estimate(20, 19, 21), load_milliseconds=300.0)
    return replace(one(), timings=[before, after], speedup=Estimate(2, 1.9, 2.1), layer_changes=changes)


def lines(subject):
    return [" ".join(line.split()) for line in shapeopt.as_text(subject).splitlines()]


def test_a_layer_has_its_time_need_and_threads():
    assert "6.00 60% 1.2 1 G 2 Conv /a/Conv [1,8] [8,8] -> [1,8]" in lines(one())
    assert r'4.00 40% 40 1 TopK, one thread "><img src=x>\x1b[2J int64[9] -> int64[9]' in lines(one())
    assert "It takes 2.0 times its limit on this machine, which is 5.00 ms: 1 G multiplications at 200 G/s." in lines(
        one()
    )


@pytest.mark.parametrize(
    ("found", "line"),
    [
        (one(limit=9), "Nothing: it is at the limit."),
        (one(), "Nothing that shapeopt can do. Most time is lost in TopK"),
    ],
)
def test_nothing_helps_is_said_only_if_all_was_tried(found, line):
    assert lines(found)[-2].startswith(line)
    untried = replace(found, advice=[*IDLE, Step("--deploy", "", "out of time", None, "")])
    assert not any(each.startswith("Nothing") for each in lines(untried))


def test_the_advice_is_the_cheapest_step_and_the_best():
    steps = [Step(name, f"run {name}", "faster", gain, name * (gain > 2)) for name, gain in zip("abc", (2, 4, 5))]
    assert lines(one(advice=steps))[-3:] == [
        "2.00x as fast, 5.00 ms: run a",
        "5.00x as fast, 2.00 ms: run c",
        "but b; c",
    ]


def test_a_provider_without_layers_says_so():
    found = Benchmark("wasm", {}, [Timing(Estimate(1, 1, 1), 9, {}, {})], None)
    assert lines(found)[-1] == "The time of each layer is measured only with --provider cpu."
    assert "Time by layer" not in shapeopt.as_html([found])


def test_two_models_show_where_the_time_went():
    assert r'14.0 4.00 -10.0 1 TopK -> ArgMax "><img src=x>\x1b[2J [9]' in lines(two())
    assert lines(shapeopt.Report(status="optimized", benchmarks=[two()]))[-2:] == [
        "speedup on cpu: 2.00x (1.90 to 2.10) at x[1,8]",
        "latency 20.0 -> 10.0 ms, load time 300 -> 20.0 ms",
    ]


@pytest.mark.parametrize("subject", [two(), shapeopt.Report(benchmarks=[two()])])
def test_the_chart_draws_both_models_to_one_scale(subject):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(shapeopt.as_html([subject]))
    assert "img" not in dict(tags)
    shares = [attributes["style"] for _, attributes in tags if "ms" in attributes.get("title", "")]
    assert shares == [f"--share: {share:.4f}" for share in (0.7, 0.3, 0.2, 0.3)]
