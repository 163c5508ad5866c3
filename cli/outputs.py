"""Where each model is written."""

from collections.abc import Sequence
from pathlib import Path

import shapeopt


def plan(models: Sequence[Path], output: Path | None, folder: Path | None) -> list[Path]:
    """The output of each model."""
    if output and folder:
        raise shapeopt.BadInput("-o excludes --out-dir")
    if folder:
        return [folder / model.name for model in models]
    if len(models) > 1:
        raise shapeopt.BadInput("several models need --out-dir; to name the output of one, use -o")
    return [output or _beside(models[0])]


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise shapeopt.BadInput(f"{folder}: cannot be made a folder: {error.strerror}") from error


def _beside(model: Path) -> Path:
    return model.parent / f"{model.stem if model.suffix.lower() == '.onnx' else model.name}.opt.onnx"
