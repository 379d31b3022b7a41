"""Fitting data with NaN: leaving out empty rows and columns, and imputing the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .._labels.features import Features
from .._platform.backend import cast, widen
from .._platform.buffers import compact
from .._platform.host import to_host
from .._platform.standard import Array, DType
from .._platform.tracing import known_false, require_scalar
from .._solve.arithmetic import row_sums, safe_divide
from .._solve.model import Model
from .._solve.power_law import USUAL_DENSE, PowerLaw
from .._solve.route import choose_route
from .._solve.searches import Problem
from .._solve.source import COLUMNS, ROWS, Block, BlockHint, Source
from .._sources.base import BaseSource
from .._sources.opening import with_all_ranks
from .._sources.view import mapped
from .parameters import Missing, Parameters

# These count the NaN in each row, as a list by block, and in each column.
Counts = tuple[list[Array], Array]


def without_empty(
    source: BaseSource, features: Features, option: Missing
) -> tuple[BaseSource | None, Features, bool]:
    """Leave out the rows and the features that are NaN throughout, in one read.

    Returns the source, or None if nothing is left, then the features, and whether the
    rest is free of NaN.
    """
    source = source.with_row_count().with_whole_stack()
    weighed = replace(features, empty=None)
    by_row, by_column = _count_missing(weighed.kept_of(source.detached()))
    xp, weights, d = source.backend.xp, source.weights, by_column.shape[COLUMNS]
    most = require_scalar(xp.max(by_row), f'missing="{option}"') if source.shape[ROWS] else 0
    has_values = by_row < d
    counted = cast(has_values if weights is None else has_values & (weights > 0), by_row.dtype)
    # Count each column's NaN in the remaining rows, summed over any stack.
    in_empty_rows = float(xp.sum(cast(~has_values, by_row.dtype)))
    missing = to_host(by_column).reshape(-1, d).sum(axis=0) - in_empty_rows
    rows = float(xp.sum(counted))
    if source.ranks is not None:
        rows, *by_column_of_all = source.ranks.reduce([rows, *missing.tolist()])
        missing = np.array(by_column_of_all)
    if not rows:
        return None, features, True
    if most == d:
        given = counted if weights is None else counted * weights
        source = source.weighted(given[..., 0]).with_row_count()

    empty = np.zeros(features.width, bool)
    empty[weighed.kept] = missing == rows
    if features.empty is not None:
        if (filled := features.empty & ~empty).any():
            raise ValueError(
                f"X has values at {features.name(int(filled.argmax()))}, which the "
                'stream\'s first rows lack. missing="skip" takes only features that '
                "are NaN in every row."
            )
    elif option == "skip" or empty.any():
        features = replace(features, empty=empty)
    return features.kept_of(source), features, not missing[missing < rows].any()


def without_empty_rows(slab: BaseSource) -> BaseSource:
    """Give weight 0 to the rows of a slab that have no values."""
    has_values = _count_missing(replace(slab, weights=None))[0] < slab.shape[COLUMNS]
    counted = cast(has_values, slab.backend.widest_float)
    return replace(slab, weights=counted if slab.weights is None else counted * slab.weights)


def _count_missing(source: Source) -> tuple[Array, Array]:
    hint = BlockHint(
        ROWS, source.dtype, dense_width=source.shape[COLUMNS] * (source.density is None)
    )
    by_row, by_column = source.fold(partial(_counts, source.dtype), _merged, hint)
    return source.backend.xp.concat(by_row, axis=ROWS), by_column


def _counts(dtype: DType, block: Block) -> Counts:
    by_row, by_column = block.missing_counts(dtype)
    return [by_row], by_column


def _merged(first: Counts, second: Counts) -> Counts:
    return first[0] + second[0], first[1] + second[1]


def require_imputable(source: Source, settings: Parameters) -> None:
    """Refuse data that is past the size limit, before any of it is read."""
    # EM is imported on first use, which keeps `import anypca` quick.
    from .._statistics.missing.estimate import settings_for_filled_data

    n, d = source.shape[-2:]
    choose_route(Problem(n, d, PowerLaw(USUAL_DENSE, d)), settings_for_filled_data(settings))


def imputed_model(source: BaseSource, settings: Parameters, features: Features) -> Model:
    """Fit by EM, which needs float64 and so may move to the host."""
    from .._statistics.missing.estimate import estimate
    from .._statistics.missing.observed import ObservedColumns

    backend = source.backend
    if not backend.has_float64:
        return imputed_model(source.on_host(), settings, features).to(backend, source.dtype)
    columns = ObservedColumns.of(source := as_dense(source))
    if known_false(columns.counts > 0):
        raise ValueError(
            f"These rows have no values in {source.first_flagged(columns.counts == 0)}, which "
            "other rows have. Skip it with a feature_weight of 0"
            + (", or fit each matrix alone." if settings.batched else ".")
        )
    sqrt_feature_weights = features.sqrt_weights_on(backend)

    def filled(function: Callable[[Source, int], Array]) -> Source:
        own = source if source.ranks is None else source.storage
        return with_all_ranks(mapped(own, function, stored_epsilons=None))

    data, spectrum, observed_fraction = estimate(
        source, columns, settings, sqrt_feature_weights, filled
    )
    model = Model.of(data, spectrum, settings)
    left = data.variances - spectrum.variances.mT @ widen(spectrum.axes) ** 2
    # The floor is for columns where that difference has cancelled to rounding.
    left = backend.xp.maximum(left, 64 * data.moments.epsilon * data.variances)
    return model._replace(
        noise_shares=cast(safe_divide(left, row_sums(left))[..., 0, :], model.mean.dtype),
        observed_fraction=compact((0 * data.rank + observed_fraction)[..., 0, 0], model.mean.dtype),
    )


def as_dense(source: BaseSource) -> BaseSource:
    return source if source.density is None else mapped(source, _dense)


def _dense(slab: Source, axis: int) -> Array:
    hint = BlockHint(axis, slab.dtype, dense_width=slab.shape[ROWS + COLUMNS - axis])
    return slab.map(lambda block: block.dense(slab.dtype), hint)
