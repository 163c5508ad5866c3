"""From an ONNX graph to UOps."""
