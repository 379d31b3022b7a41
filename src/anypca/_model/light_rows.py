"""Keeping rows of little weight inside the span of a singular model.

The span's margin allows one row of average weight to hold all of a variance that was taken for
null. A lighter row can lie further out and still add no more, so it needs a wider margin.
"""

from __future__ import annotations

import math
from functools import partial

from .._platform.backend import cast, namespace
from .._platform.standard import Array
from .._platform.tracing import known_false, read_scalar
from .._solve.arithmetic import column_maxima, indicator, row_sums
from .._solve.model import Model
from .._solve.moments.moments import WeightSums
from .._solve.source import ROWS, Block, BlockHint
from .._sources.base import BaseSource
from .._sources.opening import with_all_ranks
from .._statistics.span import is_singular

MOST_WIDENING = 1e15  # Any row is then inside, and float32 does not overflow.
SLIGHT_WIDENING = 1.01  # Equal weights stay below this, and need no pass over the rows.


def lightest_weight(source: BaseSource) -> float:
    """Return the least positive weight, on any rank."""
    weights, least = source.with_row_count().weights, 1.0
    if weights is not None and weights.shape[ROWS]:
        xp = namespace(weights)
        least = read_scalar(xp.min(xp.where(weights > 0, weights, math.inf)), 1.0)
    return least if source.ranks is None else float(source.ranks.reduce([least], "MIN")[0])


def _widening(lightest: float, sums: WeightSums) -> float:
    """Return how many times as far out as an average row the lightest one could lie."""
    ratio = (sums.total / sums.rows / lightest) ** 0.5
    factor = ratio if isinstance(ratio, float) else read_scalar(namespace(ratio).max(ratio), 1.0)
    return min(max(factor, 1.0), MOST_WIDENING)


def widened_for(model: Model, lightest: float, sums: WeightSums) -> Model:
    """Widen the margin for the worst case, where the rows are gone and only this is known."""
    assert model.rounding is not None
    return model._replace(rounding=model.rounding * _widening(lightest, sums))


def with_rows_inside(model: Model, source: BaseSource, centred: bool, complete: bool) -> Model:
    """Widen the margin only as far as these rows need, which takes a pass if there is any doubt."""
    live = row_sums(indicator(model.deviations[..., None, :] > 0))
    if not known_false(~is_singular(model) | (live >= model.n_samples - centred)):
        return model
    rows, lightest = with_all_ranks(source.with_row_count().detached()), lightest_weight(source)
    widening = _widening(lightest, rows.weight_sums())
    assert model.rounding is not None
    if source.read_once or not complete or widening < SLIGHT_WIDENING:
        return model._replace(rounding=model.rounding * widening)
    xp, wide = source.backend.xp, model.astype(source.backend.widest_float)
    wide = wide if source.has_whole_columns else wide.map(source.replicated)
    hint = BlockHint(ROWS, wide.mean.dtype, dense_width=source.shape[-1])
    needed = rows.fold(partial(_largest_residuals, wide), xp.maximum, hint) / model.n_samples**0.5
    return model._replace(
        rounding=xp.maximum(model.rounding, cast(needed[..., 0, :], model.mean.dtype))
    )


def _largest_residuals(model: Model, block: Block) -> Array:
    xp, axes = namespace(model.mean), model.live_components()
    left = model.standardise(block.dense(model.mean.dtype))
    for _ in range(2):  # The axes are not exactly orthonormal.
        left = left - (left @ axes.mT) @ axes
    left = xp.abs(left) if block.weights is None else xp.where(block.weights > 0, xp.abs(left), 0.0)
    return column_maxima(xp.concat([left, 0 * model.mean[..., None, :]], axis=ROWS))
