"""From UOps to the ONNX nodes that are fastest on the target."""
