"""Make ONNX models smaller and faster, and verify the result."""

import os

__version__ = "0.1.0"

# onnxruntime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
