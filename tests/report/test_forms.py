import json
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from api.models import cluttered, layers, plant, wrong_third_tanh
from markdown_it import MarkdownIt
from passes.building import model

import shapeopt
from shapeopt.report.data import Figures
from shapeopt.report.wording import size

HOSTILE = "</p><img src=x>[a](b) *c* `d` |e| &amp; [red]\x1b[2J\n# f\u202e"
SPELLED = r"</p><img src=x>[a](b) *c* `d` |e| &amp; [red]\x1b[2J\n# f\u202e"
EVERYTHING = ["rewrites", "why", "kernels", "uops"]


@pytest.fixture
def hostile():
    model = cluttered()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "<img src=y>"
    for node in model.graph.node:
        node.name = HOSTILE
    report = shapeopt.inspect(model, show=EVERYTHING)
    report.model, report.before.operators[HOSTILE] = HOSTILE, 1
    return report


@pytest.fixture
def plain():
    before, after = (
        Figures(1200, {}, 5_000_000, 35, 2 * 10**9, 999, 40),
        Figures(300, {}, 5_001_000, 30, 10**9, 1998, 30),
    )
    return shapeopt.Report(
        "a.onnx", "b.onnx", "cpu", "optimized", before=before, after=after, rules={"fold_sizes": 900}
    )


def test_the_summary_as_text(plain):
    assert shapeopt.as_text(plain).splitlines() == [
        "a.onnx -> b.onnx: optimized (target cpu)",
        "                     before  after  change",
        "  nodes               1,200    300    -75%",
        "  kernels                40     30    -25%",
        "  activation memory   999 B   2 kB   +100%",
        "  file size            5 MB   5 MB",
        "900 rewrites: fold_sizes 900",
        "not verified",
        "to measure the speedup, optimize with --bench",
    ]
    assert re.sub(r"\x1b\[\d+m", "", shapeopt.as_text(plain, color=True)) == shapeopt.as_text(plain)


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (1234, "1.23 kB"), (999_600, "1 MB"), (32 * 10**8, "3.2 GB")])
def test_sizes_have_three_digits(count, text):
    assert size(count) == text


def test_names_stay_text_in_a_terminal(hostile):
    text = shapeopt.as_text(hostile)
    assert f"at {SPELLED}" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_names_stay_text_in_color(hostile):
    hostile.hints.append("[bold red]:smile: [/] [link=https://example.com]x")
    painted = shapeopt.as_text(hostile, color=True)
    assert "\x1b[1m" in painted
    assert re.sub(r"\x1b\[\d+m", "", painted) == shapeopt.as_text(hostile)


def test_names_stay_text_in_markdown(hostile):
    tokens = MarkdownIt("commonmark").enable("table").parse(shapeopt.as_markdown(hostile))
    spans = [span for token in tokens for span in token.children or ()]
    assert {span.type for span in spans} == {"text"}
    assert SPELLED in [span.content for span in spans]  # a whole cell


def test_the_docs_name_every_key_of_the_json(monkeypatch):
    def keys(value):
        if isinstance(value, list):
            return set().union(*map(keys, value))
        fields = getattr(value, "__dict__", {})
        return set(fields).union(*map(keys, fields.values()))

    plant(monkeypatch, wrong_third_tanh)
    reports = [shapeopt.try_optimize(layers(3), strict=strict).report for strict in (True, False)]
    reports.append(shapeopt.inspect(cluttered(), show=EVERYTHING, exact=True))
    contents = {
        "models": reports,
        "benchmarks": shapeopt.bench(layers(1), layers(1), seconds=0),
        "rules": shapeopt.rules(),
    }
    document = json.loads(shapeopt.as_json(**contents))
    assert (document["schema_version"], document["models"][0]["blame"]["rule"]) == (1, "wrong_third_tanh")
    documented = re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/report.md").read_text())
    assert keys(list(contents.values())).union(document) <= set(documented)


MEASURE = """<iframe src="report.html" width="1200" height="900" onload="
    const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
    const box = element => element.getBoundingClientRect(), [before, after] = all('.rewrite figure').map(box);
    document.body.textContent = encodeURIComponent(JSON.stringify({
        title: all('h1')[0].innerText,
        foreign: all('img, script, link, a').length,
        beside: before.top == after.top && before.right <= after.left,
        drawn: all('.rewrite .before .operator text:not(.type)').map(text => text.textContent),
        fits: all('svg text').every(text => box(text).width <= box(text.parentNode.firstChild).width),
        bars: all('.bar i').slice(0, 2).map(bar => box(bar).width),
        scrolls: page.documentElement.scrollWidth > 1200,
    }))"></iframe>"""


def test_the_page_in_a_browser(hostile, chromium, tmp_path):
    (tmp_path / "report.html").write_text(shapeopt.as_html([hostile]), encoding="utf-8")
    (tmp_path / "measure.html").write_text(MEASURE)
    command = [*chromium, "--allow-file-access-from-files", "--dump-dom", (tmp_path / "measure.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    page = json.loads(unquote(re.search("<body>(.*)</body>", dom)[1]))
    nodes_before, nodes_after = page.pop("bars")
    assert nodes_after / nodes_before == pytest.approx(0.5, abs=0.01)
    assert page.pop("drawn")[:2] == ["Transpose", "Transpose"]
    title = f"{SPELLED}: optimized (target cpu)"
    assert page == {"title": title, "foreign": 0, "beside": True, "fits": True, "scrolls": False}


@pytest.mark.parametrize(
    ("operator", "target", "is_said"), [("Mish", "cpu", True), ("Mish", "portable", False), ("Sin", "cpu", False)]
)
def test_a_result_for_the_cpus_kernels_names_the_target_portable(operator, target, is_said):
    original = model("float[8, 4096] x", f"a = Identity(x); y = {operator}(a)")
    report = shapeopt.optimize(original, target=target, verify=False).report
    assert ("phones want --target portable" in shapeopt.as_text(report)) == is_said
