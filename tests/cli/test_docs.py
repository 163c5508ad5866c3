"""The examples in the docs run, and the docs name every flag."""

import glob
import re
import shlex
from pathlib import Path

import click
import pytest
from api.models import named, saved
from helpers import parse
from shapeopt_cli.commands import program

import shapeopt
from shapeopt.runtime import timing

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text() for name in ("api", "ci", "commands", "files", "migrating", "report")}
EXAMPLES = [
    pytest.param(*example, id=f"{name}-{index}")
    for name, text in PAGES.items()
    for index, example in enumerate(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL))
]
MODEL = """g (float[batch, 3, 224, 224] image) => (float[batch, 3, 1, 1] y) {
    same = Identity (image)
    features = GlobalMaxPool (same)
    y = Tanh (features)
}"""


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(command, folder, monkeypatch, language, code):
    for name in ("model.onnx", "models/a.onnx", "models/b.onnx"):
        saved(named(parse(MODEL)), folder / name)
    monkeypatch.setitem(shapeopt.bench.__kwdefaults__, "seconds", 0)
    if re.search("max.slowdown", code):  # no test depends on a clock
        monkeypatch.setattr(timing, "benchmark", lambda *_, **__: [])
    if language == "python":
        exec(code, {})
        return
    lines = re.findall(r"^(?: *- (?:run: )?)?shapeopt (.*)", code, re.MULTILINE)
    assert lines
    for line in lines:
        words = [path for word in shlex.split(line) for path in glob.glob(word) or [word]]  # noqa: PTH207
        assert command(shlex.join(words))[::2] == (0, "")


def test_every_flag_is_documented():
    params = [param for each in program.commands.values() for param in each.params if isinstance(param, click.Option)]
    documented = set(re.findall(r"`(--?[\w-]+)", "".join(PAGES.values())))
    assert {flag for param in params for flag in param.opts + param.secondary_opts} <= documented
