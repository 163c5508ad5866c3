"""A session of onnxruntime-web, which behaves like a native one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from shapeopt.ir.tensor import Array
from shapeopt.runtime.refusals import Refused, refusing
from shapeopt.runtime.wasm.node import PACKAGE, Installation, Node


class WebSession:
    def __init__(
        self, model: Path, installation: Installation, is_optimized: bool, options: ort.SessionOptions
    ) -> None:
        """Of the `options`, it takes the threads and the profiling. All else is as in a page that sets nothing."""
        from shapeopt.formats.reading.load import load  # a worker has no other use for onnx, which is slow to import

        self._node = Node.take(installation, options.intra_op_num_threads or 1)
        self._profile = Path(options.profile_file_prefix)
        self._fed: Mapping[str, Any] | None = None
        settings = {
            "graphOptimizationLevel": "all" if is_optimized else "disabled",
            "enableProfiling": options.enable_profiling,
            "logSeverityLevel": 4,
        }
        try:
            with refusing():
                data = {location: str(file.path.absolute()) for location, file in load(model).data_files.items()}
                self._opened = self._node.call("open", path=str(model.absolute()), data=data, options=settings)
        except Refused:
            self._node.give_back()
            raise

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Every output whose type numpy has."""
        with refusing():
            self._feed(feed)
            answer = self._node.call("run")
        buffers = iter(answer["buffers"])

        def array(type: str, dims: list[int], strings: Sequence[str] = ()) -> Array:
            return (np.array(strings, object) if type == "string" else np.frombuffer(next(buffers), type)).reshape(dims)

        return {tensor.pop("name"): array(**tensor) for tensor in answer["tensors"]}

    def time(self, feed: Mapping[str, Any]) -> float:
        """The seconds that one run takes, by Node's clock. A feed is sent only once, so it must not change."""
        with refusing():
            if feed is not self._fed:
                self._feed(feed)
            return float(self._node.call("time")["seconds"])

    def end_profiling(self) -> Path:
        self._node.take_printed()
        with refusing():
            self._node.call("endProfiling")
        self._profile.write_bytes(self._node.take_printed())
        return self._profile

    def footprint(self) -> tuple[float, int]:
        """The milliseconds that loading took, and the bytes by which Node has grown since before that."""
        with refusing():
            return self._opened["milliseconds"], self._node.resident_bytes() - self._opened["residentBytes"]

    def close(self) -> None:
        with suppress(RuntimeError):  # it has crashed
            self._node.call("close")
        self._node.give_back()

    def placement(self) -> dict[str, int]:
        """Empty, since there is no other provider to fall back to."""
        return {}

    def _feed(self, feed: Mapping[str, Any]) -> None:
        tensors, buffers = [], []
        for name, value in feed.items():
            if not isinstance(value, np.ndarray):
                raise Refused(f"{PACKAGE} takes only tensors, and the input '{name}' is none")
            if name not in self._opened["inputs"]:
                raise Refused(f"{PACKAGE} cannot feed the input '{name}', which has a default")
            if value.dtype.kind in "OU":
                tensors.append({"name": name, "type": "string", "dims": value.shape, "strings": value.ravel().tolist()})
            else:
                tensors.append({"name": name, "type": value.dtype.name, "dims": value.shape})
                buffers.append(value.tobytes())
        self._node.call("feed", buffers, tensors=tensors)
        self._fed = feed
