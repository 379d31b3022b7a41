"""Finding the rows that follow the bulk, even where the others have turned the fit.

As in ROBPCA (Hubert, Rousseeuw and Vanden Branden, 2005), a first fit takes the rows of least
Stahel-Donoho outlyingness, and is then reweighted. The directions for that outlyingness are not
random here. They are principal components, and the directions of largest skewness among those.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model import apply
from .._model.entry import entry_point
from .._model.fit import Fit
from .._pca import PCA
from .._platform.host import move, to_host
from .._platform.releases import optional
from .._solve.checks import checked_level
from .._sources.values import computed
from .._statistics.outliers import measured
from ._refits import Numbers, TrainingRows
from ._tables import single_fit

Mask = NDArray[np.bool_]

CORE = 0.6  # The first fits take this share of the rows, and no later one takes fewer.
# A cluster among the fitted rows takes a component, so the search has a few more than the model.
SPARE_COMPONENTS = 3
# Gross outliers can hide a cluster from the first search. The second finds it.
SEARCHES = 2
# A cluster with a tenth of the rows holds one of this many starts in 97% of tables, and a smaller
# one holds the farthest row. The iteration converges quadratically.
STARTS, SKEWNESS_STEPS = 32, 8
# At a smaller level than this, a cluster's nearest rows would enter the fit and draw in the rest.
LEAST_LEVEL = 0.01
MAX_REWEIGHTINGS = 20  # They take about 4, unless a few rows go in and out by turns.


@entry_point
def inliers(pca: PCA, X: Any, *, alpha: float = 0.01) -> Any:
    """Find the rows that follow the bulk of X, for a fit that outliers have not turned.

    `PCA.outliers` needs a model of normal rows. This finds such rows, even if a fifth of X lies in
    one faulty cluster, and also if d exceeds n. It draws no random numbers, takes about six fits
    with the model's parameters, and needs scipy.

    Parameters
    ----------
    pca : PCA
        A fitted model, of which only the parameters and the number of components count.
    X : array-like of shape (n, d)
        The rows, in any form that `PCA.fit` takes.
    alpha : float, default=0.01
        About this share of Gaussian rows is left out too. Of any data, at most 40% is.

    Returns
    -------
    boolean array or Series of shape (n,)
        False for each outlier. Pass it to `PCA.fit` as the `sample_weight`.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3)) * [10, 1, 1]
    >>> X[:20, 1] += 50
    >>> pca = PCA(1).fit(X)
    >>> print(pca.outliers(X)[:20].sum(), (~inliers(pca, X))[:20].sum())
    0 20
    """
    fit, k, alpha = single_fit(pca, "inliers"), pca._count, checked_level(alpha)
    rows = TrainingRows.of(fit, X)
    counted = rows.weights() > 0
    if (core := math.ceil(CORE * counted.sum())) < k + 2:
        raise ValueError(
            f"inliers fits {CORE:.0%} of the rows, and {core} of {counted.sum()} leave no variance "
            f"beyond {k} components. Keep fewer components, as with truncate."
        )

    def least(sizes: Numbers, limit: float = 0.0) -> Mask:
        """Select the rows up to a limit, or up to the core's size if that is more."""
        return np.asarray(sizes <= max(np.partition(sizes, core - 1)[core - 1], limit))

    kept, outlyingness = np.ones(counted.sum(), bool), np.zeros(counted.sum())
    for _ in range(SEARCHES):
        search = _fit_of(rows, kept, min(k + SPARE_COMPONENTS, core - 2))
        outlyingness = np.maximum(outlyingness, _outlyingness(search, rows, kept))
        kept = least(outlyingness)

    level = max(alpha, LEAST_LEVEL)
    for _ in range(MAX_REWEIGHTINGS):
        before, robust = kept, _fit_of(rows, kept, k)
        kept = least(_multiples_of_limits(robust, rows, level, level), 1.0)
        if np.count_nonzero(kept != before) <= level * len(kept) / 10:
            break
    if alpha < level:
        kept = least(_multiples_of_limits(robust, rows, alpha, level), 1.0)
    mask = np.ones(len(counted))  # As in `PCA.outliers`, a row without values is no outlier.
    mask[counted] = kept
    return rows.data.samples.series(move(mask, fit.backend, fit.backend.widest_float) > 0, "inlier")


def _fit_of(rows: TrainingRows, kept: Mask, count: int) -> Fit:
    weights = rows.weights()
    weights[weights > 0] *= kept
    fit = rows.fit.with_whitening(True, 0.0)
    return Fit.of(fit.settings, fit.features, None, rows.model_with(count, weights), True)


def _on_rows(function: apply.RowFunction, fit: Fit, rows: TrainingRows) -> Numbers:
    return to_host(computed(function.flat(fit, rows.data)))[rows.weights() > 0].astype(float)


def _outlyingness(fit: Fit, rows: TrainingRows, fitted: Mask) -> Numbers:
    """Return each row's largest robust z-score, over some directions and over √T² and √Q."""
    scores = _on_rows(apply.component_scores, fit, rows)
    distances = _on_rows(
        apply.RowFunction(measured, is_statistic=True, takes_sparse=True), fit, rows
    )
    along = np.r_[scores.T, _skewed_directions(scores[fitted]) @ scores.T]
    z_scores = np.r_[abs(_z_scores(along)), _z_scores(np.sqrt(distances.T[:2]))]
    return np.asarray(z_scores.max(axis=0))


def _skewed_directions(scores: Numbers) -> Numbers:
    """Find directions in which whitened scores are most skewed, as they are toward a cluster.

    This is the power method on their third moments. It starts from rows that are evenly spaced in
    length, so that the order of the rows does not matter.
    """
    by_length = np.argsort(np.linalg.norm(scores, axis=1))
    directions = scores[by_length[np.linspace(0, len(scores) - 1, STARTS).astype(int)]]
    for _ in range(SKEWNESS_STEPS):
        directions = np.square(directions @ scores.T) @ scores
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        directions /= np.where(lengths > 0, lengths, 1)
    # Most starts end in one of a few directions.
    repeats = np.triu(abs(directions @ directions.T) > 0.999, 1).any(axis=0)
    return np.asarray(directions[~repeats])


def _z_scores(values: Numbers) -> Numbers:
    """Subtract each row's median, and divide by its median absolute deviation unless that is 0."""
    deviations = values - np.median(values, axis=1, keepdims=True)
    spread = np.median(abs(deviations), axis=1, keepdims=True)
    return np.asarray(deviations / np.where(spread > 0, spread, 1))


def _multiples_of_limits(fit: Fit, rows: TrainingRows, alpha: float, trimmed: float) -> Numbers:
    """Divide T² and Q by their limits, and return the larger.

    The fit lacks the share `trimmed` of rows with the largest, so its variances are too small. The
    limits are raised by the consistency factor of a truncated χ² (Croux and Haesbroeck, 1999).
    """
    stats = optional("scipy.stats")
    null = apply.null_distributions(fit)
    dofs = np.nan_to_num(np.r_[null.t2_dof, 1 / null.q_second], nan=1).clip(1)
    share = (1 - trimmed) ** (0.5 if null.q_mean > 0 else 1)
    factors = share / stats.chi2.cdf(stats.chi2.ppf(share, dofs), dofs + 2)
    found = _on_rows(apply.outlier_tests(fit, alpha), fit, rows)
    return np.asarray(np.max(found[:, :2] / (factors * found[:, 2:]), axis=1))
