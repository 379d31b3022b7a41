"""What the components are made of, and what they show."""

from __future__ import annotations

import math
from typing import Any

from .._labels.reading import Input, read_extra_variables
from .._model import apply
from .._model.entry import entry_point
from .._model.fit import Fit
from .._pca import PCA
from .._platform.backend import cast, namespace, widen
from .._platform.buffers import compact
from .._platform.host import move
from .._platform.standard import Array
from .._solve.arithmetic import (
    column_maxima,
    column_sums,
    indicator,
    row_maxima,
    row_sums,
    safe_divide,
    safe_sqrt,
)
from .._solve.model import Model
from .._solve.weights import require_two_weighted_rows
from .._sources.values import computed
from .._statistics.posterior import NewRows
from ._tables import by_feature, by_row, single_fit


@entry_point
def feature_contributions(pca: PCA) -> Any:
    """Find each feature's share of each component.

    Parameters
    ----------
    pca : PCA
        A fitted model.

    Returns
    -------
    table of shape (d, k)
        The squared entries of the components. Each column sums to 1.

    Examples
    --------
    >>> feature_contributions(PCA(1).fit([[0, 0], [3, 4], [6, 8]]))
    array([[0.36],
           [0.64]])
    """
    fit = single_fit(pca, "feature_contributions")
    shares = fit.whole_model.components.mT**2
    shares = compact(shares, shares.dtype)
    return by_feature(fit, shares, pca._score_names(pca._count))


@entry_point
def cos2(pca: PCA, X: Any) -> Any:
    """Measure how well each component represents each row.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        As in `PCA.transform`.

    Returns
    -------
    table of shape (m, k)
        The share of the row's squared distance from the mean, after any scaling, that
        lies along the component. A row at the mean has shares of 0, and one without values NaN.
    """
    fit = single_fit(pca, "cos2")
    names = pca._score_names(pca._count)
    return by_row(apply.RowFunction(_shares, is_statistic=True), fit, X, names)


def _shares(model: Model, rows: NewRows) -> apply.BlockFunction:
    def of_rows(X: Array) -> Array:
        values = model.standardise(apply.impute.prepare(model, rows)(X))
        # Dividing by the largest value keeps the squares in range.
        values = safe_divide(values, row_maxima(namespace(X).abs(values)))
        return safe_divide((values @ model.components.mT) ** 2, row_sums(values * values))

    return of_rows


@entry_point
def correlations(pca: PCA, X: Any, extra: Any, *, sample_weight: Any = None) -> Any:
    """Correlate other variables with the scores of X.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        As in `PCA.transform`.
    extra : array-like of shape (m,) or (m, p)
        The other variables. Any row labels must be those of X, in the same order.
    sample_weight : array-like of shape (m,) or scalar, optional
        The weights of the rows of X. After a weighted fit this is required: pass 1 to
        count all rows alike.

    Returns
    -------
    table of shape (p, k)
        Pearson's correlations. They are 0 for whatever does not vary, and NaN for a
        variable that holds a NaN.
    """
    fit = single_fit(pca, "correlations")
    data = apply.read(fit, X)
    others, features = read_extra_variables(extra, data.samples, "extra")
    table = correlations_with_scores(fit, data, others, sample_weight)
    if not features.are_labelled:
        return table
    return features.label(table, 0, pca._score_names(pca._count), "variable")


def correlations_with_scores(fit: Fit, data: Input, others: Array, sample_weight: Any) -> Array:
    """Correlate the scores with `others`, of shape (rows, variables) in any library."""
    if fit.weighted and sample_weight is None:
        raise ValueError(
            "This PCA was fitted with weights. Pass sample_weight for the rows of X, "
            "or sample_weight=1 for unweighted correlations."
        )
    backend, xp, n = fit.backend, fit.backend.xp, others.shape[0]
    scores = computed(apply.component_scores.flat(fit, data, sample_weight))
    if math.prod(scores.shape[:-1]) != n or n < 2:
        raise ValueError(
            f"X has {math.prod(scores.shape[:-1])} row(s) and extra has {n}; a "
            "correlation needs the same rows in both, and at least 2."
        )
    flat = widen(xp.reshape(scores, (n, scores.shape[-1])))
    weights = indicator(~xp.any(xp.isnan(flat), axis=-1, keepdims=True))
    if (given := data.weighted(sample_weight).with_row_count().weights) is not None:
        weights = weights * xp.reshape(xp.broadcast_to(given, (*scores.shape[:-1], 1)), (n, 1))
        require_two_weighted_rows(weights)
    others = move(others, backend, backend.widest_float)
    table = _unit_columns(others, weights).mT @ _unit_columns(flat, weights)
    table = table * indicator(fit.model.deviations > 0)
    return cast(xp.clip(table, min=-1.0, max=1.0), scores.dtype)


def _unit_columns(values: Array, weights: Array) -> Array:
    """Centre and weight each column, and scale it to length 1.

    NaN stays in its column.
    """
    xp = namespace(values)
    shares = weights / column_sums(weights)
    counted = weights > 0
    for _ in range(2):  # The second pass leaves a constant column exactly 0.
        values = xp.where(counted, values, 0.0)
        values = values - shares.mT @ values
    values = xp.where(counted, values, 0.0) * xp.sqrt(shares)
    values = safe_divide(values, column_maxima(xp.abs(values)))
    return safe_divide(values, safe_sqrt(column_sums(values * values)))
