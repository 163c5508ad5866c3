"""What the values of a constant say about the arithmetic that reads it."""

from __future__ import annotations

import numpy as np

from shapeopt.ir.args import Conv
from shapeopt.ir.operators import op_type
from shapeopt.ir.ops import PRODUCTS, Op
from shapeopt.ir.tensor import Array, Tensor
from shapeopt.ir.uop import UOp, memoized

LEAST_TRAINED = 16  # fewer weights are a formula, such as that of a colour space
LEAST_BIAS = 1e-3  # a smaller one is an epsilon


def peak(constant: UOp) -> float:
    low, high = constant.arg_as(Tensor).bounds
    return max(high, -low, 0.0)


def _is_round(values: Array) -> bool:
    return bool((values.astype(np.float64) * 256 % 1 == 0).all())


def _is_varied(values: Array, least: float = LEAST_TRAINED / 2) -> bool:
    magnitudes = np.sort(np.abs(values[np.isfinite(values)]))  # np.unique would import numpy.ma, which is slow
    return 1 + int(np.count_nonzero(np.diff(magnitudes))) >= least and not _is_round(magnitudes)


@memoized
def is_trained(constant: UOp) -> bool:
    """Whether the values are so arbitrary that no sum of their products comes out exact."""
    if not isinstance(tensor := constant.arg, Tensor) or tensor.size < LEAST_TRAINED or tensor.dtype.kind != "f":
        return False
    basis = tensor.basis  # its first values can be read without computing the rest
    is_plain_to_see = basis.dtype.kind == "f" and _is_varied(np.frombuffer(basis.head(), basis.dtype))
    return is_plain_to_see or _is_varied(constant.values, LEAST_TRAINED / (4 if _is_low_pass(constant) else 2))


def _is_low_pass(constant: UOp) -> bool:
    """Such filters for signals are symmetric, so their taps come in pairs. They are far from cancelling."""
    if constant.rank != 3 or constant.shape[1] != 1 or peak(constant) == np.inf:
        return False
    return bool((2 * np.abs(constant.values.sum(2)) > np.abs(constant.values).sum(2)).all())


@memoized
def is_trained_bias(constant: UOp) -> bool:
    """Whether adding it takes a zero to no value in particular."""
    if constant.op is not Op.CONST or constant.dtype.kind != "f" or not LEAST_BIAS <= peak(constant) < np.inf:
        return False
    values = constant.values
    return constant.uniform is None and 2 * int(np.count_nonzero(values)) > values.size and not _is_round(values)


def weight_of(u: UOp) -> UOp | None:
    """The constant operand of a product. Filters that a rule has left as an expression count as their source."""
    if isinstance(u.arg, Conv):
        filters = u.src[1]
        while filters.is_constant and filters.op in (Op.VIEW, Op.GATHER):
            filters = filters.src[0]
        return filters if filters.op is Op.CONST else None
    return next((x for x in u.src[:2] if x.op is Op.CONST), None) if u.op in PRODUCTS else None


def is_layer(u: UOp) -> bool:
    return u.op in PRODUCTS and bool((weight := weight_of(u)) and is_trained(weight))


def is_spectrum(u: UOp) -> bool:
    """Whether `u` holds results of a Fourier transform, whose kernels round as a product with trained weights does."""
    while u.op in (Op.VIEW, Op.GATHER):
        u = u.src[0]
    return op_type(u) in ("STFT", "DFT")


def is_stencil(u: UOp) -> bool:
    """Whether `u` is a product whose terms can cancel exactly, as a Sobel filter's do on a flat picture."""
    if not (weight := weight_of(u)) or weight.dtype.kind != "f" or is_trained(weight):
        return False
    values = weight.values
    gains, losses = values[values > 0], -values[values < 0]
    is_sum = not isinstance(u.arg, Conv) or values.size > u.arg.group
    return bool(is_sum and gains.size and losses.size and (_is_round(values) or np.isin(gains, losses).any()))
