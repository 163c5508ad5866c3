"""Make ONNX models smaller and faster, and verify the result."""

import importlib
import os
from typing import TYPE_CHECKING

from shapeopt.errors import BadInput, CannotVerify, CheckFailed, ShapeoptError
from shapeopt.version import __version__

__all__ = [
    "BadInput",
    "Benchmark",
    "CannotVerify",
    "CheckFailed",
    "Options",
    "Report",
    "Result",
    "RuleInfo",
    "ShapeoptError",
    "Tree",
    "Verification",
    "__version__",
    "as_html",
    "as_json",
    "as_markdown",
    "as_text",
    "bench",
    "check_paths",
    "inspect",
    "optimize",
    "optimize_folder",
    "printable",
    "rules",
    "try_optimize",
    "verify",
]

# onnxruntime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from shapeopt.api.folders import Tree, optimize_folder
    from shapeopt.api.optimize import Result, inspect, optimize, try_optimize
    from shapeopt.api.options import Options
    from shapeopt.api.paths import check_paths
    from shapeopt.api.rules import rules
    from shapeopt.api.verify_and_bench import bench, verify
    from shapeopt.report.data import Report, RuleInfo
    from shapeopt.report.html import as_html
    from shapeopt.report.json import as_json
    from shapeopt.report.markdown import as_markdown
    from shapeopt.report.text import as_text
    from shapeopt.report.wording import printable
    from shapeopt.runtime.benchmark import Benchmark
    from shapeopt.verification.outcome import Verification
else:
    # Importing onnx takes most of a second, so each name is loaded when it is first used.
    _HOMES = {
        "api.verify_and_bench": ("bench", "verify"),
        "api.folders": ("Tree", "optimize_folder"),
        "api.optimize": ("Result", "inspect", "optimize", "try_optimize"),
        "api.options": ("Options",),
        "api.paths": ("check_paths",),
        "api.rules": ("rules",),
        "report.data": ("Report", "RuleInfo"),
        "report.wording": ("printable",),
        "report.html": ("as_html",),
        "report.json": ("as_json",),
        "report.markdown": ("as_markdown",),
        "report.text": ("as_text",),
        "runtime.benchmark": ("Benchmark",),
        "verification.outcome": ("Verification",),
    }

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
