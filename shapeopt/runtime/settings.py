"""What the user can choose about how models are run and compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The target that providers imply. Where they imply several, the first row wins. Any other provider implies `cpu`.
_PROVIDERS_BY_TARGET = {
    "portable": ("coreml", "qnn", "nnapi"),
    "gpu": ("cuda", "tensorrt", "nvtensorrtrtx", "webgpu", "dml", "rocm", "migraphx", "openvino on a GPU"),
    "web": ("wasm",),
}


@dataclass(frozen=True, kw_only=True)
class VerifySettings:
    input_data: Sequence[str | Path | Mapping[str, Any]] = ()
    """Feeds to use in place of generated ones: .npz files, `test_data_set_N` folders, or arrays by input name."""
    test_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The shapes of generated inputs. The model's own sizes stay dynamic."""
    input_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the greatest value of generated inputs."""
    seed: int = 0
    rtol: float | None = None
    """The error allowed, as a share of a value's magnitude. By default it follows the type and the rounding noise."""
    atol: float | None = None
    providers: Sequence[str] = ("cpu",)
    """Short or full names of execution providers."""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    """Options for every provider but the CPU, or for one when the key is `PROVIDER:KEY`."""
    custom_ops: Sequence[str | Path] = ()
    """Shared libraries of custom operators."""
    max_memory: float = 4.0
    """The GiB that one run may allocate on the CPU, besides twice the model's weights."""
    max_run_seconds: float = 300.0
    """A run that takes longer is stopped, and the model cannot be verified."""

    @property
    def implied_target(self) -> str:
        def place(provider: str) -> str:
            device = options_for(provider, self.provider_options).get("device_type", "")
            return "openvino on a GPU" if "GPU" in device else short_name(provider)

        places = set(map(place, self.providers))
        return next((target for target, row in _PROVIDERS_BY_TARGET.items() if not places.isdisjoint(row)), "cpu")


def short_name(provider: str) -> str:
    return provider.lower().replace("_", "").removesuffix("executionprovider")


def options_for(provider: str, chosen: Mapping[str, str]) -> dict[str, str]:
    """Those of the `provider_options` that are meant for it."""
    own = {} if short_name(provider) == "cpu" else {key: value for key, value in chosen.items() if ":" not in key}
    for key, value in chosen.items():
        owner, _, option = key.partition(":")
        if option and short_name(owner) == short_name(provider):
            own[option] = value
    return own
