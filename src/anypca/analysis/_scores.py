"""Scores of incomplete rows that are not drawn toward the centre."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from .._model import apply
from .._model.entry import entry_point
from .._pca import PCA
from .._platform.backend import namespace
from .._platform.standard import Array
from .._solve import maps
from .._solve.arithmetic import row_sums
from .._solve.model import Model
from .._statistics.posterior import IncompleteRows, NewRows, with_missing_values
from ._tables import any_fit, by_row


@entry_point
def least_squares_scores(pca: PCA, X: Any) -> Any:
    """Find the scores that best rebuild the values that each row has.

    For a row with missing values, `PCA.transform` gives the expected scores, which lie nearer the
    centre the fewer values there are. These are not drawn in, and are noisier for it. This works
    with any fitted model, whatever its `missing`.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        Rows, which may have NaN or masked values.

    Returns
    -------
    table of shape (m, k)
        The scores, whitened as by `PCA.transform`, which gives the same for a complete row. They
        are NaN for a row whose values do not determine them, as when it has fewer than k.

    Examples
    --------
    >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
    >>> least_squares_scores(pca, [[9, math.nan], [math.nan, math.nan]])
    array([[10.],
           [nan]])
    """
    fit = any_fit(pca, "least_squares_scores")
    fit = replace(fit, settings=replace(fit.settings, missing="impute"))
    if fit.settings.whiten != "zca":
        return by_row(apply.RowFunction(_scores), fit, X, pca._score_names(pca._count))
    data = apply.read(fit, X)
    whitened = apply.RowFunction(_scores, gives="data")(fit, data)
    names = data.feature_names(fit.features)
    return data.samples.table(whitened, names, fit.features, as_data=True)


def _scores(model: Model, rows: NewRows) -> apply.BlockFunction:
    """A row that is filled in from its least-squares fit has that fit's scores."""
    fill = with_missing_values(lambda X: X, model, rows, _filled, IncompleteRows)
    if model.whiten == "zca":
        return lambda X: maps.zca(model, fill(X))
    return lambda X: maps.project(model, fill(X) - model.mean[..., None, :])


def _filled(rows: IncompleteRows) -> Array:
    xp, (fitted, dimensions) = namespace(rows.X), rows.fitted(rows.standardised)
    needed = xp.round(row_sums(row_sums(rows.axes * rows.axes).mT))
    guesses = xp.where(dimensions < needed, math.nan, rows.model.unstandardise(fitted))
    return xp.where(rows.observed, rows.X, guesses)
