"""The fitted state: one immutable value, and the ways to get from one to the next."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from .._platform.ambient import plain_arithmetic
from .._platform.backend import Backend, backend_of, cast, is_array
from .._platform.standard import Array
from .._platform.tracing import (
    fails,
    is_recorded,
    outside_any_trace,
    stop_gradient,
    untraceable,
)
from .._solve import gradients
from .._solve.lasting import lasting, on_host
from .._solve.measure import Request, measure
from .._solve.moments import Moments
from .._solve.plan import reads_once
from .._solve.route import require_streamable_width
from .._solve.settings import KEPT_WIDTH, Settings
from .._solve.solve import solve
from .._solve.source import COLUMNS, Block
from .._sources import gate
from .._sources.arrays import ArraySource
from .._sources.dask import DaskSource
from .._sources.frames import require_same_names
from .._sources.table import Names, Table
from .._sources.weights import require_spread
from .missing import fit_with_holes
from .model import Model
from .parameters import refuse, require_streamable


class NotFittedError(ValueError, AttributeError):
    """A result was asked of a model that has not seen enough rows."""


@dataclass(frozen=True, eq=False)
class Fit:
    """Holds a model, moments to solve for one, or both."""

    settings: Settings
    names: Names | None
    moments: Moments | None
    # A cache without a lock: threads that race each solve, and get the same model.
    solved: list[Model] = field(default_factory=list)
    # An array on a device without float64, whose moments wait on the host.
    home: Array | None = None

    @property
    def _mean(self) -> Array:
        return (self.moments or self.solved[0]).mean

    @property
    def backend(self) -> Backend:
        return backend_of(self._mean if self.home is None else self.home)

    @property
    def width(self) -> int:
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
        if self.solved:
            return self.solved[0]
        if self.moments is None or not self.ready:
            needed = max(self.settings.rows_needed(self.width), self.count + 1)
            raise NotFittedError(
                f"This PCA has seen {self.count} row(s), and n_components="
                f"{self.settings.n_components!r} needs at least {needed}. Give "
                "partial_fit more rows."
            )
        with (
            outside_any_trace(self.backend, self._mean),
            plain_arithmetic(self.backend, lasting=True),
        ):
            model = Model.of(*solve(self.moments, self.settings), self.settings)
            if self.home is not None:
                model = model.to(self.backend, self.backend.wide)
        if not is_recorded(model.components):  # a tracer must not outlive its trace
            self.solved[:] = [model]
        return model

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the values of a differentiable fit, and leaves its graph."""
        solved = [model.map(stop_gradient) for model in self.solved]
        return {**vars(self), "solved": solved}

    def require_moments(self) -> Moments:
        require_streamable(self.settings)
        if self.moments is None:
            raise ValueError(
                "This PCA has no moments, so it cannot take more rows without "
                f"forgetting its own: fit keeps them only for up to {KEPT_WIDTH} "
                "features and at least as many rows, and truncate drops them. Start a "
                "new PCA with fit_batches or partial_fit."
            )
        return self.moments

    def require_matching(self, width: int, names: Names | None) -> None:
        require_same_names(names, self.names)
        gate.require_width(width, self.width)

    def require_mergeable_with(self, settings: Settings) -> Moments:
        if self.settings != settings:
            ours, theirs = asdict(self.settings), asdict(settings)
            differences = ", ".join(
                f"{name}={ours[name]!r} and {theirs[name]!r}"
                for name in ours
                if ours[name] != theirs[name] and name != "seed"
            )
            raise ValueError(f"merge needs equal parameters; got {differences}.")
        return self.require_moments()

    def merge(self, other: Fit) -> Fit:
        ours = self.require_mergeable_with(other.settings)
        theirs = other.require_moments()
        self.require_matching(other.width, other.names)
        gate.require_same_place(other.backend, self.backend)
        backend, home = self.backend, None
        with plain_arithmetic(backend, lasting=True):
            if not (
                backend.has_float64
                or (is_recorded(ours.mean) and is_recorded(theirs.mean))
            ):
                ours, theirs, home = on_host(ours), on_host(theirs), home_on(backend)
            moments = ours.merge(theirs)
        return Fit(self.settings, self.names or other.names, moments, home=home)

    def unshared(self) -> Fit:
        """A copy whose components can be flipped on their own."""
        with plain_arithmetic(self.backend, lasting=True):
            return replace(self, solved=[model.unshared() for model in self.solved])

    def with_components(self, components: Any) -> Fit:
        own = self.model.components
        if components is own:  # after `*=`, which has done its work
            return self
        if not is_array(components):
            raise TypeError(
                f"components_ takes an array; got {type(components).__name__}."
            )
        gate.require_same_place(backend_of(components), self.backend)
        if tuple(components.shape) != tuple(own.shape):
            refuse(
                "The shape of components_",
                tuple(components.shape),
                str(tuple(own.shape)),
            )
        real = self.backend.xp.isdtype(components.dtype, ("real floating", "integral"))
        with plain_arithmetic(self.backend, lasting=True):
            if not real or fails(self.backend.xp.isfinite(components)):
                raise ValueError("components_ must hold finite real numbers.")
            model = self.model._replace(components=cast(components, own.dtype))
        return replace(self, solved=[model]).unshared()

    def truncate(self, count: int) -> Fit:
        with plain_arithmetic(self.backend, lasting=True):
            model = self.model.truncate(count)
        return Fit(
            replace(self.settings, n_components=count), self.names, None, [model]
        )


def home_on(backend: Backend) -> Array:
    with outside_any_trace(backend):
        return backend.full((0,), 0.0)


def fit_at_once(settings: Settings, X: Any, sample_weight: Any) -> Fit:
    source = _training_source(settings, X)
    with plain_arithmetic(source.backend, lasting=True):
        source = source if sample_weight is None else source.weighted(sample_weight)
        if isinstance(source, DaskSource) and not reads_once(source, settings):
            source = source.counted()
        constant, (n, d) = _constant(source), source.shape[-2:]
        n = n if source.weights is None else require_spread(source.weights)
        settings.require_fittable(n, d)
        if settings.missing == "impute":
            return Fit(
                settings, source.names, None, [fit_with_holes(constant, settings)]
            )
        if settings.differentiable:
            whole = solve(constant, replace(settings, n_components=None))
            rows = Block(source.cells, source.weights)
            data, spectrum = gradients.attach(rows, *whole, settings)
        else:
            data, spectrum = solve(constant, settings)
        model = Model.of(data, spectrum, settings)
        kept = settings.keeps_moments(model.n_samples, d)
        moments = lasting(constant, data.moments, settings) if kept else None
    return Fit(settings, source.names, moments, [model])


def _training_source(settings: Settings, X: Any) -> Table:
    impute = settings.missing == "impute"
    source = gate.as_source(X, holes=impute)
    gate.require_training_shape(source.shape, batched=settings.batched)
    lazy = isinstance(source, DaskSource)
    needs = {
        'missing="impute"': impute and (lazy or source.density is not None),
        "differentiable=True": settings.differentiable
        and (lazy or not is_array(source.cells)),
        "batched=True": settings.batched and lazy,
    }
    for option in filter(needs.get, needs):
        raise TypeError(
            f"{option} needs a dense array in memory; got {type(X).__name__}. Convert "
            "it first."
        )
    return source


def _constant(source: Table) -> Table:
    """The same rows, outside any graph of gradients."""
    cells, weights = stop_gradient(source.cells), stop_gradient(source.weights)
    unchanged = cells is source.cells and weights is source.weights
    return source if unchanged else replace(source, cells=cells, weights=weights)


def fit_further(
    fit: Fit | None, settings: Settings, X: Any, sample_weight: Any
) -> Fit | None:
    """The stream after one more batch."""
    require_streamable(settings)
    if fit is not None:
        fit.require_moments()
    source = gate.as_source(X)
    if source.shape[:1] == (0,):
        return fit

    gate.require_two_axes(source.shape)
    width = source.shape[COLUMNS]
    if fit is not None:
        fit.require_matching(width, source.names)
    elif isinstance(settings.n_components, int) and settings.n_components > width:
        refuse("n_components", settings.n_components, f"at most n_features={width}")
    gate.require_training_shape(source.shape, batched=False)
    require_streamable_width(width)

    backend, home = source.backend, None
    with plain_arithmetic(backend, lasting=True):
        source = source if sample_weight is None else source.weighted(sample_weight)
        source = _constant(source)
        on_device = backend.has_float64 or is_recorded(source.cells)
        if isinstance(source, ArraySource) and not on_device:
            source, home = source.on_host(), home_on(backend)
        moments = measure(source, Request(source.backend.wide, True, settings))
        traced_weights = not isinstance(moments.mass.total, float)
        moments = moments if traced_weights else lasting(source, moments, settings)
    if traced_weights:
        raise untraceable("A weighted stream")
    if moments.mass.rows == 0:
        return fit
    batch = Fit(settings, source.names, moments, home=home)
    return batch if fit is None else fit.merge(batch)
