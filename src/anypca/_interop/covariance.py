"""The moments that a given covariance or correlation matrix stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._labels.features import Features
from .._labels.reading import read_for_fit
from .._model.edits import checked_copy, checked_labels
from .._model.fit import Fit
from .._model.parameters import Parameters, require_streamable
from .._platform.context import on_its_device
from .._platform.host import to_host
from .._solve.checks import is_count, raise_bad_parameter
from .._solve.moments.moments import WeightSums
from .._solve.moments.unchecked import completed, moments_of
from .._solve.size_limits import require_streamable_width
from .._sources.values import computed
from .transfer import transfer

Matrix = NDArray[np.float64]

# Rounding correlations to two decimals moves an eigenvalue by up to about 0.006 √d.
INDEFINITE_PER_SQRT_ORDER, MOST_INDEFINITE = 0.01, 0.1


def stream_of(given: Any, n: int, mean: Any, settings: Parameters, feature_weight: Any) -> Fit:
    """Implement `from_covariance`. The checks are made on the host, in float64."""
    require_streamable(settings)
    if settings.sample_axes is not None:
        raise_bad_parameter("sample_axes", settings.sample_axes, "None for a covariance matrix")
    if not is_count(n, least=2):
        raise_bad_parameter("n_samples", n, "an int of at least 2")
    data = read_for_fit(given, None, False, True)
    source, features = data.source, data.features.with_weights(feature_weight)
    if source.density is not None or source.shape != (features.width,) * 2 or not features.width:
        raise ValueError(f"covariance must be dense and square; got shape {source.shape}.")
    require_streamable_width(d := features.width, settings)
    epsilon = source.backend.epsilon(source.dtype)
    matrix = _symmetric(to_host(computed(source.whole())).astype(float), epsilon, features)

    row = np.zeros(d)
    if mean is not None:
        with on_its_device(mean):
            row = to_host(checked_copy("mean_", mean, None)).astype(float)
        if row.shape != (d,):
            raise ValueError(f"mean has shape {row.shape}, and covariance needs {(d,)}.")
        features = replace(features, names=checked_labels("mean_", mean, features.names, None))
    kept = np.arange(d)[features.kept].ravel()
    scatter = _semidefinite(matrix, epsilon)[np.ix_(kept, kept)] * ((n - 1) / n)
    row: Any = row[None, kept]  # type: ignore[no-redef]
    if isinstance(settings.n_components, int):
        settings.require_fittable(int(n), len(kept))
    bits, sums = 8 * source.backend.itemsize(source.dtype), WeightSums.of(None, int(n))
    moments = moments_of(sums, bits, row, 0 * row, 0 * row + epsilon, None, scatter)  # type: ignore[arg-type]
    fit = Fit(settings, features, completed(moments), weighted=settings.half_life is not None)
    return transfer(fit, source.backend, solving=False)


def _symmetric(matrix: Matrix, epsilon: float, features: Features) -> Matrix:
    """Fill a triangle that was left empty, and check that the two agree."""
    matrix = np.where(np.isnan(matrix), matrix.T, matrix)
    variances = np.diag(matrix)
    if not np.all(good := np.isfinite(matrix).all(axis=0) & (variances >= 0)):
        raise ValueError(
            "covariance has NaN, infinity or a negative variance at "
            f"{features.name(int(good.argmin()))}."
        )
    sizes = np.outer(np.sqrt(variances), np.sqrt(variances))
    if np.any(apart := abs(matrix - matrix.T) > epsilon**0.5 * sizes):
        first, second = (features.name(int(index)) for index in np.argwhere(apart)[0])
        raise ValueError(
            f"covariance is not symmetric: it has two values for {first} and {second}. Its rows "
            "and columns must be in one order, and an empty triangle must be NaN and not 0."
        )
    return matrix / 2 + matrix.T / 2


def _semidefinite(matrix: Matrix, epsilon: float) -> Matrix:
    """Set the eigenvalues that are only rounding to 0, and keep each feature's variance."""
    deviations = np.sqrt(np.diag(matrix))
    divisors = np.where(deviations > 0, deviations, 1.0)
    values, vectors = np.linalg.eigh(matrix / divisors / divisors[:, None])
    allowed = min(INDEFINITE_PER_SQRT_ORDER * len(matrix) ** 0.5, MOST_INDEFINITE)
    if values[0] < -allowed or matrix[deviations == 0].any():
        raise ValueError(
            f"covariance is indefinite, so no rows can have it: as correlations it has the "
            f"eigenvalue {values[0]:.3g}. Look for a wrong entry, or for pairs of features that "
            "were measured on different rows."
        )
    # Independent errors of ε in the entries move an eigenvalue by about ε times the root mean
    # square of them all, and eigh errs by float64's ε times the largest.
    is_rounding = values < 4 * epsilon * np.sqrt(np.mean(values**2)) + 2.0**-51 * values[-1]
    if not is_rounding.any():
        return matrix
    root = vectors * np.sqrt(np.where(is_rounding, 0.0, values))
    lengths = np.linalg.norm(root, axis=1)
    root *= (deviations / np.where(lengths > 0, lengths, 1.0))[:, None]
    return root @ root.T  # type: ignore[no-any-return]
