"""An onnxruntime session that is silent, bounded in memory, and never changes provider by itself."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime as ort

from shapeopt.errors import CannotVerify
from shapeopt.runtime import providers, versions
from shapeopt.runtime.capture import captured_log
from shapeopt.runtime.refusals import Refused as Refused
from shapeopt.runtime.refusals import plain, refusing
from shapeopt.runtime.settings import VerifySettings
from shapeopt.runtime.wasm.node import Installation
from shapeopt.runtime.wasm.session import WebSession

Values = dict[str, Any]  # by name: an array, or a list or dict for a sequence or a map

NOT_IN_NUMPY = re.compile(r"bfloat16|float[468]e|int[24]\b", re.IGNORECASE)


@dataclass(frozen=True)
class Engine:
    provider: str = providers.CPU
    optimized: bool = False
    web: Installation | None = field(init=False, default=None)  # found now: a worker may have another working folder

    def __post_init__(self) -> None:
        if self.provider == providers.WASM:
            object.__setattr__(self, "web", Installation.find())

    def __str__(self) -> str:
        return f"{providers.short_name(self.provider)}, optimizations {'on' if self.optimized else 'off'}"


class Session:
    def __init__(
        self, model: Path | bytes, engine: Engine, settings: VerifySettings, options: ort.SessionOptions
    ) -> None:
        options.log_severity_level = 4
        options.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the file is called
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # an idle session leaves the cores free
        if not engine.optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with refusing():
            for library in dict.fromkeys(Path(library).resolve() for library in settings.custom_ops):
                options.register_custom_ops_library(str(library))
        try:
            self._ort = _start(model, engine.provider, settings, options)
        except Refused:
            if engine.provider != providers.CPU:
                _require_start(engine.provider, settings)
            raise
        self._outputs: list[str] = [v.name for v in self._ort.get_outputs() if not NOT_IN_NUMPY.search(v.type)]
        self._quiet = ort.RunOptions()
        self._quiet.log_severity_level = 4

    def run(self, feed: Mapping[str, Any]) -> Values:
        """Every output whose type numpy has."""
        with refusing():
            return dict(zip(self._outputs, self._ort.run(self._outputs, feed, self._quiet)))

    def time(self, feed: Mapping[str, Any]) -> float:
        """The seconds that one run takes."""
        with refusing():
            start = time.perf_counter()
            self._ort.run(self._outputs, feed, self._quiet)
            return time.perf_counter() - start

    def end_profiling(self) -> Path:
        return Path(self._ort.end_profiling())

    def close(self) -> None:
        """Free the model's memory and its files now, whoever still holds this object."""
        del self._ort

    def placement(self) -> dict[str, int]:
        """How many nodes each provider runs. Empty if the runtime is too old to tell."""
        return {provider: len(nodes) for provider, nodes in self.assigned_nodes().items()}

    def assigned_nodes(self) -> dict[str, list[tuple[str, str]]]:
        """The name and the type of each node, by the provider that runs it."""
        found: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for part in self._ort.get_provider_graph_assignment_info() if versions.TELLS_PLACEMENT else ():
            found[providers.short_name(part.ep_name)] += [(node.name, node.op_type) for node in part.get_nodes()]
        return dict(found)


def open_session(
    model: Path, engine: Engine, settings: VerifySettings, options: ort.SessionOptions
) -> Session | WebSession:
    if engine.web:
        return WebSession(model, engine.web, engine.optimized, options)
    return Session(model, engine, settings, options)


def _start(model: Path | bytes, provider: str, settings: VerifySettings, options: ort.SessionOptions) -> Any:
    with ExitStack() as stack, refusing():
        log = [] if provider == providers.CPU else stack.enter_context(captured_log())
        chosen = providers.attach(provider, options, settings.provider_options)
        session = ort.InferenceSession(model, options, chosen, enable_fallback=False)
    session.disable_fallback()  # older runtimes ignore the argument
    if provider not in session.get_providers():
        raise _not_started(provider, plain("; ".join(filter(plain, log))) or "onnxruntime gave no reason")
    return session


def _require_start(provider: str, settings: VerifySettings) -> None:
    """A provider that refuses even a model of one node is at fault itself."""
    import onnx.parser  # a worker has no other use for it, and it is slow to import

    text = '<ir_version: 8, opset_import: ["": 14]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    try:
        _start(onnx.parser.parse_model(text).SerializeToString(), provider, settings, ort.SessionOptions())
    except Refused as refusal:
        raise _not_started(provider, str(refusal)) from None


def _not_started(provider: str, reason: str) -> CannotVerify:
    return CannotVerify(f"{provider} did not start: {reason.rstrip('.')}{providers.advice(provider)}")


def memory_limit(settings: VerifySettings, weight_bytes: int) -> int:
    return int(settings.max_memory * 2**30) + 2 * weight_bytes


def bounded_options(settings: VerifySettings, weight_bytes: int = 0) -> ort.SessionOptions:
    """Options under which a run that asks for too much memory is refused."""
    cpu = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # it replaces the last session's, but an older runtime keeps its first
        ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"max_mem": memory_limit(settings, weight_bytes)}))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False  # it pays only when a shape comes again
    return options
