"""onnxruntime-web: the CPU kernels of onnxruntime as WebAssembly."""
