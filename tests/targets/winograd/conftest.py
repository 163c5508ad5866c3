import math

import pytest

from shapeopt.targets.cpu import CPU
from shapeopt.targets.ort_cpu.winograd import choice, tiling


@pytest.fixture
def small_layers(monkeypatch):
    """Offer the method, and cut strips, at sizes where neither gains but a test is quick."""
    monkeypatch.setattr(CPU, "strip_tiles", 12)
    monkeypatch.setattr(tiling, "LEAST_STRIP", 1)
    monkeypatch.setattr(tiling, "MOST_STRIPS", 4)
    monkeypatch.setattr(tiling, "BLOCK_TILES", 0.15)
    monkeypatch.setattr(choice, "LEAST_CHANNELS", 1)
    monkeypatch.setattr(choice, "MOST_SHARE", math.inf)
