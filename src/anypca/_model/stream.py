"""The state of a stream between its batches.

Adding a batch to the moments costs several passes over a d×d matrix, whatever its
height. So small batches are checked, copied and buffered, until there are enough of
them or a result is read.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._labels.features import Features
from .._labels.reading import Input
from .._platform.arrays import is_plain_tensor, require_same_device
from .._platform.backend import Backend
from .._platform.context import computing_on, outside_inference_mode
from .._platform.tracing import outside_any_trace, stop_gradient, tracing_error
from .._solve.checks import raise_bad_parameter
from .._solve.size_limits import require_streamable_width
from .._solve.source import ROWS
from .._sources.arrays import ArraySource
from .._sources.base import BaseSource
from .._sources.batches import require_not_collated
from .._sources.memory import in_memory
from . import buffer
from .batch import Float32History, batch_moments
from .fit import Fit, marker_for
from .fitting import read_more_training_data, read_training_data, without_skipped
from .light_rows import lightest_weight
from .parameters import Parameters, require_streamable


class Batch(NamedTuple):
    """Rows that were checked, and copied so that the caller may overwrite theirs."""

    settings: Parameters
    features: Features
    rows: ArraySource
    weighted: bool


@dataclass(frozen=True, eq=False, repr=False)
class BufferedStream:
    """A stream with batches that are not yet in its moments.

    It is immutable, as `Fit` is.
    """

    earlier: Fit | None
    settings: Parameters
    batches: tuple[ArraySource, ...]
    weighted: bool
    features: Features
    height: int  # This counts the rows of all the batches.
    # Racing threads get equal fits, so this needs no lock.
    cache: list[Fit] = field(default_factory=list)

    @property
    def backend(self) -> Backend:
        return self.batches[0].backend

    def flushed(self) -> Fit:
        """Return the fit with all the buffered rows in its moments."""
        if not self.cache:
            with computing_on(self.backend), outside_inference_mode():
                rows = buffer.joined(self.batches, lazily=True)
                new = _measured(self.settings, self.features, rows, self.weighted, self.earlier)
                assert new is not None
                self.cache[:] = [self.earlier.followed_by(new) if self.earlier else new]
        return self.cache[0]

    def __reduce__(self) -> Any:
        return _itself, (self.flushed(),)


def _itself(fit: Fit) -> Fit:
    return fit


Stream = Fit | BufferedStream


def read_batch(stream: Stream | None, settings: Parameters, X: Any) -> Input | None:
    """Read a batch, and check its features. An empty list gives None."""
    require_streamable(settings)
    if isinstance(X, list | tuple) and not X:
        return None
    require_not_collated(X)
    if stream is None:
        return read_training_data(X, settings)
    return read_more_training_data(X, stream.features, settings, stream.backend)


def checked_batch(
    stream: Stream | None,
    settings: Parameters,
    feature_weight: Any,
    data: Input | None,
    weights: Any,
) -> Fit | Batch | None:
    """Return a small batch's rows, or a large one's moments. No rows give None."""
    if data is None or (data.source.shape[ROWS] == 0 and data.source.ranks is None):
        return None
    if stream is None:
        features = data.features.with_weights(feature_weight)
    else:
        features = stream.features.with_labels_of(data.features)
        features.require_labels_of(feature_weight, stream.features)

    with outside_inference_mode():
        source, features, _ = without_skipped(settings, data.weighted(weights), features)
        if source is None:
            return None
        source, width = source.detached(), source.shape[-1]
        if isinstance(settings.n_components, int) and settings.n_components > width:
            raise_bad_parameter(
                "n_components",
                settings.n_components,
                f"at most n_features={width}",
                settings.advice_on_count(),
            )
        require_streamable_width(width, settings)
        mesh = data.samples.mesh
        if not (mesh is None and buffer.can_wait(source)):
            earlier = stream.earlier if isinstance(stream, BufferedStream) else stream
            fit = _measured(settings, features, source, weights is not None, earlier)
            return fit and fit.shared_by(mesh)
        assert isinstance(source, ArraySource)
        return Batch(settings, features, buffer.checked_copy(source), weights is not None)


def ordinary_batch(stream: Stream | None, settings: Parameters, X: Any) -> Batch | None:
    """Check a small, plain matrix that needs nothing else done to it. Anything else gives None."""
    if stream is None or not (type(X) is np.ndarray or is_plain_tensor(X)):
        return None
    old, features = stream.settings, stream.features
    is_same = old is settings or (old == settings and old.seed == settings.seed)
    if not (is_same and old.missing == "raise" and features.weights is None):
        return None
    if features.sample_axes is not None or X.shape[1:] != features.shape:
        return None
    if isinstance(stream, Fit) and stream.moments is None:
        return None
    rows = in_memory(stop_gradient(X))
    if not (X.shape[0] and rows.backend is stream.backend and buffer.can_wait(rows)):
        return None
    with outside_inference_mode():
        return Batch(old, features, buffer.checked_copy(rows), False)


def with_batch(stream: Stream | None, batch: Fit | Batch) -> Stream:
    """Add a checked batch to a stream. The caller holds the model's lock."""
    if isinstance(stream, BufferedStream) and (
        isinstance(batch, Fit)
        or stream.cache
        or not buffer.go_together(stream.batches[0], batch.rows)
    ):
        stream = stream.flushed()
    if isinstance(batch, Fit):
        return batch if stream is None else as_fit(stream).followed_by(batch)

    features, (height, width) = batch.features, batch.rows.shape
    if stream is not None and stream.features is not features:  # Threads may have raced.
        require_same_device(batch.rows.backend, stream.backend)
        features = stream.features.joined(features)
    if isinstance(stream, BufferedStream):
        earlier, rows = stream.earlier, buffer.with_another(stream.batches, batch.rows)
        weighted, height = stream.weighted or batch.weighted, stream.height + height
    else:
        earlier, rows, weighted = stream, (batch.rows,), batch.weighted
    settings = (stream or batch).settings
    longer = BufferedStream(earlier, settings, rows, weighted, features, height)
    return longer.flushed() if height >= buffer.capacity(width) else longer


def as_fit(stream: Stream) -> Fit:
    return stream.flushed() if isinstance(stream, BufferedStream) else stream


def _measured(
    settings: Parameters,
    features: Features,
    source: BaseSource,
    weighted: bool,
    earlier: Fit | None,
) -> Fit | None:
    """Measure the moments of the rows that follow an earlier fit's."""
    known, history = (earlier.moments, earlier.history) if earlier else (None, Float32History())
    with outside_any_trace(source.backend, source.storage):
        moments, history = batch_moments(source, settings, known, history)
    if not isinstance(moments.weight_sums.total, float):
        raise tracing_error("A weighted stream")
    if moments.weight_sums.rows == 0:
        return None
    return Fit(
        settings,
        features,
        moments,
        device_marker=marker_for(moments, source.backend),
        weighted=weighted or settings.half_life is not None,
        history=history,
        lightest=lightest_weight(source) if weighted else None,
    )
