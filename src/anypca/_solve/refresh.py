"""Moving a model toward new rows, by a fixed number of steps of subspace iteration.

Nothing here reads a value, so there is no check and no second try. Each call is a launch on a GPU,
so what only rare data needs, such as a unit, is None wherever the types rule that data out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._platform.backend import backend_of, cast, widen
from .._platform.buffers import add_product, compact
from .._platform.linalg import cholesky_solved, linalg
from .._platform.standard import Array, DType
from .arithmetic import column_sums, diagonal, row_maxima, row_sums, safe_sqrt
from .blocks import DenseSource
from .eigensolvers.dense import EIGH_ERROR, square_root
from .eigensolvers.eigenpairs import eigh
from .eigensolvers.orthonormal import cholesky_qr, ridge_for
from .moments.centre import bessel_correction, mean_and_unit, with_shares
from .moments.moments import Moments
from .moments.standardise import SPREAD_ROUNDINGS, are_varying
from .precision import prefers_float64, products_for
from .products import LONG_RUN, matmul, product_over_rows
from .settings import Settings
from .source import ROWS, Block, BlockHint, sum_over_blocks

# Each product gains this share of the trace times its own vector, so that the products stay
# independent at any rank. Only smaller variances converge more slowly for it.
SHIFTS = {4: 1e-9, 8: 1e-12}  # The keys are the bytes of the rows' floats.
# sin(c i j), with c the golden angle, has rows far from dependent that no data favours.
GOLDEN_STEP = math.sqrt(math.pi * (3 - math.sqrt(5)))
BLOCK_ROWS = 512  # Adding up a block's product takes little time beside one with so many rows.


class NewRows(NamedTuple):
    """Some rows, as a multiple M of their covariance, perhaps with a unit for each column."""

    times: Callable[[Array], Array]  # This returns `vectors @ M`.
    projected: Callable[[Array], Array]  # This returns `vectors @ M @ vectors.mT`.
    squares: Array  # This is the diagonal of M.
    weight: float  # This is the rows' total weight in M.
    per_dof: Any  # This turns M into the covariance.
    unit: Array | None
    mean: Array  # It is in the data's units, and 0 without centring.
    mean_low: Array | None
    dtype: DType  # The rows were stored in this type.
    # If the products are with a stored scatter, this is its diagonal, which sets their rounding.
    stored_squares: Array | None = None


def refreshed(
    components: Array,
    deviations: Array,
    given: DenseSource | Moments,
    settings: Settings,
    steps: int,
) -> list[Array]:
    """Return the arrays of a `functional.Model`, from those two of the old one."""
    backend, (k, d) = backend_of(components), components.shape[-2:]
    xp, center = backend.xp, settings.center
    rows = _of_moments(given, center) if isinstance(given, Moments) else _of_rows(given, center)
    factor, trace, scale, unit = _standardised(rows, settings)
    divisor = xp.clip(trace, min=(tiny := backend.smallest_normal(trace.dtype)))

    span = 0.0, (d + 0.5) * GOLDEN_STEP, GOLDEN_STEP
    places = xp.arange(*span, dtype=backend.widest_float, device=backend.device)
    zero, places = places[:1], places[1:]
    basis = xp.where(deviations[..., None] == 0, xp.sin(places[:k, None] * places), components)
    for _ in range(steps):
        image = _times(rows.times(_times(basis, factor)), factor) / divisor
        image = add_product(image, basis, SHIFTS[backend.itemsize(rows.dtype)])
        basis = _orthonormal(image, rows.dtype)

    # The best components within that span are its Ritz vectors. `eigh` may raise on NaN, which
    # the basis and the trace carry on.
    vectors, epsilon = _times(basis, factor), backend.epsilon(rows.dtype)
    inner = rows.projected(vectors) / divisor
    inner = xp.where(inner == inner, inner, zero)
    least: Any = (SPREAD_ROUNDINGS * epsilon) ** 2 + EIGH_ERROR * backend.epsilon(inner.dtype)
    if rows.dtype == inner.dtype:
        shares, mix, unresolved = _pairs_by_svd(inner, vectors, rows.stored_squares, divisor)
    else:  # The wider type has digits to spare.
        (shares, mix), unresolved = eigh(inner, is_scaled=True, overwrite=True), None
    axes = cast(mix, basis.dtype) @ basis
    rounding = _storage_rounding(axes, rows, factor) / divisor
    axes, (mean, mean_low) = cast(axes, rows.dtype), _rounded(rows)
    agreement = (axes[..., None, :] @ cast(components, rows.dtype)[..., None])[..., 0]
    ones = xp.ones_like(mean)
    axes *= xp.copysign(ones[..., :1, None], agreement)

    # The noise variance goes along as one more share. Rounding alone makes a null.
    noise = (1 - column_sums(shares)) * (1 / (d - k) if k < d else 0.0)
    squares = xp.concat([shares, noise], axis=-2)
    net = xp.concat([add_product(shares, rounding, -rows.weight * epsilon**2), noise], axis=-2)
    if unresolved is not None:
        least = xp.concat([unresolved, backend.full(noise.shape, least)], axis=-2)
    total = trace * rows.per_dof  # It is 0 if only one row has any weight.
    squares = xp.where(net < least, zero, squares).mT * total
    kept = cast(_times(xp.sqrt(squares[..., :k]), unit), rows.dtype)[..., 0, :]
    noise = compact(_times(_times(squares[..., k:], unit), unit)[..., 0, 0], rows.dtype)
    ratios = cast(squares[..., 0, :k] / xp.clip(total[..., 0], min=tiny), rows.dtype)
    scale = ones if scale is None else cast(scale[..., 0, :], rows.dtype)
    return [axes, mean, scale, kept * kept, ratios, noise, mean_low, kept]


def _times(x: Array, factor: Array | None) -> Array:
    return x if factor is None else x * factor


def _pairs_by_svd(
    inner: Array, vectors: Array, stored_squares: Array | None, divisor: Array
) -> tuple[Array, Array, Array]:
    """Return the eigenvalues, their vectors, and the size below which each is only rounding.

    An SVD of a square root resolves values that are too small for `eigh`. Rounding can leave the
    matrix indefinite, with no such root, so a bound on it is added first and taken off afterwards.
    """
    backend = backend_of(inner)
    xp, identity = backend.xp, backend.identity(inner.shape[-1])
    error = EIGH_ERROR * backend.epsilon(inner.dtype)
    errors = error * xp.abs(diagonal(inner).mT)
    if stored_squares is not None:  # A scatter knows the variance along v to some ε (Σ|vⱼ|σⱼ)².
        sizes = (xp.abs(vectors) @ safe_sqrt(stored_squares).mT) ** 2 / divisor
        errors = errors + error * xp.where(sizes == sizes, sizes, 0.0)
    _, deviations, mix = linalg.svd(square_root(inner + errors * identity, identity))
    errors = (mix * mix) @ errors
    return deviations[..., None] ** 2 - errors, mix, errors + error**2


def _storage_rounding(axes: Array, rows: NewRows, factor: Array | None) -> Array:
    """Return the variance along each axis that errors of ε times the mean would give, over ε².

    As in `standardise`, a column's error is capped at half of its spread.
    """
    backend, mean = backend_of(axes), rows.mean if rows.unit is None else rows.mean / rows.unit
    cap = rows.squares * (0.25 / rows.weight / backend.epsilon(rows.dtype) ** 2)
    errors = _times(_times(backend.xp.minimum(mean * mean, cap), factor), factor)
    return (axes * axes) @ cast(errors, axes.dtype).mT


def _rounded(rows: NewRows) -> list[Array]:
    mean = cast(rows.mean, rows.dtype)
    low = cast(rows.mean - mean, rows.dtype)
    return [
        x[..., 0, :]
        for x in (mean, low if rows.mean_low is None else low + cast(rows.mean_low, rows.dtype))
    ]


def _standardised(rows: NewRows, settings: Settings) -> tuple[Any, Array, Any, Any]:
    """Return a factor for each column of M, the trace that they give it, the scale, and a unit."""
    if not settings.scale and rows.unit is None:
        return None, row_sums(rows.squares), None, None
    backend, scale, unit = backend_of(rows.mean), None, None
    xp, spread = backend.xp, safe_sqrt(rows.squares * rows.per_dof)
    deviation = _times(spread, rows.unit)
    varies = are_varying(deviation, rows.mean, backend.epsilon(rows.dtype))
    if settings.scale:
        factor, scale = xp.where(varies, 1 / spread, 0.0), xp.where(varies, deviation, 1.0)
    else:
        unit = row_maxima(xp.where(varies, deviation, 0.0))
        factor = xp.where(varies, rows.unit / unit, 0.0)  # type: ignore[operator]
    return factor, row_sums(rows.squares * factor * factor), scale, unit


def _orthonormal(rows: Array, dtype: DType) -> Array:
    """Take Householder's QR, or Cholesky's where that is quicker and there are digits for it."""
    backend, (count, d) = backend_of(rows), rows.shape[-2:]
    if not count:
        return rows
    if not (backend.is_gpu and backend.has_float64):
        return widen(linalg.qr(cast(rows, dtype).mT)[0].mT)
    # A round with a ridge divides the condition number by about 10⁶, and the last leaves ε times
    # its square. The shift keeps it below 10¹⁰ or 10¹³, unless the basis is nearly square.
    _, shrink = ridge_for(backend, count)
    for _ in range(backend.itemsize(dtype) // 4 + (2 * count > d)):
        (rows,) = cholesky_qr(shrink, rows)
    return cholesky_solved(rows @ rows.mT, rows)[0]


def _of_moments(moments: Moments, center: bool) -> NewRows:
    matrix: Any = getattr(moments.scatter, "high", moments.scatter)
    mean, unit = moments.mean, moments.unit
    centred = NewRows(
        lambda vectors: vectors @ matrix,
        lambda vectors: vectors @ matrix @ vectors.mT,
        moments.squares,
        1.0,
        bessel_correction(moments.weight_sums),
        unit,
        _times(mean, unit) if center else 0 * mean,
        moments.mean_low * unit if center and unit is not None else None,
        moments.epsilon.dtype,
        stored_squares=moments.squares,
    )
    if center:
        return centred
    # Added to the matrix, a large mean would round away its entries.
    return centred._replace(
        times=lambda vectors: centred.times(vectors) + (vectors @ mean.mT) * mean,
        projected=lambda vectors: centred.projected(vectors) + (x := vectors @ mean.mT) * x.mT,
        squares=moments.squares + mean * mean,
    )


def _of_rows(source: DenseSource, center: bool) -> NewRows:
    backend = source.backend
    dtype = backend.widest_float if prefers_float64(source) else products_for(source, source.dtype)
    xp, hint = backend.xp, BlockHint(ROWS, dtype, BLOCK_ROWS, is_wide=True)
    source, per_dof = with_shares(source, dtype)
    mean, mean_low, unit = mean_and_unit(source, hint, center)
    origin, inverse = cast(mean, dtype), None if unit is None else 1 / unit
    low = None if mean_low is None else cast(mean_low, dtype)

    def centred(block: Block) -> Array:
        rows = block.shifted(origin)
        if low is not None:
            rows -= low
        if block.weights is not None:
            rows *= xp.sqrt(block.weights)
        return rows

    whole = centred(source.as_block()) if source.is_one_block() else None

    def summed(function: Callable[[Array], Array]) -> Array:
        if whole is not None:
            return widen(function(whole))
        return sum_over_blocks(source, lambda block: [function(centred(block))], hint)[0]

    def square_sums(rows: Array) -> Array:
        if unit is None:
            return column_sums(rows * rows)
        rows = rows / cast(unit, dtype)
        rows *= rows
        return column_sums(rows)

    # The unit goes into the vectors, which spares a pass over the rows.
    def times(vectors: Array) -> Array:
        axes = cast(_times(vectors, inverse), dtype).mT
        image = summed(lambda rows: product_over_rows(matmul(rows, axes, LONG_RUN), rows))
        return _times(image, inverse)

    def projected(vectors: Array) -> Array:
        axes = cast(_times(vectors, inverse), dtype).mT
        return summed(lambda rows: product_over_rows(x := widen(matmul(rows, axes, LONG_RUN)), x))

    weight = float(source.shape[ROWS]) if source.weights is None else 1.0
    squares = summed(square_sums)
    return NewRows(times, projected, squares, weight, per_dof, unit, mean, mean_low, source.dtype)
