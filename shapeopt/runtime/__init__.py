"""Everything that runs a model: sessions, generated inputs, comparison and timing."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it once, when it is imported
