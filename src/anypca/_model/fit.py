"""The fitted state: one immutable value."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from .._labels.features import Features
from .._platform.ambient import outside_inference_mode
from .._platform.backend import Backend, backend_of, cast
from .._platform.buffers import compact
from .._platform.standard import Array
from .._platform.tracing import (
    is_recorded,
    outside_any_trace,
    stop_gradient,
)
from .._solve.arithmetic import sum_across
from .._solve.lasting import on_host
from .._solve.moments import Moments
from .._solve.settings import KEPT_WIDTH, Settings
from .._solve.solve import solve
from .model import Model
from .parameters import checked_size, checked_whiten, require_streamable
from .unknown import NotFittedError

WHO_HAS_MOMENTS = (
    f"A stream has them. fit keeps them only for up to {KEPT_WIDTH} features and at "
    "least as many rows, and not when it imputes or is batched or differentiable. "
    "truncate drops them, and so does passing through JAX as a pytree."
)

# A row keeps at least 2⁻⁹⁰⁰ of its weight, so that it still counts as a row.
MOST_HALVINGS = 900

# These only say how the moments are read, so the first model's values stand.
MAY_DIFFER_IN_A_MERGE = ("n_components", "whiten", "whiten_ridge")


@dataclass(frozen=True, eq=False)
class Fit:
    """Holds a model, moments to solve for one, or both."""

    settings: Settings
    features: Features
    moments: Moments | None
    # A cache without a lock: threads that race each solve, and get the same model.
    solved: list[Model] = field(default_factory=list)
    # An array on a device without float64, whose moments wait on the host.
    home: Array | None = None
    weighted: bool = False  # whether any of its rows came with `sample_weight`
    last_read: Array | None = None  # with `half_life`: components, whose signs to keep

    @classmethod
    def of(
        cls,
        settings: Settings,
        features: Features,
        moments: Moments | None,
        model: Model,
        weighted: bool,
    ) -> Fit:
        return cls(
            settings,
            features,
            moments,
            [_with_all_features(model, features)],
            None,
            weighted,
        )

    @property
    def _mean(self) -> Array:
        return (self.moments or self.solved[0]).mean

    @property
    def backend(self) -> Backend:
        return backend_of(self._mean if self.home is None else self.home)

    @property
    def width(self) -> int:
        """How many features are not skipped."""
        return self._mean.shape[-1]

    @property
    def count(self) -> int:
        return self.moments.mass.rows if self.moments else self.solved[0].n_samples

    @property
    def bits(self) -> int:
        """Of the float that results are given in."""
        if self.moments:
            return self.moments.result_bits
        return 8 * self.backend.itemsize(self._mean.dtype)

    @property
    def ready(self) -> bool:
        if self.solved or self.moments is None:
            return True
        spread = self.moments.mass.freedom > 0
        return bool(spread) and self.count >= self.settings.rows_needed(self.width)

    @property
    def model(self) -> Model:
        """Of the features that are not skipped."""
        model = self.whole_model
        if self.features.kept is None:
            return model
        return model._replace(components=self.features.compressed(model.components))

    @property
    def whole_model(self) -> Model:
        """With the very array of components that users see, which has all features."""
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
        with (
            outside_any_trace(self.backend, self._mean),
            outside_inference_mode(),
        ):
            roots = self.features.sqrt_weights_on(backend_of(self._mean))
            model = Model.of(*solve(self.moments, self.settings, roots), self.settings)
            model = _with_all_features(model, self.features)
            if self.home is not None:
                model = model.to(self.backend, self.backend.wide)
            if self.last_read is not None:
                model = model._replace(
                    components=_signed_like(self.last_read, model.components)
                )
        if not is_recorded(model.components):  # a tracer must not outlive its trace
            self.solved[:] = [model]
        return model

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the values of a differentiable fit, and leaves its graph."""
        solved = [model.map(stop_gradient) for model in self.solved]
        return {**vars(self), "solved": solved}

    def with_whitening(self, whiten: object, ridge: object) -> Fit:
        """Whitening changes no fitted array, so the two fits share their model."""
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

    def require_mergeable_with(self, settings: Settings) -> Moments:
        if differences := self.settings.differences_from(
            settings, *MAY_DIFFER_IN_A_MERGE
        ):
            raise ValueError(f"merge needs equal parameters; got {differences}.")
        return self.require_moments()

    def merge(self, other: Fit) -> Fit:
        ours = self.require_mergeable_with(other.settings)
        theirs = other.require_moments()
        features = self.features.joined(other.features)
        require_same_place(other.backend, self.backend)
        backend, home = self.backend, None
        with outside_inference_mode():
            if not (
                backend.has_float64
                or (is_recorded(ours.mean) and is_recorded(theirs.mean))
            ):
                ours, theirs, home = on_host(ours), on_host(theirs), home_on(backend)
            moments = ours.merge(theirs)
        weighted = self.weighted or other.weighted
        return Fit(self.settings, features, moments, home=home, weighted=weighted)

    def followed_by(self, later: Fit) -> Fit:
        """A stream with its next rows. With a half-life, those outweigh its own."""
        if (half_life := self.settings.half_life) is None:
            return self.merge(later)
        moments = self.require_moments()
        mass = moments.mass.times(2.0 ** -min(later.count / half_life, MOST_HALVINGS))
        merged = replace(self, moments=moments._replace(mass=mass)).merge(later)
        return replace(
            merged,
            last_read=self.solved[0].components if self.solved else self.last_read,
        )

    def unshared(self) -> Fit:
        """A copy whose components can be flipped on their own."""
        with outside_inference_mode():
            return replace(self, solved=[model.unshared() for model in self.solved])

    def loadings(self) -> Array:
        loadings = self.features.expanded(self.model.loadings(), 0.0).mT
        return compact(loadings, loadings.dtype)

    def truncate(self, count: int) -> Fit:
        with outside_inference_mode():
            settings = replace(self.settings, n_components=count)
            model = self.model.truncate(count)
            return Fit.of(settings, self.features, None, model, self.weighted)


def _with_all_features(model: Model, features: Features) -> Model:
    if features.kept is None:
        return model
    return model._replace(components=features.expanded(model.components, 0.0))


def _signed_like(earlier: Array, components: Array) -> Array:
    xp, k = backend_of(components).xp, min(earlier.shape[0], components.shape[0])
    overlaps = sum_across(components[:k, :] * cast(earlier[:k, :], components.dtype))
    first = xp.where(overlaps < 0, -components[:k, :], components[:k, :])
    return (
        first
        if k == components.shape[0]
        else xp.concat([first, components[k:, :]], axis=0)
    )


def require_same_place(given: Backend, fitted: Backend) -> None:
    if not given.same_place(fitted):
        raise TypeError(
            f"The input is in {given}, and the model in {fitted}. Move the input, or "
            "move the model with pca.to(namespace, device=...)."
        )


def home_on(backend: Backend) -> Array:
    with outside_any_trace(backend):
        return backend.full((0,), 0.0)
