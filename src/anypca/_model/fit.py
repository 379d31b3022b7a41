"""What some rows gave: their moments, their model, or both. It is never written to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._labels.features import Features
from .._platform.arrays import require_same_device
from .._platform.backend import Backend, backend_of, cast
from .._platform.buffers import compact
from .._platform.context import computing_on, outside_inference_mode, own_copy
from .._platform.host import move
from .._platform.standard import Array
from .._platform.tracing import is_in_graph, outside_any_trace, stop_gradient
from .._solve.arithmetic import row_sums
from .._solve.checks import checked_size, checked_whiten
from .._solve.model import Model
from .._solve.moments.moments import Moments
from .._solve.settings import MAX_KEPT_MOMENTS_WIDTH
from .._solve.solve import solve
from . import shared
from .batch import Float32History
from .decay import decay_after
from .light_rows import widened_for
from .parameters import Parameters, require_streamable
from .truncation import truncated
from .unknown import NotFittedError
from .without_float64 import on_host

WHO_HAS_MOMENTS = (
    f"A stream has them. fit keeps them only for up to {MAX_KEPT_MOMENTS_WIDTH} "
    "features and at least as many rows, and not when it imputes or is batched or "
    "differentiable. truncate drops them, and so does passing through JAX as a "
    "pytree."
)

# These only affect how the moments are read, so the first model's values are used.
MAY_DIFFER_IN_A_MERGE = ("n_components", "whiten", "whiten_ridge")


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Holds a model, or moments from which to solve for one, or both."""

    settings: Parameters
    features: Features
    moments: Moments | None
    # This caches the model. It needs no lock, since racing threads get equal models.
    solved: list[Model] = field(default_factory=list)
    # For a device without float64 the moments are kept on the host, and this empty
    # array remembers the device.
    device_marker: Array | None = None
    weighted: bool = False  # Some of the rows came with weights.
    # With `half_life`, the next components take their signs from these.
    last_read: Array | None = None
    # This speeds up a stream's next batch. `save` and `to` leave it behind.
    history: Float32History = field(default_factory=Float32History)
    # If other ranks hold some of the rows too, these add up to the moments.
    parts: shared.Parts = ()
    # If a `sample_weight` was given, this is the least positive one. It is not saved.
    lightest: float | None = None
    # This keeps what the statistics work out from the model. A changed fit starts without it.
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        settings: Parameters,
        features: Features,
        moments: Moments | None,
        model: Model,
        weighted: bool,
    ) -> Fit:
        # Moments are kept apart from their model only in numpy, for a device without float64.
        is_apart = moments and type(moments.mean) is not type(model.mean)
        marker = marker_for(moments, backend_of(model.mean)) if is_apart else None
        return cls(
            settings, features, moments, [_with_all_features(model, features)], marker, weighted
        )

    @property
    def _mean(self) -> Array:
        return (self.moments or self.solved[0]).mean

    @property
    def backend(self) -> Backend:
        if self.device_marker is not None:
            return backend_of(self.device_marker)
        return backend_of((self.moments or self.solved[0]).mean)

    @property
    def width(self) -> int:
        """The number of features that are not skipped."""
        return self._mean.shape[-1]

    @property
    def count(self) -> int:
        return self.moments.weight_sums.rows if self.moments else self.solved[0].n_samples

    @property
    def bits(self) -> int:
        """The size of the floats that results are given in."""
        if self.moments:
            return self.moments.result_bits
        return 8 * self.backend.itemsize(self._mean.dtype)

    @property
    def ready(self) -> bool:
        if self.solved or self.moments is None:
            return True
        spread = self.moments.weight_sums.dof > 0
        return bool(spread) and self.count >= self.settings.rows_needed(self.width)

    @property
    def model(self) -> Model:
        """The model of the features that are not skipped."""
        model = self.whole_model
        if self.features.kept is None:
            return model
        return model._replace(components=self.features.compressed(model.components))

    @property
    def whole_model(self) -> Model:
        """The model whose components have all d features, solved on first use."""
        if self.solved:
            model, settings = self.solved[0], self.settings
            if model.whiten == settings.whiten and model.ridge == settings.whiten_ridge:
                return model
            return model._replace(whiten=settings.whiten, ridge=settings.whiten_ridge)
        if self.moments is None or not self.ready:
            needed = max(self.settings.rows_needed(self.width), self.count + 1)
            raise NotFittedError(
                f"This PCA has seen {self.count} row(s), and n_components="
                f"{self.settings.n_components!r} needs at least {needed}. Give "
                "partial_fit more rows."
            )
        backend = self.backend
        with (
            computing_on(backend),
            outside_any_trace(backend, self._mean),
            outside_inference_mode(),
        ):
            sqrt_feature_weights = self.features.sqrt_weights_on(backend_of(self._mean))
            model = solve(self.moments, self.settings, sqrt_feature_weights).model(self.settings)
            if self.lightest is not None:
                model = widened_for(model, self.lightest, self.moments.weight_sums)
            model = _with_all_features(model, self.features)
            if self.device_marker is not None:
                model = model.to(self.backend, self.backend.widest_float)
            if self.last_read is not None:
                model = model._replace(components=_signed_like(self.last_read, model.components))
        # A tracer must not be cached, or it would outlive its trace.
        if not is_in_graph(model.components):
            self.solved[:] = [model]
        return model

    def __getstate__(self) -> dict[str, Any]:
        """Detach a differentiable fit from its graph, for a pickle or a deep copy."""
        solved, moments = [model.map(stop_gradient) for model in self.solved], self.moments
        if self.backend.is_gpu:  # Arrays that came there in one copy would each pickle all of it.
            solved = [model.map(own_copy) for model in solved]
            moments = moments and moments.map(own_copy)
        return {**vars(self), "solved": solved, "moments": moments, "cache": {}}

    def with_whitening(self, whiten: object, ridge: object) -> Fit:
        """Change the whitening.

        No fitted array depends on it, so the model is shared.
        """
        if whiten is self.settings.whiten and ridge == self.settings.whiten_ridge:
            return self
        settings = replace(
            self.settings,
            whiten=checked_whiten(whiten),
            whiten_ridge=checked_size("whiten_ridge", ridge),
        )
        return replace(self, settings=settings)

    def require_moments(self) -> Moments:
        require_streamable(self.settings)
        if self.moments is None:
            raise ValueError(
                "This PCA has no moments, so it cannot take more rows without "
                f"forgetting its own. {WHO_HAS_MOMENTS} Start a new PCA with "
                "fit_batches or partial_fit."
            )
        return self.moments

    def require_mergeable_with(self, settings: Parameters) -> Moments:
        if differences := self.settings.differences_from(settings, *MAY_DIFFER_IN_A_MERGE):
            raise ValueError(f"merge needs equal parameters; got {differences}.")
        return self.require_moments()

    @property
    def all_parts(self) -> shared.Parts:
        return self.parts or (shared.Part(self.require_moments()),)

    def with_moments(self, function: Callable[[Moments], Moments]) -> Fit:
        """Apply a function to the moments, and to those of each part."""
        parts = tuple(part._replace(moments=function(part.moments)) for part in self.parts)
        return replace(self, moments=self.moments and function(self.moments), parts=parts)

    def shared_by(self, mesh: tuple[int, ...] | None) -> Fit:
        """Note that all the ranks of this mesh, if there is one, have these rows."""
        if mesh is None or self.moments is None:
            return self
        return replace(self, parts=(shared.shared_part(self.moments, mesh),))

    def merge(self, other: Fit) -> Fit:
        return self._joined(other, lambda ours, theirs: shared.merged(ours + theirs))

    def followed_by(self, later: Fit) -> Fit:
        """Add later rows to a stream. With a half-life, the earlier weights decay first."""
        half_life = self.settings.half_life
        decay = 1.0 if half_life is None else decay_after(later.count, half_life)
        fit = self._joined(later, lambda ours, theirs: shared.followed_by(ours, theirs[0], decay))
        last_read = None if half_life is None else self.components_last_read
        return replace(fit, last_read=last_read, history=later.history)

    def _joined(
        self, other: Fit, join: Callable[[shared.Parts, shared.Parts], shared.Parts]
    ) -> Fit:
        means = (self.require_mergeable_with(other.settings).mean, other.require_moments().mean)
        features, backend = self.features.joined(other.features), self.backend
        require_same_device(other.backend, backend)
        with outside_inference_mode():
            both = [self, other]
            if not (backend.has_float64 or all(map(is_in_graph, means))):
                both = [fit.with_moments(on_host) for fit in both]
            parts = join(both[0].all_parts, both[1].all_parts)
            moments, weights = shared.total(parts), (self.lightest, other.lightest)
            return Fit(
                self.settings,
                features,
                moments,
                device_marker=marker_for(moments, backend),
                weighted=self.weighted or other.weighted,
                parts=parts if any(part.name for part in parts) else (),
                lightest=min(x or 1.0 for x in weights) if any(weights) else None,
            )

    @property
    def components_last_read(self) -> Array | None:
        return self.solved[0].components if self.solved else self.last_read

    def with_only(self, model: Model) -> Fit:
        """Return a fit of the same features that has this model, and no moments."""
        return Fit(self.settings, self.features, None, [model], weighted=self.weighted)

    def loadings(self) -> Array:
        loadings = self.features.expanded(self.model.loadings(), 0.0).mT
        return compact(loadings, loadings.dtype)

    def truncate(self, count: int) -> Fit:
        with outside_inference_mode():
            settings = replace(self.settings, n_components=count)
            model = truncated(self.model, count)
            return Fit.of(settings, self.features, None, model, self.weighted)


def _with_all_features(model: Model, features: Features) -> Model:
    if features.kept is None:
        return model
    return model._replace(components=features.expanded(model.components, 0.0))


def _signed_like(earlier: Array, components: Array) -> Array:
    """Flip each component that points away from its earlier version."""
    xp = backend_of(components).xp
    k = min(earlier.shape[0], components.shape[0])
    overlaps = row_sums(components[:k, :] * cast(earlier[:k, :], components.dtype))
    first = xp.where(overlaps < 0, -components[:k, :], components[:k, :])
    return first if k == components.shape[0] else xp.concat([first, components[k:, :]], axis=0)


def device_marker_on(backend: Backend) -> Array:
    with outside_any_trace(backend):
        return move(np.zeros(0), backend, backend.widest_float)


def marker_for(moments: Moments | None, backend: Backend) -> Array | None:
    """Return a fit's `device_marker`, which it needs if its moments are elsewhere."""
    elsewhere = moments and not backend_of(moments.mean).same_device(backend)
    return device_marker_on(backend) if elsewhere else None
