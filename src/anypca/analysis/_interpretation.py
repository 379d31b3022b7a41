"""What the components are made of, and what they show."""

from __future__ import annotations

import math
from typing import Any

from .._labels.reading import Input, read_beside
from .._model import apply
from .._model.entry import entry_point
from .._model.fit import Fit
from .._model.model import Model
from .._pca import PCA
from .._platform.backend import cast, namespace, widen
from .._platform.buffers import compact
from .._platform.host import move
from .._platform.standard import Array
from .._solve.arithmetic import (
    divide,
    max_across,
    max_down,
    ones_where,
    root,
    sum_across,
    sum_down,
)
from .._sources.values import computed
from .._sources.weights import require_spread
from ._tables import by_feature, by_row, single_fit


@entry_point
def feature_contributions(pca: PCA) -> Any:
    """Each feature's share of each component, shape (d, k). Columns sum to 1."""
    fit = single_fit(pca, "feature_contributions")
    shares = fit.whole_model.components.mT**2
    shares = compact(shares, shares.dtype)
    return by_feature(fit, shares, pca._score_names(pca.n_components_))


@entry_point
def cos2(pca: PCA, X: Any) -> Any:
    """The share of each row's squared length along each component, shape (rows, k).

    Lengths are from the centre, after any scaling. A row at the centre has shares 0.
    """
    fit = single_fit(pca, "cos2")
    names = pca._score_names(pca.n_components_)
    return by_row(apply.RowMap(_shares, wide=True), fit, X, names)


def _shares(model: Model, holes: bool) -> apply.OfRows:
    def of_rows(X: Array) -> Array:
        cells = model.standardise(apply.impute.prepare(model, holes)(X) if holes else X)
        cells = divide(cells, max_across(namespace(X).abs(cells)))  # to stay in range
        return divide((cells @ model.components.mT) ** 2, sum_across(cells * cells))

    return of_rows


@entry_point
def correlations(pca: PCA, X: Any, extra: Any, *, sample_weight: Any = None) -> Any:
    """Other variables against the scores of X, shape (columns of `extra`, k).

    `extra` has a value, or a row of values, for each row of X. Whatever does not vary
    correlates 0, and a variable with a NaN gives NaN. After a weighted fit,
    `sample_weight` is needed: pass 1 to count all rows of X alike.
    """
    fit = single_fit(pca, "correlations")
    data = apply.read(fit, X)
    others, features = read_beside(extra, data.samples, "extra")
    table = correlations_with_scores(fit, data, others, sample_weight)
    if not features.are_labelled:
        return table
    return features.label(table, 0, pca._score_names(pca.n_components_), "variable")


def correlations_with_scores(
    fit: Fit, data: Input, others: Array, sample_weight: Any
) -> Array:
    """`others` has shape (all rows, variables), in any library."""
    if fit.weighted and sample_weight is None:
        raise ValueError(
            "This PCA was fitted with weights. Pass sample_weight for the rows of X, "
            "or sample_weight=1 for unweighted correlations."
        )
    backend, xp, n = fit.backend, fit.backend.xp, others.shape[0]
    scores = computed(apply.scores.flat(fit, data, sample_weight))
    if math.prod(scores.shape[:-1]) != n or n < 2:
        raise ValueError(
            f"X has {math.prod(scores.shape[:-1])} row(s) and extra has {n}; a "
            "correlation needs the same rows in both, and at least 2."
        )
    flat = widen(xp.reshape(scores, (n, scores.shape[-1])))
    weights = ones_where(~xp.any(xp.isnan(flat), axis=-1, keepdims=True))
    if (given := data.weighted(sample_weight).counted().weights) is not None:
        weights = weights * xp.reshape(
            xp.broadcast_to(given, (*scores.shape[:-1], 1)), (n, 1)
        )
        require_spread(weights)
    others = move(others, backend, backend.wide)
    table = _unit_columns(others, weights).mT @ _unit_columns(flat, weights)
    table = table * ones_where(fit.model.deviations > 0)
    return cast(xp.clip(table, min=-1.0, max=1.0), scores.dtype)


def _unit_columns(cells: Array, weights: Array) -> Array:
    """Centred, weighted and of length 1. A NaN spoils its own column."""
    xp, shares, counted = namespace(cells), weights / sum_down(weights), weights > 0
    for _ in range(2):  # the second step leaves a constant column exactly 0
        cells = xp.where(counted, cells, 0.0)
        cells = cells - shares.mT @ cells
    cells = xp.where(counted, cells, 0.0) * xp.sqrt(shares)
    cells = divide(cells, max_down(xp.abs(cells)))
    return divide(cells, root(sum_down(cells * cells)))
