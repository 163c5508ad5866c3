"""The form for programs."""

import json
from collections.abc import Sequence

from shapeopt.report.data import Report, RuleInfo
from shapeopt.runtime.benchmark import Benchmark
from shapeopt.verification.outcome import Verification
from shapeopt.version import __version__

SCHEMA_VERSION = 1  # rises when a key goes or changes its meaning, not when one is added


def as_json(**contents: Verification | Sequence[Report | Benchmark | RuleInfo]) -> str:
    """A versioned document in ASCII, such as `as_json(models=[report])`."""
    return json.dumps({"schema_version": SCHEMA_VERSION, "shapeopt": __version__, **contents}, default=vars) + "\n"
