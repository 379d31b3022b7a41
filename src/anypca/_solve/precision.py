"""Which float type the products take, and how small a variance each can resolve."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .._platform.backend import Backend
from .._platform.context import float32_matmul_is_reduced
from .._platform.standard import DType
from .arithmetic import Number, minimum
from .source import Source

# Rounding in a float32 product moves the variance along v by a multiple of ε Σ vⱼ²Cⱼⱼ.
# That sum is called the rounding sensitivity. The multiple is small where the errors
# are random and cancel. A value that repeats is rounded the same way each time, and
# then they add up. Both multiples were measured against float64 products.
SCATTERED_ERROR, REPEATED_ERROR = 4.0, 50.0
FLOAT32_EPSILON = 2.0**-23

# Up to this many operations, float32 saves less time than checking its result takes.
FEW_OPERATIONS = 2**23


@dataclass(frozen=True)
class Precision:
    """The float type of one attempt's products, and the tolerances that go with it."""

    product_dtype: DType
    # Mixed precision has float32 products on a device that also has float64.
    is_mixed: bool
    rtol: float  # Krylov stops at a residual of rtol λ + atol σ σ₁.
    atol: float
    # One `eigh` resolves variances down to this share of the largest.
    refine_below: float
    floor: float  # No further pass can resolve a variance below this share of λ₁.
    # This is the same limit, for one SVD of a square root of the matrix.
    svd_floor: float
    # There is only the scatter matrix, and no data or square root to refine from.
    scatter_only: bool = False


def precision_for(backend: Backend, data: DType, product_dtype: DType) -> Precision:
    """Choose tolerances that leave a margin inside the promised accuracy."""
    if not backend.has_float64:
        targets = (5e-5, 3e-6, 1e-2)
    else:
        targets = (
            (1e-9, 3e-14, 1e-5) if data == backend.widest_float else (7e-5, 3e-7, 1e-9)
        )
    epsilon = backend.epsilon(backend.widest_float)
    is_mixed = product_dtype != backend.widest_float
    return Precision(
        product_dtype, is_mixed, *targets, (epsilon / 8) ** 2, (8 * epsilon) ** 2
    )


def precision_of_moments(backend: Backend) -> Precision:
    """Choose tolerances for rows that cannot be read again.

    A small variance must not inherit an error from λ₁, so `atol` is only ε.
    """
    precision = precision_for(backend, backend.widest_float, backend.widest_float)
    if not backend.has_float64:  # Such moments keep a square root of the scatter.
        return precision
    epsilon = backend.epsilon(backend.widest_float)
    return replace(precision, atol=epsilon, floor=0.0, scatter_only=True)


def products_for(source: Source, dtype: DType) -> DType:
    """Return `dtype`, or the widest float if TF32 or the like would round it."""
    return (
        source.backend.widest_float
        if float32_matmul_is_reduced(source.backend)
        else dtype
    )


def precisions(source: Source) -> list[Precision]:
    """List the precisions that are worth trying on this source, cheapest first."""
    backend, (n, d) = source.backend, source.shape[-2:]
    quick = n * d * min(n, d) <= FEW_OPERATIONS
    cheapest = backend.widest_float if quick else products_for(source, source.dtype)
    floats = (
        [cheapest]
        if cheapest == backend.widest_float
        else [cheapest, backend.widest_float]
    )
    return [
        precision_for(backend, source.dtype, product_dtype) for product_dtype in floats
    ]


def allowed_error(variance: Number, largest: Number) -> Number:
    """Return the error allowed in a variance of float32 data.

    For a sum of m variances, pass that sum and m times the largest variance.
    """
    # This is four fifths of the promised error in σ, converted by δλ = 2σ δσ. Its
    # absolute part would let a null pass for a small variance, so it is capped at 0.2%
    # of λ.
    promised = 8e-5 * variance + 1.6e-6 * (variance * largest) ** 0.5
    return minimum(promised, 2e-3 * variance)
