"""What the components are made of, and what they show."""

from __future__ import annotations

import math
from typing import Any

from .._model import apply
from .._model.entry import entry_point
from .._model.labels import frame
from .._model.model import Model
from .._pca import PCA
from .._platform.backend import cast, namespace, widen
from .._platform.buffers import compact
from .._platform.host import move, to_host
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
from .._sources.cells import computed
from .._sources.dask import DaskSource
from .._sources.frames import frame_library, is_frame
from .._sources.grid import COMPONENT, along, is_labelled, labelled
from .._sources.memory import in_memory
from .._sources.table import Table
from .._sources.weights import require_spread
from ._tables import by_feature, index_of, rows_by_columns, single_fit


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
    shares = apply.RowMap(_shares, wide=True)(fit, X)
    return rows_by_columns(fit, X, shares, pca._score_names(pca.n_components_))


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
    if fit.weighted and sample_weight is None:
        raise ValueError(
            "This PCA was fitted with weights. Pass sample_weight for the rows of X, "
            "or sample_weight=1 for unweighted correlations."
        )
    scores, rows = apply.scores.flat(fit, X, sample_weight)
    backend, k, scores = fit.backend, pca.n_components_, computed(scores)
    extra = extra.to_frame() if hasattr(extra, "to_frame") else extra
    extra = extra if is_labelled(extra) else computed(extra)
    own, theirs = index_of(X), index_of(extra)
    if own is not None and theirs is not None and not own.equals(theirs):
        raise ValueError("extra has another index than X. Align them first.")
    if by_name := is_labelled(extra) and rows.dims is not None:
        extra = rows.aligned(extra, "extra")
    source = in_memory(extra)
    samples = tuple(scores.shape[:-1]) if rows.shape is None else rows.shape

    others = move(_as_columns(source, samples), backend, backend.wide)
    flat = widen(backend.xp.reshape(scores, (math.prod(samples), k)))
    counted = ~backend.xp.any(backend.xp.isnan(flat), axis=-1, keepdims=True)
    weights = ones_where(counted)
    if sample_weight is not None:
        given = rows.weighted(sample_weight)
        given = given.counted() if isinstance(given, DaskSource) else given
        column = backend.xp.broadcast_to(given.weights, (*scores.shape[:-1], 1))  # type: ignore[arg-type]
        weights = weights * backend.xp.reshape(column, (-1, 1))
        require_spread(weights)
    varies = ones_where(fit.model.deviations > 0)
    table = _unit_columns(others, weights).mT @ _unit_columns(flat, weights) * varies
    table = cast(backend.xp.clip(table, min=-1.0, max=1.0), scores.dtype)

    names = pca._score_names(k)
    if by_name:
        dims = extra.dims[len(samples) :]
        cells = to_host(table).reshape(*extra.shape[len(samples) :], k)
        return labelled(cells, (*dims, COMPONENT), along(extra, dims))
    if is_frame(extra):
        return frame(
            frame_library(extra), to_host(table), names, source.names, "variable"
        )
    return table


def _as_columns(source: Table, samples: tuple[int, ...]) -> Any:
    shape, n = source.shape, math.prod(samples)
    if shape[: len(samples)] != samples or source.density is not None:
        raise ValueError(
            f"extra has shape {shape}; it must be dense, with leading axes {samples} "
            "as the rows of X have."
        )
    if n < 2:
        raise ValueError(f"X has {n} row(s), and a correlation needs at least 2.")
    return source.backend.xp.reshape(
        source.cells, (n, math.prod(shape[len(samples) :]))
    )


def _unit_columns(cells: Array, weights: Array) -> Array:
    """Centred, weighted and of length 1. A NaN spoils its own column."""
    xp, shares, counted = namespace(cells), weights / sum_down(weights), weights > 0
    for _ in range(2):  # the second step leaves a constant column exactly 0
        cells = xp.where(counted, cells, 0.0)
        cells = cells - shares.mT @ cells
    cells = xp.where(counted, cells, 0.0) * xp.sqrt(shares)
    cells = divide(cells, max_down(xp.abs(cells)))
    return divide(cells, root(sum_down(cells * cells)))
