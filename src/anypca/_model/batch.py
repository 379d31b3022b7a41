"""Measuring the moments of one batch of a stream, in the cheapest way that serves.

Where `methods` finds that float32 products are worth checking, the rows so far show which
directions those must treat apart, and each later batch tries them first. Any other batch is
measured as a fit would be, in the precision that needs no check.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .._platform.tracing import is_in_graph
from .._solve.methods import checked_products_saving, goes_to_host
from .._solve.moments.checked import checked_moments
from .._solve.moments.directions import Directions, choose_directions, guess_directions
from .._solve.moments.measure import measure_moments
from .._solve.moments.moments import Moments
from .._solve.moments.request import MomentsRequest
from .._solve.precision import accurate_precision, precision_for
from .._sources.arrays import ArraySource
from .._sources.base import BaseSource
from .._sources.opening import with_all_ranks
from .decay import with_decay_weights
from .parameters import Parameters
from .without_float64 import on_host, with_square_root

LEAST_ESTIMATE = 4  # The directions are found from at least this many rows for each column.
# Their `eigh` takes as long as a product of this many, so a shorter stream would not repay it.
LEAST_STREAM = 16

# After this many failed checks in a row the directions are given up.
MOST_FAILURES = 2


class Float32History(NamedTuple):
    """What a stream has learnt about float32 products. It affects only the time."""

    directions: Directions | None = None
    failures: int = 0
    # New directions are not sought before the stream has this many rows. It doubles, so
    # that data which needs float64 wastes little.
    next_search: int = 0


def batch_moments(
    source: BaseSource, settings: Parameters, earlier: Moments | None, history: Float32History
) -> tuple[Moments, Float32History]:
    """Measure a batch, under any half-life. `earlier` are the moments of the rows before it."""
    source = source.on_host() if goes_to_host(source, settings.half_life) else source
    source = with_decay_weights(source, settings.half_life)
    if source.ranks is not None or not (spare := checked_products_saving(source)):
        return _accurate(source, settings), history

    backend, (n, d) = source.backend, source.shape
    seen = earlier.weight_sums.rows if earlier else 0
    request = MomentsRequest.of(
        source, precision_for(backend, source.dtype, source.dtype), True, settings
    )
    with source.repeated_passes(request.hint(source)):
        # A long first batch tries what a few rows suggest, which saves an `eigh` if it serves.
        if history.next_search == 0 and n >= LEAST_STREAM * d and backend.has_float64:
            guessed = guess_directions(source, spare)
            if guessed and (moments := checked_moments(source, request, guessed)):
                return moments, Float32History(guessed, 0, 1)
        if not history.directions and seen + n >= max(history.next_search, LEAST_STREAM * d):
            estimate = earlier if seen >= LEAST_ESTIMATE * d else None
            estimate = estimate or _accurate(
                _sample(source, max(LEAST_ESTIMATE * d, n // 16)), settings
            )
            history = Float32History(choose_directions(estimate, n, spare), 0, 2 * (seen + n))
        moments = history.directions and checked_moments(source, request, history.directions)
    if moments:
        return moments, history._replace(failures=0)
    if history.directions:
        history = history._replace(failures=history.failures + 1)
        if history.failures == MOST_FAILURES:
            history = history._replace(directions=None)
    return _accurate(source, settings), history


def _sample(source: BaseSource, count: int) -> ArraySource:
    values, weights, _ = source.sample(count)
    return ArraySource(values, source.dtype, source.backend, weights=weights)


def _accurate(source: BaseSource, settings: Parameters) -> Moments:
    """Measure moments that need no check. Without float64, they end on the host."""
    ends_on_host = not (source.backend.has_float64 or is_in_graph(source.storage))
    # Float32 must then keep the range of each column, in case a `refit` scales them.
    settings = replace(settings, scale=True) if ends_on_host else settings
    source = with_all_ranks(source)
    request = MomentsRequest.of(source, accurate_precision(source), True, settings)
    moments = with_square_root(source, measure_moments(source, request), settings)
    if not ends_on_host:
        return moments
    return on_host(moments._replace(rounding_sensitivity=0 * moments.squares))
