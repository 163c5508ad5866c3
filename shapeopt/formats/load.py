"""Read a model, leaving its weights on disk."""

from pathlib import Path

import onnx

from shapeopt.formats.model import Model


def load(source: Path | onnx.ModelProto) -> Model:
    return Model(onnx.load(source) if isinstance(source, Path) else source)
