"""Verify models that are written as ONNX text."""

from helpers import parse

from shapeopt.formats.reading.load import load
from shapeopt.runtime.settings import VerifySettings
from shapeopt.verification.verifier import Verifier


def model(source):
    return load(parse(source, domains=("trt", "com.microsoft", "ai.onnx.ml")) if isinstance(source, str) else source)


def verify(original, candidate=None, **settings):
    return Verifier(model(original), VerifySettings(**settings)).check(model(candidate or original))


def mismatch(original, old, new, **settings):
    """What is said of `original` with the text `old` replaced by `new`."""
    assert old in original
    return verify(original, original.replace(old, new), **settings).mismatch


def shapes(original, name="x", **settings):
    found = verify(original, **settings)
    assert found.mismatch == ""
    return [tuple(feed[name]) for feed in found.feeds]
