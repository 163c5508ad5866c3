"""A model as the caller gives it."""

import os
from pathlib import Path

from onnx import ModelProto

from shapeopt.formats.model import Model
from shapeopt.formats.reading.load import load

PathLike = str | os.PathLike[str]
Source = PathLike | ModelProto


def read(source: Source) -> Model:
    return load(source if isinstance(source, ModelProto) else Path(source))
