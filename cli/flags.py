"""The flags that set `shapeopt.Options`, by topic. Each is stored under the name of its field."""

from collections.abc import Callable, Mapping
from typing import Any

import click

import shapeopt

from . import terminal, values


class Flag(click.Option):
    """`--help-all` lists it under its topic."""

    def __init__(self, *names: str, topic: str, **settings: Any) -> None:
        super().__init__(names, **settings)
        self.topic = topic


def printing(text: Callable[[click.Context], str]) -> Callable[[click.Context, click.Parameter, bool], None]:
    """The callback of a flag that prints and exits. click's own would report a full disk as a bug."""

    def callback(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
        if is_given and not ctx.resilient_parsing:
            terminal.show(text(ctx))
            ctx.exit()

    return callback


class Command(click.Command):
    """If it names its `usual` flags, `--help` shows only those, and `--help-all` shows every flag by topic."""

    def __init__(self, *arguments: Any, usual: str = "", **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._usual = {*usual.split(), "--help", "--help-all"} if usual else set()
        if usual:
            flag = click.help_option(
                "--help-all", callback=printing(self._whole_help), help="Show every flag and exit."
            )
            flag(self)

    def get_help_option(self, ctx: click.Context) -> click.Option | None:
        if option := super().get_help_option(ctx):
            option.callback = printing(click.Context.get_help)
        return option

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        is_short = self._usual and not ctx.meta.get("whole_help")
        topics: dict[str, list[tuple[str, str]]] = {"Options": []}
        for param in self.get_params(ctx):
            if (record := param.get_help_record(ctx)) and not (is_short and self._usual.isdisjoint(param.opts)):
                topic = param.topic if isinstance(param, Flag) and not is_short else "Options"
                topics.setdefault(topic, []).append(record)
        for topic, records in topics.items():
            with formatter.section(topic):
                formatter.write_dl(records)

    def _whole_help(self, ctx: click.Context) -> str:
        ctx.meta["whole_help"] = True
        return self.get_help(ctx)


def chosen(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for the API. It has the defaults, so flags that were not given are left out."""
    keywords = {name: value for name, value in given.items() if value is not None and value != ()}
    if keywords.pop("no_split", False):
        keywords["skip"] = (*keywords.get("skip", ()), "split_reduction")
    pairs = ("input_shapes", "dims", "test_shapes", "input_ranges", "provider_options")
    return keywords | {name: dict(keywords[name]) for name in pairs if name in keywords}


def _rule_names(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    return sorted({name for rule in shapeopt.rules() for name in (rule.name, rule.stage) if name.startswith(start)})


def _topic(topic: str, *flags: tuple[str, str, dict[str, Any]]) -> list[click.Parameter]:
    return [Flag(*names.split(), topic=topic, help=help, **settings) for names, help, settings in flags]


def _one(type: object, metavar: str | None = None, **more: object) -> dict[str, Any]:
    return {"type": type, "metavar": metavar, **more}


def _many(type: object, metavar: str | None = None, **more: object) -> dict[str, Any]:
    return _one(type, metavar, multiple=True, **more)


_SWITCH = {"is_flag": True, "default": None}
_COUNT = click.IntRange(0)
_RULES = _many(str, "NAME", shell_complete=_rule_names)

REWRITING = _topic(
    "Rewriting",
    (
        "--target",
        "cpu, gpu or web for onnxruntime, by default as the providers are; portable for other runtimes and converters.",
        _one(click.Choice(["cpu", "gpu", "web", "portable"])),
    ),
    ("--skip", "Do not use this rule or stage. `shapeopt rules` lists them.", _RULES),
    ("--exact", "Use only rules that keep the arithmetic and its order.", _SWITCH),
    ("--contrib", "Allow com.microsoft operators where they are faster.", _SWITCH),
    ("--opset", "Convert to this opset first, up or down.", _one(int, "N")),
    ("--max-fold-size", "How much folded constants may grow the file: 1.5% of its weights.", _one(values.BYTES)),
    ("--no-split", "Do not split reductions.", _SWITCH),
    ("--split-ratio", "Split only reductions with this many inputs for each output.", _one(click.IntRange(1), "N")),
    ("--split-divisors", "The range of the number of partial results.", _one(values.DIVISORS)),
    ("--split-max-intermediate", "The most elements between the two stages.", _one(click.IntRange(1), "N")),
    ("--trust-dim-names", "Take input axes with equal names to have equal sizes.", _SWITCH),
    ("--keep-tensor keep_tensors", "Keep this tensor, under its name.", _many(str, "TENSOR")),
)
TUNING = _topic(
    "Deploying and tuning",
    (
        "--deploy",
        "This is the last step: take what is faster on the target, though worse elsewhere.",
        _SWITCH,
    ),
    ("--tune", "Start from --deploy, time the other choices on the first provider, and keep the winners.", _SWITCH),
    ("--tune-seconds", "The time that --tune may take: 60.", _one(float, "SECONDS")),
    ("--tune-memory", "How much --deploy or --tune may grow the loaded model: twice its weights.", _one(values.BYTES)),
    (
        "--choices",
        "With --tune, store its decisions here. Without, replay them.",
        _one(click.Path(readable=False), "FILE"),
    ),
    ("--threads", "The threads of timed runs. By default onnxruntime chooses.", _one(click.IntRange(0, 4096), "N")),
)
INTERFACE = _topic(
    "Inputs and outputs",
    (
        "--input-shape input_shapes",
        "Fix or change an input's shape: image:1,3,224,224. A name frees a size.",
        _many(values.INPUT_SHAPE),
    ),
    ("--dynamic-batch", "Free a fixed batch.", _SWITCH),
    ("--dim dims", "Fix every input axis of this name, as in batch=1.", _many(values.DIM)),
    ("--inputs", "Cut the model so that this tensor is an input.", _many(str, "TENSOR")),
    ("--outputs", "Cut the model so that these tensors are its outputs.", _many(str, "TENSOR")),
    (
        "--freeze-initializers/--no-freeze-initializers",
        "Make constants of the inputs that have defaults. By default, only if an exporter has listed all the weights.",
        _SWITCH,
    ),
)
RUNNING = _topic(
    "Running the models",
    ("--input-data", "A feed: an .npz file or a test_data_set_N folder.", _many(click.Path(readable=False))),
    (
        "--test-shape test_shapes",
        "An input's usual shape, for costs and feeds. It stays dynamic.",
        _many(values.SHAPE),
    ),
    ("--input-range input_ranges", "The values of a generated input, as in image:0,255.", _many(values.RANGE)),
    ("--seed", "The seed of generated inputs.", _one(int, "N")),
    ("--provider providers", "cpu (the default), cuda, tensorrt, webgpu, wasm, or a full name.", _many(str, "NAME")),
    ("--provider-option provider_options", "For all providers, or one as PROVIDER:KEY=VALUE.", _many(values.SETTING)),
    ("--custom-ops", "A shared library of custom operators.", _many(click.Path(readable=False), "LIB")),
    ("--max-memory", "The GiB that a run may allocate besides the weights: 4.", _one(float, "GIB")),
    ("--max-run-seconds", "The time after which one run is stopped: 300.", _one(float, "SECONDS")),
)
TOLERANCE = _topic(
    "Running the models",
    ("--rtol", "The relative error allowed. By default it follows the type and the rounding noise.", _one(float, "X")),
    ("--atol", "The absolute error allowed.", _one(float, "X")),
)
BACKING_OFF = _topic(
    "After a mismatch",
    ("--strict", "Fail, instead of leaving out the rewrites at fault.", _SWITCH),
    ("--blame-seconds", "The time that the search for them may take: 60.", _one(float, "SECONDS")),
)
FILES = _topic(
    "Files",
    (
        "--external-data",
        "Put the weights in a file of their own, called NAME if that is given.",
        _one(lambda name: name or True, "[NAME]", is_flag=False, flag_value=""),
    ),
    ("--max-shard-size", "Spread the weights over files of at most this size.", _one(values.BYTES)),
    ("--single-file", "Put the weights inside the model.", _SWITCH),
)
BUDGETS = _topic(
    "Budgets, which give status 1",
    ("--max-nodes", "The most nodes in the result.", _one(_COUNT, "N")),
    ("--max-rank", "The highest rank in the result. No rewrite goes past it.", _one(_COUNT, "N")),
    ("--forbid-op forbid_ops", "An operator that the result must not have. No rewrite adds it.", _many(str, "OP")),
    (
        "--max-slowdown",
        "The result's latency as a multiple of the original's, as in 1.05.",
        _one(float, "X"),
    ),
)
FILTERS = _topic(
    "Filters",
    ("--rule only_rules", "Show only rules and stages whose name holds or matches this.", _RULES),
    ("--node only_nodes", "Show only what touches a node whose name holds or matches this.", _many(str, "PATTERN")),
)
KERNELS = _topic(
    "Kernels",
    (
        "--policy kernel_policy",
        "A kernel for each operator (the default), or fused.",
        _one(click.Choice(["operator", "fused"])),
    ),
    (
        "--fuse-level",
        "0 fuses movement, 1 (the default) computation too, 2 repeats reductions.",
        _one(click.IntRange(0, 2), "N"),
    ),
    ("--fuse-buffers", "A value that more buffers feed is stored: 3.", _one(_COUNT, "N")),
    ("--fuse-ratio", "At level 2, the output/input ratio from which a reduction is repeated: 10.", _one(float, "X")),
)
OPTIMIZING = [*REWRITING, *TUNING, *INTERFACE, *RUNNING, *TOLERANCE, *BACKING_OFF, *FILES, *BUDGETS]
