"""The examples in the docs run, their links hold, and they name every flag."""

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
NAMES = "api", "ci", "commands", "editing", "files", "migrating", "report", "schedule"
PAGES = {name: (DOCS / f"{name}.md").read_text(encoding="utf-8") for name in NAMES}
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
EXAMPLES = [
    pytest.param(*example, id=f"{name}-{index}")
    for name, text in PAGES.items()
    for index, example in enumerate(BLOCK.findall(text))
]
MODEL = """g (float[batch, 3, 224, 224] image) => (float[batch, 3, 1, 1] y) {
    same = Identity (image)
    features = GlobalMaxPool (same)
    y = Tanh (features)
}"""


@pytest.fixture
def run(command, monkeypatch):
    def run(language, code):
        if language == "python":
            exec(code, {})
            return
        lines = re.findall(r"^(?:\$ | *- run: )?shapeopt (.*)", code, re.MULTILINE)
        assert lines
        for line in lines:
            words = [path for word in shlex.split(line) for path in glob.glob(word) or [word]]  # noqa: PTH207
            with monkeypatch.context() as patch:
                if re.search("--max-slowdown|--bench", line):  # no test depends on a clock
                    patch.setattr(timing, "benchmark", lambda *_, **__: [])
                assert command(shlex.join(words))[::2] == (0, "")

    monkeypatch.setitem(shapeopt.bench.__kwdefaults__, "seconds", 0)
    return run


def save_models(folder, text):
    for name in ("model.onnx", "models/a.onnx", "models/b.onnx"):
        saved(named(parse(text)), folder / name)


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(run, folder, language, code):
    save_models(folder, MODEL)
    run(language, code)


def test_the_guide_from_top_to_bottom(run, folder):
    save_models(folder, MODEL.replace("224, 224", "height, width").replace("image", "images"))
    for example in BLOCK.findall((DOCS / "guide.md").read_text(encoding="utf-8")):
        run(*example)


def test_every_flag_is_documented():
    params = [param for each in program.commands.values() for param in each.params if isinstance(param, click.Option)]
    documented = set(re.findall(r"`(--?[\w-]+)", "".join(PAGES.values())))
    assert {flag for param in params for flag in param.opts + param.secondary_opts} <= documented
