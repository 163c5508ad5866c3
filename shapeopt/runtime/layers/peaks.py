"""The best rates of this machine, from kernels whose shapes suit it."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx.parser

from shapeopt.runtime.stopwatch import Stopwatch

_ON_INTEGERS = re.compile(r"Integer|Quantize|NBits|^Q[A-Z]")
_WORKING_SETS = (4 << 20, 16 << 20, 64 << 20, 256 << 20)  # bytes, from the caches to main memory
_SECONDS, _LEAST_RUNS = 0.04, 3  # for each kernel


class Peaks:
    """Each is measured when it is first needed, with the stopwatch's threads."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._copying: dict[int, float] = {}

    def multiplications_per_second(self, operator: str) -> float:
        return max(self._floats, self._integers) if _ON_INTEGERS.search(operator) else self._floats

    def bytes_per_second(self, working_set: int) -> float:
        """Read and written. The rate falls as the data outgrows the caches."""
        sizes = _WORKING_SETS[: 1 + sum(size < working_set for size in _WORKING_SETS)]
        for size in sizes:
            if size not in self._copying:
                self._copying[size] = size / self._best_seconds("y = Relu(x)", (size // 8,))
        return float(np.interp(np.log(max(working_set, 1)), np.log(sizes), [self._copying[size] for size in sizes]))

    @cached_property
    def _floats(self) -> float:
        """Which of the two is faster depends on whether onnxruntime has a blocked layout for this CPU."""
        conv = self._best_seconds("y = Conv<pads = [1, 1, 1, 1]>(x, w)", (1, 256, 48, 48), (256, 256, 3, 3))
        matmul = self._best_seconds("y = MatMul(x, w)", (1024, 1024), (1024, 1024))
        return max(256 * 256 * 9 * 48 * 48 / conv, 1024**3 / matmul)

    @cached_property
    def _integers(self) -> float:
        body = "v = Cast<to = 3>(w)  y = MatMulInteger(x, v)"
        return 1024**3 / self._best_seconds(body, (1024, 1024), (1024, 1024), "uint8")

    def _best_seconds(self, body: str, x: Sequence[int], w: Sequence[int] = (1,), dtype: str = "float32") -> float:
        """`body` computes `y` from the input `x` and the constant `w`."""
        model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
            peak ({dtype.removesuffix("32")}{list(x)} x) => (y) {{
                shape = Constant<value_ints = {list(w)}>()
                w = ConstantOfShape<value = float[1] {{1}}>(shape)
                {body} }}""")
        stopwatch = replace(self._stopwatch, feed={"x": np.ones(x, dtype)})
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "peak.onnx")).write_bytes(model.SerializeToString())
            return min(stopwatch.interleaved([path], _SECONDS, _LEAST_RUNS)[0])
