"""What the tests of fast convolution share."""

import math

import numpy as np
from helpers import Rewrite, rand

RULE = "winograd_convolution"
LARGE, SMALL = "F(4,3)xF(4,3)", "F(2,3)xF(2,3)"
SAME = "Conv<pads = [1, 1, 1, 1]>"


def filters(*shape, seed=0):
    return rand(*shape, seed=seed) / np.float32(math.sqrt(math.prod(shape[1:])))


def tuned(model, pick=LARGE, **options):
    return Rewrite(model, picks={RULE: pick}, **{"tolerance": 2e-5, "stable": False} | options)
