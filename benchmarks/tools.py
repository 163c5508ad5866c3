"""Run shapeopt and its peers as whole processes. The peers come from `pip install onnxsim onnxslim onnxscript`."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ONNXSCRIPT = (
    "import sys, onnx_ir as ir, onnxscript.optimizer as o; model = o.optimize(ir.load(sys.argv[1]));"
    "big = sum(v.const_value.nbytes for v in model.graph.initializers.values()) >= 2**31;"
    "ir.save(model, sys.argv[2], external_data='onnxscript.data' if big else None)"
)
PEERS = {
    "onnxsim": [sys.executable, "-m", "onnxsim"],
    "onnxslim": [sys.executable, "-m", "onnxslim"],
    "onnxscript": [sys.executable, "-c", ONNXSCRIPT],
}
SHAPEOPT = str(Path(sys.executable).with_name("shapeopt"))
# A small parent, so that the peak memory of its children is the tool's own.
MEASURING = (
    "import resource as r, subprocess as s, sys; status = s.call(sys.argv[1:], stdout=s.DEVNULL, stderr=s.DEVNULL);"
    "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def measured(*command: object) -> Usage | None:
    """None if the command fails."""
    start = time.perf_counter()
    run = subprocess.run([sys.executable, "-S", "-c", MEASURING, *map(str, command)], capture_output=True, text=True)
    return None if run.returncode else Usage(time.perf_counter() - start, int(run.stdout) / 1024)
