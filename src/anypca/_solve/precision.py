"""Which float the products take, and what each float can resolve."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .._platform.ambient import float32_products_lowered
from .._platform.backend import Backend
from .._platform.standard import DType
from .arithmetic import Number, smaller
from .source import Source

# Rounding in a float32 product moves the variance along v by some multiple of epsilon
# times Σ vⱼ²Cⱼⱼ, its exposure. The multiple is small where errors cancel. A value that
# repeats is rounded the same way each time, and there they add up.
SCATTERED_ERROR, REPEATED_ERROR = 4.0, 50.0
FLOAT32_EPSILON = 2.0**-23

# Up to here, float32 products save less time than judging them takes.
FEW_OPERATIONS = 2**23


@dataclass(frozen=True)
class Precision:
    products: DType
    coarse: bool  # the products are float32, and the device could do better
    relative: float  # Krylov stops at a residual of relative·λ + absolute·σ·σ₁
    absolute: float
    blurred_below: float  # one `eigh` resolves variances down to this share of its top
    floor: float  # the share of λ₁ below which no further pass can see
    svd_floor: float  # likewise for one SVD of a square root
    scatter_only: bool = False  # there is no data or square root to solve again from


def precision_for(backend: Backend, data: DType, products: DType) -> Precision:
    """Targets that leave a margin inside the accuracy promised for this data."""
    if not backend.has_float64:
        targets = (5e-5, 3e-6, 1e-2)
    else:
        targets = (1e-9, 3e-14, 1e-5) if data == backend.wide else (7e-5, 3e-7, 1e-9)
    epsilon, coarse = backend.epsilon(backend.wide), products != backend.wide
    return Precision(products, coarse, *targets, (epsilon / 8) ** 2, (8 * epsilon) ** 2)


def precision_of_moments(backend: Backend) -> Precision:
    """For rows that cannot be read again, where no error may scale with λ₁."""
    precision = precision_for(backend, backend.wide, backend.wide)
    if not backend.has_float64:  # these moments have a square root
        return precision
    epsilon = backend.epsilon(backend.wide)
    return replace(precision, absolute=epsilon, floor=0.0, scatter_only=True)


def products_for(source: Source, dtype: DType) -> DType:
    """The float in which products are as good as `dtype`, and as fast as can be."""
    return source.backend.wide if float32_products_lowered(source.backend) else dtype


def precisions(source: Source) -> list[Precision]:
    """Those worth trying, cheapest first."""
    backend, (n, d) = source.backend, source.shape[-2:]
    quick = n * d * min(n, d) <= FEW_OPERATIONS
    cheapest = backend.wide if quick else products_for(source, source.dtype)
    floats = [cheapest] if cheapest == backend.wide else [cheapest, backend.wide]
    return [precision_for(backend, source.dtype, products) for products in floats]


def allowed_error(variance: Number, largest: Number) -> Number:
    """In a variance of float32 data. Both may be sums over as many variances."""
    # Four fifths of the promise, as an error in λ. Its absolute part would let a null
    # pass for a small variance, so no variance may be left with under three digits.
    promised = 8e-5 * variance + 1.6e-6 * (variance * largest) ** 0.5
    return smaller(promised, 2e-3 * variance)
