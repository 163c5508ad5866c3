"""The constants of Gelu."""

from __future__ import annotations

import math

ERF_SCALE = math.sqrt(0.5)
TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
