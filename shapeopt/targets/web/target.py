"""onnxruntime-web's WebAssembly build, which has vectors of four floats and no NCHWc."""

from shapeopt.targets.ort_cpu.target import AnyCpu


class Web(AnyCpu):
    name = "web"
    has_fast_sigmoid = False  # it takes as long as an Exp and four passes
