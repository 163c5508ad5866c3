"""Execution providers, built in or plugged in, by the names that users give them."""

import functools
import importlib
import importlib.util
from collections.abc import Mapping, Sequence

import onnxruntime as ort

from shapeopt.errors import CannotVerify

CPU = "CPUExecutionProvider"
_BUILT_IN: list[str] = ort.get_available_providers()  # before any plugin is registered
_PACKAGES = {"cuda": "onnxruntime-gpu", "tensorrt": "onnxruntime-gpu", "webgpu": "shapeopt[webgpu]"}
_STRICT_FLOAT32 = {"CUDAExecutionProvider": {"use_tf32": "0"}}  # TF32 keeps 10 bits, and is CUDA's default


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def find_all(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(_find, names))) or [CPU]


def require_work(provider: str, placement: Mapping[str, int]) -> None:
    """A provider that was given no node has checked nothing."""
    if any(placement.values()) and not placement.get(short_name(provider)):
        raise CannotVerify(f"{provider} ran none of the model's nodes: onnxruntime fell back to the CPU")


def _find(name: str) -> str:
    """The full name of an installed provider. A plugin `NAME` is the package `onnxruntime_ep_NAME`."""
    short = short_name(name)
    package = f"onnxruntime_ep_{short}"
    if short not in _installed() and short.isidentifier() and importlib.util.find_spec(package):
        try:
            _register(package)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise CannotVerify(f"the provider {name} does not load: {' '.join(str(error).split())}") from error
        if short not in _installed():
            raise CannotVerify(f"the provider {name} is installed, but finds no device")
    if short not in (installed := _installed()):
        advice = f": install {_PACKAGES[short]}" if short in _PACKAGES else ""
        raise CannotVerify(f"the provider {name} is not among onnxruntime's ({', '.join(sorted(installed))}){advice}")
    return installed[short]


def attach(provider: str, options: ort.SessionOptions, chosen: Mapping[str, str]) -> list[object] | None:
    """Make `provider` the first choice of a session. Returns the session's `providers` argument."""
    own = {} if provider == CPU else {key: value for key, value in chosen.items() if ":" not in key}
    for key, value in chosen.items():
        owner, _, option = key.partition(":")
        if option and short_name(owner) == short_name(provider):
            own[option] = value
    own = _STRICT_FLOAT32.get(provider, {}) | own
    if _find(provider) in _BUILT_IN:
        return [(provider, own)]
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == provider][:1], own)
    return None


@functools.cache  # onnxruntime refuses to do it twice
def _register(package: str) -> None:
    ort.register_execution_provider_library(package, importlib.import_module(package).get_library_path())


def _installed() -> dict[str, str]:
    return {short_name(name): name for name in (*_BUILT_IN, *(device.ep_name for device in ort.get_ep_devices()))}
