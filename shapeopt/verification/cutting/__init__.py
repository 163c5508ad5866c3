"""Running a model around the operators that onnxruntime cannot load."""
