"""The weights that `half_life` gives to rows."""

from __future__ import annotations

from .._solve.arithmetic import column_sums, indicator
from .._solve.source import ROWS
from .._sources.base import BaseSource

# With `half_life`, a row keeps at least 2⁻⁹⁰⁰ of its weight, so that it is still
# counted.
MAX_HALVINGS = 900


def with_decay_weights(source: BaseSource, half_life: float | None) -> BaseSource:
    """Halve a row's weight for every `half_life` later rows of positive weight."""
    if half_life is None:
        return source
    source, backend = source.with_row_count(), source.backend
    weights = source.weights
    weights = backend.full((source.shape[ROWS], 1), 1.0) if weights is None else weights
    counted = indicator(weights > 0)
    after = column_sums(counted) - backend.xp.cumulative_sum(counted, axis=ROWS)
    if source.ranks is not None:
        after = after + source.ranks.before_and_after(float(column_sums(counted)))[1]
    # float32 ends near 2⁻¹²⁶, so there the limit is 100 halvings.
    most = MAX_HALVINGS if backend.has_float64 else MAX_HALVINGS // 9
    halvings = backend.xp.clip(after / half_life, max=most)
    return source.weighted((weights * 2.0**-halvings)[..., 0]).with_row_count()


def decay_after(rows: int, half_life: float) -> float:
    """Return the factor on a row's weight, once this many later rows have come."""
    return float(2.0 ** -min(rows / half_life, MAX_HALVINGS))
