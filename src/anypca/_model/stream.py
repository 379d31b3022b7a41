"""A stream between its batches.

Adding a batch to the moments costs several passes over a d×d matrix, whatever its
height. So small batches are checked, copied and kept until there are enough of them, or
until a result is read.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .._labels.features import Features
from .._labels.reading import Input
from .._platform.ambient import computing_on, outside_inference_mode
from .._platform.backend import Backend
from .._platform.tracing import fails, is_recorded, surely, untraceable
from .._solve.lasting import lasting
from .._solve.measure import Request, column_sizes, measure
from .._solve.route import require_streamable_width
from .._solve.settings import Settings
from .._solve.source import ROWS
from .._sources.arrays import ArraySource
from .._sources.base import BaseSource
from .._sources.batches import require_not_collated
from .._sources.opening import with_all_ranks
from .fit import Fit, home_on, require_same_place
from .fitting import counted_values, decayed, read_more, read_to_fit
from .parameters import refuse, require_streamable

# The buffer is full at this many rows for each column, or this many values if that is
# more. In float32 that is the memory of two sets of moments.
BUFFER_ROWS_PER_COLUMN, LEAST_BUFFER_VALUES = 4, 2**18


class Batch(NamedTuple):
    """Rows that were checked, and copied so that the caller may overwrite theirs."""

    settings: Settings
    features: Features
    rows: ArraySource
    weighted: bool


@dataclass(frozen=True, eq=False)
class Buffered:
    """A stream with batches that are not yet in its moments. It is immutable too."""

    earlier: Fit | None
    batches: tuple[Batch, ...]
    features: Features
    height: int  # of all the batches
    cache: list[Fit] = field(default_factory=list)  # Threads that race get equal fits.

    @property
    def settings(self) -> Settings:
        return (self.earlier or self.batches[0]).settings

    @property
    def backend(self) -> Backend:
        return self.batches[0].rows.backend

    def folded(self) -> Fit:
        if not self.cache:
            with computing_on(self.backend), outside_inference_mode():
                weighted = any(batch.weighted for batch in self.batches)
                rows = _concatenated([batch.rows for batch in self.batches])
                new = _measured(self.settings, self.features, rows, weighted)
                assert new is not None
                self.cache[:] = [self.earlier.followed_by(new) if self.earlier else new]
        return self.cache[0]

    def __reduce__(self) -> Any:
        return _itself, (self.folded(),)


def _itself(fit: Fit) -> Fit:
    return fit


Stream = Fit | Buffered


def read_batch(stream: Stream | None, settings: Settings, X: Any) -> Input | None:
    """None if it is an empty list."""
    require_streamable(settings)
    if isinstance(stream, Fit):
        stream.require_moments()
    if isinstance(X, list | tuple) and not X:
        return None
    require_not_collated(X)
    if stream is None:
        return read_to_fit(X, settings)
    return read_more(X, stream.features, settings, stream.backend)


def checked_batch(
    stream: Stream | None,
    settings: Settings,
    feature_weight: Any,
    data: Input | None,
    weights: Any,
) -> Fit | Batch | None:
    """A small batch's rows or a large one's moments. None if it has no rows."""
    if data is None or (data.source.shape[ROWS] == 0 and data.source.ranks is None):
        return None
    if stream is None:
        features = data.features.with_weights(feature_weight)
    else:
        features = stream.features.with_labels_of(data.features)

    with outside_inference_mode():
        source, features, _ = counted_values(settings, data.weighted(weights), features)
        if source is None:
            return None
        source, (height, width) = source.detached(), source.shape
        if isinstance(settings.n_components, int) and settings.n_components > width:
            refuse("n_components", settings.n_components, f"at most n_features={width}")
        require_streamable_width(width)
        if not (2 * height < _capacity(width) and _can_wait(source)):
            return _measured(settings, features, source, weights is not None)
        assert isinstance(source, ArraySource)
        return Batch(settings, features, _checked_copy(source), weights is not None)


def with_batch(stream: Stream | None, batch: Fit | Batch) -> Stream:
    if isinstance(stream, Buffered) and (
        isinstance(batch, Fit)
        or stream.cache
        or not _go_together(stream.batches[0].rows, batch.rows)
    ):
        stream = stream.folded()
    if isinstance(batch, Fit):
        return batch if stream is None else as_fit(stream).followed_by(batch)

    features, (height, width) = batch.features, batch.rows.shape
    if stream is not None:  # Two threads may each have read a first batch.
        require_same_place(batch.rows.backend, stream.backend)
        features = stream.features.joined(features)
    if isinstance(stream, Buffered):
        longer = Buffered(
            stream.earlier, (*stream.batches, batch), features, stream.height + height
        )
    else:
        longer = Buffered(stream, (batch,), features, height)
    return longer.folded() if longer.height >= _capacity(width) else longer


def as_fit(stream: Stream) -> Fit:
    return stream.folded() if isinstance(stream, Buffered) else stream


def _capacity(width: int) -> int:
    return max(BUFFER_ROWS_PER_COLUMN * width, LEAST_BUFFER_VALUES // width)


def _can_wait(source: BaseSource) -> bool:
    """JAX would compile anew for each number of batches."""
    if not isinstance(source, ArraySource) or source.backend.compiles or source.ranks:
        return False
    return source.weights is None or surely(source.backend.xp.max(source.weights) > 0)


def _checked_copy(source: ArraySource) -> ArraySource:
    xp, (cells, weights, _) = source.backend.xp, (block := source.as_block())
    if weights is None and source.density is None:
        cells = xp.astype(cells, cells.dtype, copy=True)
    else:
        cells = block.dense(source.dtype)
    if fails(xp.isfinite(xp.sum(cells, dtype=source.dtype))):
        column_sizes(source)
    weights = None if weights is None else xp.astype(weights, weights.dtype, copy=True)
    return ArraySource(
        cells, source.dtype, source.backend, source.stored_epsilons, weights
    )


def _go_together(a: ArraySource, b: ArraySource) -> bool:
    epsilons: Any = (a.stored_epsilons, b.stored_epsilons)
    alike = epsilons[0] is epsilons[1] or np.array_equal(*epsilons)
    return bool(a.cells.dtype == b.cells.dtype and alike)


def _concatenated(batches: list[ArraySource]) -> ArraySource:
    backend, weights = batches[0].backend, None
    if any(batch.weights is not None for batch in batches):
        each = [
            backend.full((x.shape[ROWS], 1), 1.0) if x.weights is None else x.weights
            for x in batches
        ]
        weights = backend.xp.concat(each, axis=ROWS)
    cells = backend.xp.concat([batch.cells for batch in batches], axis=ROWS)
    return replace(batches[0], cells=cells, weights=weights)


def _measured(
    settings: Settings, features: Features, source: BaseSource, weighted: bool
) -> Fit | None:
    backend, home = source.backend, None
    if not (backend.has_float64 or is_recorded(source.cells)):
        source, home = source.on_host(), home_on(backend)
    source = with_all_ranks(decayed(source, settings.half_life))
    moments = measure(source, Request(source.backend.wide, True, settings))
    if not isinstance(moments.mass.total, float):
        raise untraceable("A weighted stream")
    if moments.mass.rows == 0:
        return None
    moments = lasting(source, moments, settings)
    return Fit(
        settings,
        features,
        moments,
        home=home,
        weighted=weighted or settings.half_life is not None,
    )
