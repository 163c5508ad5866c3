"""The suite also runs on the lowest versions that shapeopt takes, which cannot say or run every test's model."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from helpers import IS_OLD

from shapeopt.errors import CannotVerify
from shapeopt.runtime.refusals import TOO_OLD
from shapeopt.runtime.wasm.node import Installation

# A syntax, a type or an opset that came later, or a function that a test wants to replace.
CAME_LATER = re.compile(
    rf"{TOO_OLD.pattern}|is too old|ParseError at|not 'complex'|AttributeError: (U?INT\d|FLOAT\d|<module 'onnxruntime')"
)


@contextmanager
def skipping_what_came_later():
    try:
        yield
    except Exception as error:
        if IS_OLD and CAME_LATER.search(f"{type(error).__name__}: {error}"):
            pytest.skip("needs a newer onnx or onnxruntime")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if IS_OLD and item.get_closest_marker("recent_runtime"):
        item.add_marker(pytest.mark.skip("needs a newer onnxruntime"))
    with skipping_what_came_later():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_what_came_later():
        return (yield)


@pytest.fixture
def onnxruntime_web():
    """Where it is installed. It does not depend on Python's packages, so the lowest versions leave it out."""
    if IS_OLD:
        pytest.skip("runs with the newest versions only")
    try:
        return Installation.find()
    except CannotVerify as error:
        pytest.skip(str(error))


@pytest.fixture
def chromium(tmp_path):
    """The command that opens a page, headless and with no network but the loopback."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    return ["chromium", "--headless", "--disable-gpu", *offline, *as_root, f"--user-data-dir={tmp_path / 'profile'}"]
