"""A fitted model, and the maps between rows and scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._platform.backend import Backend, backend_of, cast, namespace, widen
from .._platform.buffers import compact, subtract_row
from .._platform.host import move
from .._platform.stages import stage
from .._platform.standard import Array, DType
from .._platform.tracing import is_recorded, stop_gradient
from .._solve.arithmetic import divide, root, sum_across, sum_down
from .._solve.pairs import Tail
from .._solve.settings import Settings, Whiten
from .._solve.spectrum import Spectrum
from .._solve.standardise import Standardised
from .unknown import Unknown

PER_COMPONENT = ("deviations", "variances", "ratios", "singular_values")
DISCARDED = ("noise_deviation", "noise_variance", "tail_deviations", "tail_counts")


class Model(NamedTuple):
    """Arrays in the shapes that users see. Only the variances can leave the range."""

    n_samples: int
    solver: str
    whiten: Whiten
    ridge: float
    scaled: bool
    components: Array  # (..., k, d). Users flip signs in it, so no two models share it
    mean: Array  # (..., d)
    mean_low: Array  # what rounding cut from the mean
    scale: Array
    deviations: Array  # (..., k)
    variances: Array
    ratios: Array
    singular_values: Array
    noise_deviation: Array  # (...)
    noise_variance: Array
    tail_deviations: Array  # (..., m); see `Tail`
    tail_counts: Array
    effective_rows: Array
    own_scale: Array | None = None  # `scale` without the features' weights, if any
    # With missing="impute", for the outlier limits:
    noise_shares: Array | None = None  # (..., d), of the discarded variance
    seen: Array | None = None  # (...), the share of cells from which the tail is known
    # With differentiable=True; see `Spectrum`:
    correlations: Array | None = None  # (..., k, k)
    correlated_axes: Array | None = None  # the components, before any flip

    @staticmethod
    @stage
    def of(
        data: Standardised,
        spectrum: Spectrum,
        settings: Settings,
        seen: Array | float = 1.0,
    ) -> Model:
        xp, moments = namespace(data.mean), data.moments
        dtype = xp.float32 if moments.result_bits == 32 else xp.float64
        variances, axes, tail, solver, correlations = spectrum
        deviations = root(variances.mT) * data.working_unit
        total = sum_down(variances) + tail.total
        freedom = 0 * total + data.freedom
        mean, mean_low = data.mean, data.mean_low
        if moments.unit is not None:
            mean, mean_low = mean * moments.unit, mean_low * moments.unit
        mean, mean_low = round_mean(mean, mean_low, dtype)

        def flat(x: Array) -> Array:
            return cast(x[..., 0, :], dtype)

        fields = _noise(tail, data.working_unit, axes.shape, dtype)
        if data.own_scale is not None:
            fields["own_scale"] = flat(data.own_scale)
        if settings.missing == "impute":
            # The floor is for columns where this difference has lost its digits.
            left = data.variances - variances.mT @ widen(axes) ** 2
            left = xp.maximum(left, 64 * moments.epsilon * data.variances)
            fields["noise_shares"] = flat(divide(left, sum_across(left)))
            fields["seen"] = compact((0 * total + seen)[..., 0, 0], dtype)
        if correlations is not None:
            fields["correlations"] = cast(correlations, dtype)
            fields["correlated_axes"] = compact(stop_gradient(axes), dtype)
        return Model(
            moments.mass.rows,
            solver,
            settings.whiten,
            settings.whiten_ridge,
            data.scale is not None,
            components=compact(axes, dtype),
            mean=flat(mean),
            mean_low=flat(mean_low),
            scale=flat(xp.ones_like(mean) if data.scale is None else data.scale),
            deviations=flat(deviations),
            variances=flat(deviations * deviations),
            ratios=flat(divide(variances, total).mT),
            singular_values=flat(deviations * xp.sqrt(freedom)),
            effective_rows=cast((freedom + 1)[..., 0, 0], dtype),
            **fields,
        )

    @classmethod
    def stacked(cls, members: Sequence[Model]) -> Model:
        stack, first = namespace(members[0].mean).stack, members[0]
        longest = max(member.tail_counts.shape[-1] for member in members)
        members = [member._with_tail_of(longest) for member in members]
        fields: Any = zip(*(member[FACTS:] for member in members), strict=True)
        arrays = [None if each[0] is None else stack(each) for each in fields]
        n_samples = max(member.n_samples for member in members)
        return cls._make([n_samples, *first[1:FACTS], *arrays])

    def _with_tail_of(self, length: int) -> Model:
        """Routes list the discarded variances at different lengths."""
        backend, (*stack, own) = backend_of(self.mean), self.tail_counts.shape
        zeros = backend.full((*stack, length - own), 0.0, self.mean.dtype)
        deviations, counts = (
            backend.xp.concat([x, zeros], axis=-1)
            for x in (self.tail_deviations, self.tail_counts)
        )
        return self._replace(tail_deviations=deviations, tail_counts=counts)

    def map(self, function: Callable[[Array], Array]) -> Model:
        arrays: Any = self[FACTS:]
        mapped = [x if isinstance(x, Unknown | None) else function(x) for x in arrays]
        return Model._make([*self[:FACTS], *mapped])

    def astype(self, dtype: DType) -> Model:
        """The same model in a type that is at least as wide."""
        return self if self.mean.dtype == dtype else self.map(lambda x: cast(x, dtype))

    def to(self, target: Backend, dtype: DType) -> Model:
        """A copy in any library and float."""
        xp, (mean, low) = namespace(self.mean), (self.mean, self.mean_low)
        if dtype == target.xp.float32:
            mean, low = round_mean(mean, low, xp.float32)
        moved = self._replace(mean=mean, mean_low=low)
        return moved.map(lambda array: move(array, target, dtype)).unshared()

    def unshared(self) -> Model:
        xp, components = namespace(self.mean), self.components
        return self._replace(
            components=xp.astype(components, components.dtype, copy=True)
        )

    def truncate(self, count: int) -> Model:
        dtype, (k, d) = self.mean.dtype, self.components.shape[-2:]
        if count == k:
            return self.unshared()
        fields: dict[str, Any] = {
            "components": compact(self.components[..., :count, :], dtype)
        }
        for name in PER_COMPONENT:
            if not isinstance(own := getattr(self, name), Unknown):
                fields[name] = compact(own[..., :count], dtype)
        if isinstance(self.tail_counts, Unknown):
            fields |= {name: Unknown(name) for name in DISCARDED}
            return self._replace(**fields)

        wide = self.astype(backend_of(self.mean).wide)
        unit = wide.deviations[..., None, :1]
        noise = divide(wide.noise_deviation[..., None, None], unit) ** 2
        earlier = divide(wide.tail_deviations[..., None], unit) ** 2
        dropped = divide(wide.deviations[..., count:, None], unit) ** 2
        tail = Tail.of(
            dropped, Tail(earlier, wide.tail_counts[..., None], noise * (d - k))
        )

        fields |= _noise(tail, unit, (count, d), dtype)
        if wide.noise_shares is not None:
            left = wide.noise_shares[..., None, :] * noise * (d - k)
            left = left + dropped.mT @ wide.components[..., count:, :] ** 2
            fields["noise_shares"] = compact(divide(left, tail.total)[..., 0, :], dtype)
        return self._replace(**fields)

    def loadings(self) -> Array:
        """As rows, (..., k, d), with any feature weights undone."""
        loadings = self.components * self.deviations[..., None]
        if self.own_scale is None:
            return loadings
        return loadings * (self.scale / self.own_scale)[..., None, :]

    def scaled_down(self, centred: Array) -> Array:
        if not self.scaled:
            return centred
        scale = self.scale[..., None, :]
        return divide(centred, scale) if is_recorded(scale) else centred / scale

    def standardise(self, X: Array) -> Array:
        centred = (X - self.mean[..., None, :]) - self.mean_low[..., None, :]
        return self.scaled_down(centred)

    def restore(self, standardised: Array) -> Array:
        if self.scaled:
            standardised = standardised * self.scale[..., None, :]
        return (standardised + self.mean_low[..., None, :]) + self.mean[..., None, :]

    def correlated(
        self, scores: Array, power: float, shares: Array | None = None
    ) -> Array:
        """Whitened scores times a power of their correlations, to second order.

        A ridge leaves each score only a share of its deviation.
        """
        if self.correlations is None or self.correlated_axes is None:
            return scores
        signs = stop_gradient(self.components) @ self.correlated_axes.mT
        change = signs @ self.correlations @ signs.mT
        change = change if shares is None else change * shares * shares.mT
        step = power * scores @ change
        return scores + step + (power - 1) / 2 * step @ change

    def whitened(self, scores: Array) -> Array:
        """Without any ridge, as the likelihood needs."""
        return self.correlated(divide(scores, self.deviations[..., None, :]), -0.5)

    def _ridged(self, scores: Array, power: float) -> Array:
        """Scores times a power, ±1/2, of their covariance plus the ridge."""
        sizes, shares = self.deviations[..., None, :], None
        if self.ridge:
            top = sizes[..., :1]
            sizes = top * namespace(top).sqrt(divide(sizes, top) ** 2 + self.ridge)
            shares = divide(self.deviations[..., None, :], sizes)

        def sized(x: Array) -> Array:
            return x * sizes if power > 0 else divide(x, sizes)

        if self.correlations is None:
            return sized(scores)
        before = self.correlated(sized(scores), power, shares)
        after = sized(self.correlated(scores, power, shares))
        if self.whiten == "zca":  # the one root that is symmetric
            return (before + after) / 2
        return after if power > 0 else before

    def finished(self, scores: Array) -> Array:
        """Plain scores as `transform` gives them."""
        scores = self._ridged(scores, -0.5) if self.whiten else scores
        return scores @ self.components if self.whiten == "zca" else scores

    @stage
    def project(self, shifted: Array) -> Array:
        """Step 5: the scores of `X - mean`."""
        axes, low = self.components.mT, self.scaled_down(self.mean_low[..., None, :])
        scores = self.scaled_down(shifted) @ axes
        return self.finished(subtract_row(scores, low @ axes, overwrite=True))

    @stage
    def inverse_transform(self, scores: Array) -> Array:
        scores = scores @ self.components.mT if self.whiten == "zca" else scores
        scores = self._ridged(scores, 0.5) if self.whiten else scores
        return self.restore(scores @ self.components)

    @stage
    def residuals(self, X: Array) -> Array:
        left = self.standardise(X)
        left = left - (left @ self.components.mT) @ self.components
        return left * self.scale[..., None, :] if self.scaled else left


FACTS = Model._fields.index("components")  # the fields before it are not arrays


def round_mean(mean: Array, mean_low: Array, dtype: DType) -> tuple[Array, Array]:
    """Round a mean to `dtype`, moving the digits that this cuts to its low part."""
    if mean.dtype == dtype:
        return mean, mean_low
    rounded = cast(cast(mean, dtype), mean.dtype)
    return rounded, (mean - rounded) + mean_low


def _noise(
    tail: Tail, unit: Array, shape: tuple[int, ...], dtype: DType
) -> dict[str, Any]:
    k, d = shape[-2:]
    deviation = root(tail.total / max(d - k, 1)) * unit
    arrays = {
        "noise_deviation": deviation[..., 0, 0],
        "noise_variance": (deviation**2)[..., 0, 0],
        "tail_deviations": (root(tail.variances) * unit)[..., 0],
        "tail_counts": tail.counts[..., 0],
    }
    return {name: cast(array, dtype) for name, array in arrays.items()}
