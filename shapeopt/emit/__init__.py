"""UOps to ONNX nodes. Every target needs it, and it is no place for a rewrite."""
