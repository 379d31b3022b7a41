"""Complex rows, by way of a real matrix that the solver takes as it is.

Once centred, A + iB has the singular values of [[A, B], [-B, A]], where each stands twice. A real
axis (p, q) of that matrix is the complex axis p + iq, and its twin is i times that.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.buffers import compact
from .._platform.dtypes import complex_of
from .._platform.standard import Array
from .arithmetic import column_sums, row_maxima, row_sums
from .blocks import DenseSource, dense_source
from .eigensolvers.eigenpairs import Eigenpairs, eigh
from .few_rows import fit_with_nulls
from .moments.centre import mean_and_unit, with_shares
from .moments.standardise import are_varying
from .settings import Settings
from .source import ROWS, BlockHint
from .spectrum import MIN_TIE
from .weights import require_two_weighted_rows


def fit_complex(X: Array, weights: Any, settings: Settings) -> list[Array]:
    """Return the arrays of a `functional.Model`."""
    xp: Any = namespace(X)
    source = dense_source(xp.real(X), weights)
    parts = xp.concat([source.storage, dense_source(xp.imag(X), None).storage], axis=-1)
    source = replace(source, storage=parts)
    (*stack, n, d), backend, dtype = X.shape, source.backend, source.dtype
    settings.require_fittable(n, d)
    if not stack and source.weights is not None:
        require_two_weighted_rows(source.weights)
    source, per_dof = with_shares(source, dtype)
    real, imaginary, mean, mean_low, scale, rounding = _standardised(source, per_dof, settings)

    k: Any = settings.n_components
    halves = [xp.concat(x, axis=-1) for x in ([real, imaginary], [-imaginary, real])]
    twice = replace(settings, n_components=k and 2 * k, center=False, scale=False)
    model = fit_with_nulls(DenseSource(xp.concat(halves, axis=ROWS), dtype, backend), twice)

    axes = _one_of_each_pair(_joined(widen(model.components)))
    unit = ((2 * n - 1) * per_dof) ** 0.5  # The real fit had its own divisor.
    deviations = model.deviations[..., ::2, None] * unit
    # The real fit saw no mean, whose rounding can pass for variance, as in `rounding_variance`.
    errors = xp.abs(axes) * rounding
    typical = xp.sqrt(row_sums((errors / (top := row_maxima(errors) + 1e-37)) ** 2)) * top
    is_live = deviations > typical + row_sums(errors) / n**0.5
    ratios = 2 * model.ratios[..., ::2, None] * cast(is_live, dtype)
    sizes, axes = Eigenpairs(xp.where(is_live, deviations, 0.0), axes).sorted()
    ratios = -xp.sort(-ratios[..., 0], axis=-1)

    noise = (model.noise_deviation[..., None, None] * unit)[..., 0, 0]
    sizes, noise = (compact(x, dtype) for x in (sizes[..., 0], noise))
    mean, mean_low, scale = (compact(x[..., 0, :], x.dtype) for x in (mean, mean_low, scale))
    components = compact(_with_largest_real(axes), mean.dtype)
    return [components, mean, scale, sizes * sizes, ratios, noise * noise, mean_low, sizes]


def _standardised(source: DenseSource, per_dof: Any, settings: Settings) -> list[Array]:
    """Return the rows and their mean, each in two parts, then the scale and the rounding."""
    backend, dtype, d = source.backend, source.dtype, source.shape[-1] // 2
    xp, block = backend.xp, source.as_block()
    mean, low, unit = mean_and_unit(source, BlockHint(ROWS, dtype), settings.center)
    low = xp.zeros_like(mean) if low is None else cast(low, dtype)
    rows = block.shifted(mean) - low
    rows = rows if block.weights is None else rows * xp.sqrt(block.weights)

    parts, unit = (rows[..., :d], rows[..., d:]), xp.maximum(unit[..., :d], unit[..., d:])
    squares = column_sums((parts[0] / unit) ** 2 + (parts[1] / unit) ** 2)
    deviation, mean = xp.sqrt(squares * per_dof) * unit, _joined(mean)
    varies = are_varying(deviation, xp.abs(mean), backend.epsilon(dtype))
    scale = cast(xp.where(varies & settings.scale, deviation, 1.0), dtype)
    # As in `standardise`, a column that varies is never itself taken for null.
    rounding = xp.minimum(backend.epsilon(dtype) * widen(xp.abs(mean)), deviation / 2) * cast(
        varies, dtype
    )
    # A product with 0 clears a constant column, and leaves any NaN for the fit to find.
    return [
        *(x * cast(varies, dtype) / scale for x in parts),
        mean,
        _joined(low),
        scale,
        rounding / scale,
    ]


def _joined(parts: Array) -> Array:
    """Turn the real and imaginary parts, side by side, into complex numbers."""
    d, dtype = parts.shape[-1] // 2, complex_of(namespace(parts), parts.dtype)
    return cast(parts[..., :d], dtype) + cast(parts[..., d:], dtype) * 1j  # type: ignore[operator,no-any-return]


def _one_of_each_pair(axes: Array) -> Array:
    """Return half as many axes, which are orthonormal as complex vectors.

    Among equal variances any axis may be another's twin, so every second one would not do. But a
    sum of their outer products, with weights that fall from 2 to 1, has the same invariant
    subspaces in the same order. Its leading eigenvalues are at least 1, and so well resolved.
    """
    backend, (count, d) = backend_of(axes), axes.shape[-2:]
    if not count:
        return axes
    xp, rows = backend.xp, axes * backend.xp.sqrt(2 - backend.index_column(count) / count)
    if count > d:
        return eigh(rows.mT @ xp.conj(rows), is_scaled=True).leading(count // 2).vectors
    values, mix = eigh(xp.conj(rows) @ rows.mT, is_scaled=True).leading(count // 2)
    return mix @ rows / xp.sqrt(values)


def _with_largest_real(axes: Array) -> Array:
    """Turn each axis so that its largest entry, or the first of several, is real and positive."""
    backend = backend_of(axes)
    xp, sizes = backend.xp, backend.xp.abs(axes)
    tied = cast(sizes >= (1 - MIN_TIE) * row_maxima(sizes), xp.int8)
    first = xp.argmax(tied, axis=-1, keepdims=True)
    entry, size = (xp.take_along_axis(x, first, axis=-1) for x in (axes, sizes))
    places = xp.arange(axes.shape[-1], dtype=first.dtype, device=backend.device)
    return xp.where(places == first, cast(size, axes.dtype), axes * (xp.conj(entry) / size))
