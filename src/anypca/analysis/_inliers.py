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
from .._model.outliers import on_new_rows, with_limits
from .._pca import PCA
from .._platform.host import move, to_host
from .._platform.releases import optional
from .._solve.checks import checked_level
from .._sources.values import computed
from .._statistics.outliers import measured
from ._columns import are_varying, have_three_values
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
def inliers(pca: PCA, X: Any, *, alpha: float = 0.01, sample_weight: Any = None) -> Any:
    """Find the rows that follow the bulk of X, for a fit that outliers have not turned.

    `PCA.outliers` needs a model of normal rows. This finds such rows, even if a fifth of X lies in
    one faulty cluster, and also if d exceeds n. It draws no random numbers, takes about six fits
    with the model's parameters, and needs scipy. A feature that is constant among the central
    rows takes no part. Nor does one that has only two values, unless all or all but one do.

    Parameters
    ----------
    pca : PCA
        A fitted model, of which only the parameters and the number of components count.
    X : array-like of shape (n, d)
        The rows, in any form that `PCA.fit` takes.
    alpha : float, default=0.01
        About this share of Gaussian rows is left out too. Of any data, at most 40% is.
    sample_weight : array-like of shape (n,), optional
        Weights the rows in each fit, and is required if the model had weights.

    Returns
    -------
    boolean array or Series of shape (n,)
        False for each outlier, and for a row of weight 0. Pass it to `PCA.fit` as the
        `sample_weight`, times any weights.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 3)) * [10, 1, 1]
    >>> X[:20, 1] += 50
    >>> pca = PCA(1).fit(X)
    >>> print(pca.outliers(X)[:20].sum(), (~inliers(pca, X))[:20].sum())
    0 20
    """
    fit, k, alpha = single_fit(pca, "inliers"), pca._count, checked_level(alpha)
    rows = TrainingRows.of(fit, X, sample_weight)
    counted = rows.weights() > 0
    if (core := math.ceil(CORE * counted.sum())) < k + 2:
        raise ValueError(
            f"inliers fits {CORE:.0%} of the rows, and {core} of {counted.sum()} leave no variance "
            f"beyond {k} components. Keep fewer components, as with truncate."
        )

    # As in `PCA.outliers`, a row without values is no outlier.
    given = rows.data.weighted(sample_weight).with_row_count().weights
    mask = np.ones(len(counted)) if given is None else to_host(given)[:, 0] * 1.0
    mask[counted] = _central_rows(rows, k, core, alpha)
    return rows.data.samples.series(move(mask, fit.backend, fit.backend.widest_float) > 0, "inlier")


def _central_rows(rows: TrainingRows, k: int, core: int, alpha: float) -> Mask:
    def least(sizes: Numbers, limit: float = 0.0) -> Mask:
        """Select the rows up to a limit, or up to the core's size if that is more."""
        return np.asarray(sizes <= max(np.partition(sizes, core - 1)[core - 1], limit))

    # An indicator tells groups apart, and would set the smallest aside however normal it is.
    if (are_measures := have_three_values(rows.source)).sum() > 1:
        rows = rows.of_features(are_measures)
    kept = np.ones(np.count_nonzero(rows.weights()), bool)
    outlyingness, level = np.zeros(len(kept)), max(alpha, LEAST_LEVEL)
    for step in range(SEARCHES + MAX_REWEIGHTINGS):
        weights, before = rows.weights(), kept
        weights[weights > 0] *= kept
        if not (varies := are_varying(rows.weighted(weights), rows.complete)).any():
            return np.ones(len(kept), bool)
        rows = rows.of_features(varies)
        if step < SEARCHES:
            search = _fit_of(rows, weights, min(k + SPARE_COMPONENTS, core - 2))
            outlyingness = np.maximum(outlyingness, _outlyingness(search, rows, kept))
            kept = least(outlyingness)
            continue
        robust = _fit_of(rows, weights, k)
        kept = least(_multiples_of_limits(robust, rows, level, level), 1.0)
        if np.count_nonzero(kept != before) <= level * len(kept) / 10:
            break
    return least(_multiples_of_limits(robust, rows, alpha, level), 1.0) if alpha < level else kept


def _fit_of(rows: TrainingRows, weights: Numbers, count: int) -> Fit:
    fit = rows.fit.with_whitening(True, 0.0)
    return Fit.of(fit.settings, fit.features, None, rows.model_with(count, weights), True)


def _on_rows(function: apply.RowFunction, fit: Fit, rows: TrainingRows) -> Numbers:
    """A row that has values only in skipped features gets zeros."""
    found = to_host(computed(function.flat(fit, rows.data, rows.sample_weight)))
    found = found[rows.weights() > 0].astype(float)
    return np.where(np.isnan(found), 0.0, found)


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
    null = on_new_rows(fit)
    dofs = np.nan_to_num(np.r_[null.t2_dof, 1 / null.q_second], nan=1).clip(1)
    share = (1 - trimmed) ** (0.5 if null.q_mean > 0 else 1)
    factors = share / stats.chi2.cdf(stats.chi2.ppf(share, dofs), dofs + 2)
    found = _on_rows(with_limits(fit, alpha), fit, rows)
    return np.asarray(np.max(found[:, :2] / (factors * found[:, 2:]), axis=1))
