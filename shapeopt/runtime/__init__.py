"""Everything that runs a model in onnxruntime."""
