"""Where each model is written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import shapeopt


def plan(paths: Sequence[Path], output: Path | None, folder: Path | None, *, writes: bool) -> shapeopt.Tree:
    """The models that `paths` name or hold, and the output of each."""
    if not writes:
        return replace(shapeopt.Tree.of(paths, folder or Path()), outputs=[], copies={}, superseded=[])
    if output and folder:
        raise shapeopt.BadInput("-o excludes --out-dir")
    if folder:
        return shapeopt.Tree.of(paths, folder)
    if len(paths) > 1:
        raise shapeopt.BadInput("several models need --out-dir; to name the output of one, use -o")
    if paths[0].is_dir():
        raise shapeopt.BadInput(f"{paths[0]}: is a folder, and so needs --out-dir, which may be the same folder")
    return shapeopt.Tree(Path(), [paths[0]], [output or _beside(paths[0])], {}, [])


def _beside(model: Path) -> Path:
    return model.parent / f"{model.stem if model.suffix.lower() == '.onnx' else model.name}.opt.onnx"
