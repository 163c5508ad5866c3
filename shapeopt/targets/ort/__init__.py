"""The rules for onnxruntime on any provider."""
