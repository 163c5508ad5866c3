"""Execution providers, built in or plugged in, by the names that users give them."""

import functools
import importlib
import importlib.util
import json
import os
from collections.abc import Mapping, Sequence

import onnxruntime as ort

from shapeopt.errors import CannotVerify
from shapeopt.runtime import versions
from shapeopt.runtime.settings import options_for
from shapeopt.runtime.settings import short_name as short_name
from shapeopt.runtime.wasm.node import Installation

CPU = "CPUExecutionProvider"
WASM = "wasm"  # not one of onnxruntime's: it stands for onnxruntime-web
_BUILT_IN: list[str] = ort.get_available_providers()  # before any plugin is registered
_PACKAGES = {
    "cuda": "onnxruntime-gpu[cuda,cudnn]",
    "tensorrt": "onnxruntime-gpu[cuda,cudnn] and TensorRT",
    "openvino": "onnxruntime-ep-openvino",
    "webgpu": "shapeopt[webgpu]",
    "dml": "onnxruntime-directml",
    "nvtensorrtrtx": "onnxruntime-ep-nv-tensorrt-rtx",
    "qnn": "onnxruntime-qnn",
}
_PLUGINS = {"nvtensorrtrtx": "onnxruntime_ep_nv_tensorrt_rtx", "qnn": "onnxruntime_qnn"}  # not named by the rule
_NEXT = {"TensorrtExecutionProvider": "CUDAExecutionProvider"}  # takes the nodes that the first one leaves
_TENSORRT = ("tensorrt", "nvtensorrtrtx")
# Left to themselves, these compute a float32 model in TF32, bfloat16 or float16.
_STRICT_FLOAT32 = {
    "cuda": {"use_tf32": "0"},
    "openvino": {"load_config": json.dumps({device: {"INFERENCE_PRECISION_HINT": "f32"} for device in ("CPU", "GPU")})},
    "coreml": {"ModelFormat": "MLProgram"},
    "qnn": {"enable_htp_fp16_precision": "0"},
}


def find_all(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(_find, names))) or [CPU]


def runtime_of(provider: str) -> str:
    """Its name and version."""
    return str(Installation.find()) if provider == WASM else versions.RUNTIME


def require_work(provider: str, placement: Mapping[str, int]) -> None:
    """A provider that was given no node has checked nothing."""
    if any(placement.values()) and not placement.get(short_name(provider)):
        others = " and ".join("the CPU" if name == "cpu" else name for name in placement)
        raise CannotVerify(f"{provider} ran none of the model's nodes: onnxruntime fell back to {others}")


def _find(name: str) -> str:
    """The full name of an installed provider. A plugin `NAME` is usually the package `onnxruntime_ep_NAME`."""
    if (short := short_name(name)) == WASM:
        Installation.find()
        return WASM
    package = _PLUGINS.get(short, f"onnxruntime_ep_{name.lower().removesuffix('executionprovider')}")
    if short not in _installed() and package.isidentifier() and importlib.util.find_spec(package):
        if not versions.HAS_PLUGINS:
            raise CannotVerify(f"the provider {name} is a plugin, for which {versions.RUNTIME} is too old")
        try:
            _register(package)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise CannotVerify(f"the provider {name} does not load: {' '.join(str(error).split())}") from error
        if short not in _installed():
            raise CannotVerify(f"the provider {name} is installed, but finds no device")
    if short not in (installed := _installed()):
        others = ", ".join(sorted(installed))
        raise CannotVerify(f"the provider {name} is not among onnxruntime's ({others}){advice(short)}")
    return installed[short]


def attach(provider: str, options: ort.SessionOptions, chosen: Mapping[str, str]) -> list[object] | None:
    """Make `provider` the first choice of a session. Returns the session's `providers` argument."""

    def own(name: str) -> dict[str, str]:
        return _STRICT_FLOAT32.get(short_name(name), {}) | options_for(name, chosen)

    if short_name(provider) in _TENSORRT:
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # it has no option for that
    if short_name(provider) in ("cuda", *_TENSORRT) and versions.PRELOADS_LIBRARIES:
        ort.preload_dlls()  # the linker does not look where pip puts CUDA and cuDNN
    if _find(provider) not in _BUILT_IN:
        options.add_provider_for_devices([d for d in versions.devices() if d.ep_name == provider][:1], own(provider))
        return None
    if _NEXT.get(provider) not in _BUILT_IN:
        return [(provider, own(provider))]
    # Options for all providers are meant for those that were asked for, but both must be on one device.
    shared = {key: value for key, value in own(provider).items() if key == "device_id"}
    named = shared | {key: value for key, value in chosen.items() if ":" in key}
    following = _NEXT[provider]
    return [
        (provider, own(provider)),
        (following, _STRICT_FLOAT32[short_name(following)] | options_for(following, named)),
    ]


def advice(provider: str) -> str:
    """What to add to an error that says that it is missing, or did not start."""
    return f"; it needs {package}" if (package := _PACKAGES.get(short_name(provider))) else ""


@functools.cache  # onnxruntime refuses to do it twice
def _register(package: str) -> None:
    """Some plugins call their provider by the name that they are registered under."""
    plugin = importlib.import_module(package)
    name = plugin.get_ep_name() if hasattr(plugin, "get_ep_name") else package
    ort.register_execution_provider_library(name, plugin.get_library_path())


def _installed() -> dict[str, str]:
    return {short_name(name): name for name in (*_BUILT_IN, *(device.ep_name for device in versions.devices()))}
