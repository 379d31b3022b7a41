"""How precisely to multiply on each device, and what that can resolve. `methods` says how.

    Device                  Tries first   If that is not enough
    a CPU                   float32       float64
    a GPU, fast float64     float64
    any other GPU           float32       exact slices in float32
    the same under TF32     exact slices in float32
    no float64              float32, and further passes for the small variances

Slices serve only to form a matrix. Any other product that needs more digits than
float32 has is taken in float64, whatever that costs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .._platform.backend import Backend
from .._platform.device import FLOAT32_BITS, TF32_BITS, has_fast_float64, operand_bits
from .._platform.standard import Array, DType
from .._platform.tracing import known_true
from .arithmetic import Number, column_maxima, minimum
from .source import Source

# Rounding in a float32 product moves the variance along v by a multiple of ε Σ vⱼ²Cⱼⱼ.
# That sum is called the rounding sensitivity. The multiple is small where the errors
# are random and cancel. A value that repeats is rounded the same way each time, and
# then they add up. Both multiples were measured against float64 products.
SCATTERED_ERROR, REPEATED_ERROR = 4.0, 50.0
FLOAT32_EPSILON = 2.0**-23
# So this bounds the error for each unit of sensitivity, and a dither leaves this share of it.
PRODUCT_ERROR = (SCATTERED_ERROR + REPEATED_ERROR) * FLOAT32_EPSILON
FLOAT64_PRODUCT_ERROR = (SCATTERED_ERROR + REPEATED_ERROR) * 2.0**-52
DITHERED_SHARE = SCATTERED_ERROR / (SCATTERED_ERROR + REPEATED_ERROR)
# A variance of float32 data may err by this share, which is four fifths of the promise.
ALLOWED_SHARE = 8e-5

# Up to this many operations, float32 saves less time than checking its result takes.
FEW_OPERATIONS = 2**23
# From this order, the `eigh` that a dither may save costs a GPU ten times as much as the dither.
GPU_DITHERS_FROM = 400

# A row whose weight is this many bits below the heaviest matters only if it is 2²⁰ times as loud.
# Then float32 could not even find a point near the mean.
WEIGHT_BITS = 40

# These are costs as multiples of a float32 product's. The first is measured, and the
# others are estimates: six products of slices and their sums, and NVIDIA's own ratio.
FLOAT64_ON_A_CPU, SLICES, SLOW_FLOAT64 = 2.0, 9.0, 32.0


class Precision(NamedTuple):
    """The float type of one attempt's products, and the tolerances that go with it."""

    product_dtype: DType
    # Mixed precision has float32 products on a device that also has float64.
    is_mixed: bool
    in_float32: bool  # The products are float32, whether or not there is float64.
    rtol: float  # Krylov stops at a residual of rtol λ + atol σ σ₁.
    atol: float
    # One `eigh` resolves variances down to this share of the largest.
    refine_below: float
    floor: float  # No further pass can resolve a variance below this share of λ₁.
    # This is the same limit, for one SVD of a square root of the matrix.
    svd_floor: float
    # There is only the scatter matrix, and no data or square root to refine from.
    scatter_only: bool = False
    # A matrix is formed from exact products of slices, whatever `product_dtype` is.
    in_slices: bool = False
    # A float64 matrix is dithered, so that it can refine its small variances without a pass.
    is_dithered: bool = False

    def allowed_error(self, variance: Array, largest: Array) -> Array:
        """Return four fifths of the error that is promised in a variance of this data's type."""
        if self.rtol > 1e-9:
            return allowed_error(variance, largest)
        return minimum(1.6e-9 * variance + 1.6e-13 * (variance * largest) ** 0.5, 2e-3 * variance)


def precision_for(backend: Backend, data: DType, product_dtype: DType) -> Precision:
    """Choose tolerances that leave a margin inside the promised accuracy."""
    if not backend.has_float64:
        targets = (5e-5, 3e-6, 1e-2)
    else:
        targets = (1e-9, 3e-14, 1e-5) if data == backend.widest_float else (7e-5, 3e-7, 1e-9)
    epsilon = backend.epsilon(backend.widest_float)
    is_mixed = product_dtype != backend.widest_float
    floors = (epsilon / 8) ** 2, (8 * epsilon) ** 2
    return Precision(
        product_dtype, is_mixed, product_dtype == backend.xp.float32, *targets, *floors
    )


def precision_of_moments(backend: Backend) -> Precision:
    """Choose tolerances for rows that cannot be read again.

    A small variance must not inherit an error from λ₁, so `atol` is only ε.
    """
    precision = precision_for(backend, backend.widest_float, backend.widest_float)
    if not backend.has_float64:  # Such moments keep a square root of the scatter.
        return precision
    epsilon = backend.epsilon(backend.widest_float)
    return precision._replace(atol=epsilon, floor=0.0, scatter_only=True)


def float64_cost(backend: Backend) -> float:
    """Return the time of a float64 product, as a multiple of a float32 one's."""
    if not backend.has_float64:
        return math.inf
    if not backend.is_gpu:
        return FLOAT64_ON_A_CPU
    return 1.0 if has_fast_float64(backend) else SLOW_FLOAT64


def prefers_slices(backend: Backend) -> bool:
    """Tell whether exact slices of float32 values are cheaper than float64 here."""
    slow = SLICES < float64_cost(backend) < math.inf
    return slow and operand_bits(backend) >= TF32_BITS


def multiplies_float32_in_full(backend: Backend) -> bool:
    return operand_bits(backend) == FLOAT32_BITS


def needs_the_host(backend: Backend) -> bool:
    """Tell whether the solver's own algebra could use none of the device's floats."""
    return not backend.has_float64 and operand_bits(backend) < FLOAT32_BITS


def products_for(source: Source, dtype: DType) -> DType:
    """Return `dtype`, or the widest float if that is the cheaper way around TF32."""
    backend = source.backend
    if dtype == backend.widest_float or operand_bits(backend) == FLOAT32_BITS:
        return dtype
    # `matmul` makes up for TF32 with three products, but only of dense arrays.
    made_up_for = source.density is None and prefers_slices(backend)
    return dtype if made_up_for else backend.widest_float


def has_even_weights(source: Source) -> bool:
    """Tell whether the rows' weights are known to lie close enough for unchecked float32 work."""
    if (weights := source.weights) is None or source.shape[-2] == 0:
        return True
    return known_true((weights == 0) | (weights > 2.0**-WEIGHT_BITS * column_maxima(weights)))


def accurate_precision(source: Source) -> Precision:
    """Choose the precision whose matrix needs no check of its rounding."""
    backend, (*stack, n, d) = source.backend, source.shape
    precision = precision_for(backend, source.dtype, backend.widest_float)
    dense_float32 = source.dtype != backend.widest_float and source.density is None
    # A stack counts whole, since its matrices share the extra calls.
    large = math.prod(source.shape) * min(n, d) > FEW_OPERATIONS
    sliced = dense_float32 and large and prefers_slices(backend) and has_even_weights(source)
    if sliced:
        return precision._replace(in_slices=True)
    # Another pass over less data would cost no more than the dither.
    dithers = large and not stack and backend.has_float64 and not backend.uses_jit
    dithers = dithers and source.has_sample and source.density is None
    # On a GPU it pays only beside a large `eigh`, and for float64 rows, which need refining sooner.
    if backend.is_gpu:
        dithers = dithers and min(n, d) >= GPU_DITHERS_FROM and source.dtype == backend.widest_float
    return precision._replace(is_dithered=True) if dithers else precision


def prefers_float64(source: Source) -> bool:
    """Tell whether float32 products would save less time than checking them takes."""
    backend, shape = source.backend, source.shape
    is_small = math.prod(shape) * min(shape[-2:]) <= FEW_OPERATIONS
    # A compiler would take longer over the checks than a CPU saves in many fits.
    tolerated = FLOAT64_ON_A_CPU if backend.uses_jit else 1.0
    return backend.has_float64 and (is_small or float64_cost(backend) <= tolerated)


def precisions(source: Source) -> list[Precision]:
    """List the precisions that are worth trying on this source, cheapest first."""
    backend, (n, d) = source.backend, source.shape[-2:]
    accurate = accurate_precision(source)
    if n * d * min(n, d) <= FEW_OPERATIONS or source.dtype == backend.widest_float:
        return [accurate]
    if prefers_float64(source) or products_for(source, source.dtype) == backend.widest_float:
        return [accurate]
    mixed = precision_for(backend, source.dtype, source.dtype)
    if operand_bits(backend) == FLOAT32_BITS:
        return [mixed, accurate]
    # Tensor cores also truncate as they add, which a dither does not make cancel.
    return [mixed._replace(in_slices=True)] * accurate.in_slices + [accurate]


def product_costs(backend: Backend, precision: Precision) -> tuple[float, float, float]:
    """Return the costs of a thin product, of forming a matrix, and of a product with that.

    Float32's are 1. The matrix itself is in the widest float.
    """
    widest = float64_cost(backend) if backend.has_float64 else 1.0
    if precision.product_dtype == backend.xp.float32:
        thin = 3.0 if precision.in_slices else 1.0
    else:
        thin = widest
    return thin, SLICES if precision.in_slices else thin, widest


def allowed_error(variance: Number, largest: Number) -> Number:
    """Return the error allowed in a variance of float32 data.

    For a sum of m variances, pass that sum and m times the largest variance.
    """
    # This is four fifths of the promised error in σ, converted by δλ = 2σ δσ. Its
    # absolute part would let a null pass for a small variance, so it is capped at 0.2%
    # of λ.
    promised = ALLOWED_SHARE * variance + 1.6e-6 * (variance * largest) ** 0.5
    return minimum(promised, 2e-3 * variance)
