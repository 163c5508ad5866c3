"""onnx's own checker, on a model without its weights."""

from onnx import checker

from shapeopt.formats.model import Model

_NEEDS_WEIGHTS = "Cannot parse data from external tensors"


def fault(model: Model, *, with_shapes: bool = True) -> str:
    """The checker's first complaint, or nothing."""
    try:
        checker.check_model(model.proto, full_check=with_shapes)
    except Exception as error:  # its errors share no base class
        return "" if _NEEDS_WEIGHTS in str(error) else " ".join(str(error).split())[:300]
    return ""


def introduced_fault(original: Model, result: Model) -> str:
    """A complaint about `result` at a level of checking that `original` passes."""
    if not (complaint := fault(result)) or not fault(original):
        return complaint
    return "" if fault(original, with_shapes=False) else fault(result, with_shapes=False)
