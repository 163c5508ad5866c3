"""The rules for onnxruntime on a GPU."""
