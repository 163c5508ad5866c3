"""The rules for onnxruntime on a CPU."""
