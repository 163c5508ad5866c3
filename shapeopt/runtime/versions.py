"""What the oldest onnxruntime that shapeopt takes does not have yet."""

from typing import Any

import onnxruntime as ort

RUNTIME = f"onnxruntime {ort.__version__}"
HAS_PLUGINS = hasattr(ort, "get_ep_devices")
PRELOADS_LIBRARIES = hasattr(ort, "preload_dlls")
TELLS_PLACEMENT = hasattr(ort.InferenceSession, "get_provider_graph_assignment_info")


def devices() -> list[Any]:
    return list(ort.get_ep_devices()) if HAS_PLUGINS else []
