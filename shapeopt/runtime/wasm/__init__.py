"""The provider `wasm`: onnxruntime-web, which browsers run, in a Node process."""
