"""A fitted model's arrays, and the maps between rows and scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._model.unknown import Unknown
from .._platform.backend import Backend, backend_of, cast, namespace, widen
from .._platform.buffers import compact, subtract_row
from .._platform.host import move
from .._platform.jit import jittable
from .._platform.standard import Array, DType
from .._platform.tracing import is_in_graph, known_false, stop_gradient
from .arithmetic import column_sums, row_sums, safe_divide, safe_sqrt
from .eigensolvers.eigenpairs import Tail
from .moments.standardise import Standardised
from .products import matmul
from .settings import Settings, Whiten
from .spectrum import Spectrum

PER_COMPONENT = ("deviations", "variances", "ratios", "singular_values")
DISCARDED = ("noise_deviation", "noise_variance", "tail_deviations", "tail_counts")

# This is ten times the rounding of TF32 products, and of components that were published
# with three decimals.
NEARLY_ORTHONORMAL = 1e-2


class Model(NamedTuple):
    """The results of a fit, in the shapes that users see.

    Standard deviations are stored beside variances, since in extreme units only the
    variances overflow.
    """

    n_samples: int
    solver: str
    whiten: Whiten
    ridge: float
    scaled: bool
    # Users may flip signs in this array, (..., k, d), so no two models share it.
    components: Array
    mean: Array  # (..., d)
    mean_low: Array  # The exact mean is `mean + mean_low`.
    scale: Array
    deviations: Array  # (..., k)
    variances: Array
    ratios: Array
    singular_values: Array
    noise_deviation: Array  # (...)
    noise_variance: Array
    tail_deviations: Array  # (..., m), as in `Tail`.
    tail_counts: Array
    effective_rows: Array
    # With feature weights, this is `scale` without them.
    own_scale: Array | None = None
    # After imputing, each column has this share of the discarded variance, (..., d).
    noise_shares: Array | None = None
    # After imputing, the tail was estimated from this fraction of the values, (...).
    observed_fraction: Array | None = None
    # A differentiable fit has these two, as explained in `gradients`.
    correlations: Array | None = None  # (..., k, k)
    # These are the components before any sign was flipped.
    correlated_axes: Array | None = None

    @staticmethod
    @jittable
    def of(
        data: Standardised,
        spectrum: Spectrum,
        settings: Settings,
        observed_fraction: Array | float = 1.0,
    ) -> Model:
        """Convert a solver's result to the data's units and the output type."""
        xp, moments = namespace(data.mean), data.moments
        dtype = xp.float32 if moments.result_bits == 32 else xp.float64
        variances, axes, tail, solver, correlations = spectrum
        deviations = safe_sqrt(variances.mT) * data.working_unit
        total = column_sums(variances) + tail.total
        dof = 0 * total + data.dof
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
            left = data.variances - variances.mT @ widen(axes) ** 2
            # The floor is for columns where that difference has cancelled to rounding.
            left = xp.maximum(left, 64 * moments.epsilon * data.variances)
            fields["noise_shares"] = flat(safe_divide(left, row_sums(left)))
            fields["observed_fraction"] = compact((0 * total + observed_fraction)[..., 0, 0], dtype)
        if correlations is not None:
            fields["correlations"] = cast(correlations, dtype)
            fields["correlated_axes"] = compact(stop_gradient(axes), dtype)
        return Model(
            moments.weight_sums.rows,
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
            ratios=flat(safe_divide(variances, total).mT),
            singular_values=flat(deviations * xp.sqrt(dof)),
            effective_rows=cast((dof + 1)[..., 0, 0], dtype),
            **fields,
        )

    @classmethod
    def stacked(cls, members: Sequence[Model]) -> Model:
        """Join separately fitted models along a new first axis."""
        stack, first = namespace(members[0].mean).stack, members[0]
        longest = max(member.tail_counts.shape[-1] for member in members)
        members = [member._with_tail_of(longest) for member in members]
        fields: Any = zip(*(member[N_SCALAR_FIELDS:] for member in members), strict=True)
        arrays = [None if each[0] is None else stack(each) for each in fields]
        n_samples = max(member.n_samples for member in members)
        return cls._make([n_samples, *first[1:N_SCALAR_FIELDS], *arrays])

    def _with_tail_of(self, length: int) -> Model:
        """Pad the tail with zeros, since different routes give it different lengths."""
        backend, (*stack, own) = backend_of(self.mean), self.tail_counts.shape
        zeros = backend.full((*stack, length - own), 0.0, self.mean.dtype)
        deviations, counts = (
            backend.xp.concat([x, zeros], axis=-1) for x in (self.tail_deviations, self.tail_counts)
        )
        return self._replace(tail_deviations=deviations, tail_counts=counts)

    def map(self, function: Callable[[Array], Array]) -> Model:
        arrays: Any = self[N_SCALAR_FIELDS:]
        mapped = [x if isinstance(x, Unknown | None) else function(x) for x in arrays]
        return Model._make([*self[:N_SCALAR_FIELDS], *mapped])

    def astype(self, dtype: DType) -> Model:
        """Cast the model to a type that is at least as wide."""
        return self if self.mean.dtype == dtype else self.map(lambda x: cast(x, dtype))

    def to(self, target: Backend, dtype: DType) -> Model:
        """Copy the model to any library, device and float type."""
        xp, (mean, low) = namespace(self.mean), (self.mean, self.mean_low)
        if dtype == target.xp.float32:
            mean, low = round_mean(mean, low, xp.float32)
        moved = self._replace(mean=mean, mean_low=low)
        return moved.map(lambda array: move(array, target, dtype)).with_own_components()

    def with_own_components(self) -> Model:
        xp, components = namespace(self.mean), self.components
        return self._replace(components=xp.astype(components, components.dtype, copy=True))

    def truncate(self, count: int) -> Model:
        """Keep the first components, and add the others to the tail and the noise."""
        dtype, (k, d) = self.mean.dtype, self.components.shape[-2:]
        if count == k:
            return self.with_own_components()
        fields: dict[str, Any] = {"components": compact(self.components[..., :count, :], dtype)}
        for name in PER_COMPONENT:
            if not isinstance(own := getattr(self, name), Unknown):
                fields[name] = compact(own[..., :count], dtype)
        if isinstance(self.tail_counts, Unknown):
            fields |= {name: Unknown(name) for name in DISCARDED}
            return self._replace(**fields)

        wide = self.astype(backend_of(self.mean).widest_float)
        unit = wide.deviations[..., None, :1]
        noise = safe_divide(wide.noise_deviation[..., None, None], unit) ** 2
        earlier = safe_divide(wide.tail_deviations[..., None], unit) ** 2
        dropped = safe_divide(wide.deviations[..., count:, None], unit) ** 2
        tail = Tail.of(dropped, Tail(earlier, wide.tail_counts[..., None], noise * (d - k)))

        fields |= _noise(tail, unit, (count, d), dtype)
        if wide.noise_shares is not None:
            left = wide.noise_shares[..., None, :] * noise * (d - k)
            left = left + dropped.mT @ wide.components[..., count:, :] ** 2
            fields["noise_shares"] = compact(safe_divide(left, tail.total)[..., 0, :], dtype)
        return self._replace(**fields)

    def require_orthonormal(self) -> None:
        """Check that V Vᵀ z = z for one z, which costs far less than forming V Vᵀ."""
        backend, axes = backend_of(self.mean), self.components
        z = cast(1 + 1 / (1 + backend.index_column(axes.shape[-2]).mT), axes.dtype)
        if known_false(backend.xp.abs(z @ axes @ axes.mT - z) < NEARLY_ORTHONORMAL):
            raise ValueError(
                "This needs orthonormal components, and the rows that were assigned to "
                "components_ are not. Keep rescaled components in an array of your own."
            )

    def loadings(self) -> Array:
        """Return the loadings as rows, (..., k, d), with any feature weights undone."""
        loadings = self.components * self.deviations[..., None]
        if self.own_scale is None:
            return loadings
        return loadings * (self.scale / self.own_scale)[..., None, :]

    def divided_by_scale(self, centred: Array) -> Array:
        if not self.scaled:
            return centred
        scale = self.scale[..., None, :]
        return safe_divide(centred, scale) if is_in_graph(scale) else centred / scale

    def standardise(self, X: Array) -> Array:
        centred = (X - self.mean[..., None, :]) - self.mean_low[..., None, :]
        return self.divided_by_scale(centred)

    def unstandardise(self, standardised: Array) -> Array:
        if self.scaled:
            standardised = standardised * self.scale[..., None, :]
        return (standardised + self.mean_low[..., None, :]) + self.mean[..., None, :]

    def correlated(self, scores: Array, power: float, shares: Array | None = None) -> Array:
        """Multiply whitened scores by a power of their correlation matrix I + K.

        This changes only derivatives, since K is 0. It uses the series of (I + K)^p to
        second order. With a ridge, each score keeps only its `share` of K.
        """
        if self.correlations is None or self.correlated_axes is None:
            return scores
        signs = stop_gradient(self.components) @ self.correlated_axes.mT
        change = signs @ self.correlations @ signs.mT
        change = change if shares is None else change * shares * shares.mT
        step = power * scores @ change
        return scores + step + (power - 1) / 2 * step @ change

    def whitened(self, scores: Array) -> Array:
        """Whiten scores without any ridge, as the likelihood needs."""
        return self.correlated(safe_divide(scores, self.deviations[..., None, :]), -0.5)

    def _ridged(self, scores: Array, power: float) -> Array:
        """Multiply scores by (Λ + ridge λ₁)^power, where the power is ±1/2."""
        sizes, shares = self.deviations[..., None, :], None
        if self.ridge:
            top = sizes[..., :1]
            sizes = top * namespace(top).sqrt(safe_divide(sizes, top) ** 2 + self.ridge)
            shares = safe_divide(self.deviations[..., None, :], sizes)

        def sized(x: Array) -> Array:
            return x * sizes if power > 0 else safe_divide(x, sizes)

        if self.correlations is None:
            return sized(scores)
        before = self.correlated(sized(scores), power, shares)
        after = sized(self.correlated(scores, power, shares))
        if self.whiten == "zca":  # ZCA needs the symmetric square root.
            return (before + after) / 2
        return after if power > 0 else before

    def whiten_if_asked(self, scores: Array) -> Array:
        """Turn plain scores into what `transform` returns."""
        scores = self._ridged(scores, -0.5) if self.whiten else scores
        return matmul(scores, self.components) if self.whiten == "zca" else scores

    @jittable
    def project(self, shifted: Array) -> Array:
        """Return the scores of rows from which `mean` has already been subtracted."""
        axes = self.components.mT
        low = self.divided_by_scale(self.mean_low[..., None, :])
        scores = matmul(self.divided_by_scale(shifted), axes)
        return self.whiten_if_asked(subtract_row(scores, matmul(low, axes), overwrite=True))

    @jittable
    def inverse_transform(self, scores: Array) -> Array:
        scores = matmul(scores, self.components.mT) if self.whiten == "zca" else scores
        scores = self._ridged(scores, 0.5) if self.whiten else scores
        return self.unstandardise(matmul(scores, self.components))

    @jittable
    def residuals(self, X: Array) -> Array:
        left = self.standardise(X)
        left = left - matmul(matmul(left, self.components.mT), self.components)
        return left * self.scale[..., None, :] if self.scaled else left


# The fields before `components` are not arrays.
N_SCALAR_FIELDS = Model._fields.index("components")


def round_mean(mean: Array, mean_low: Array, dtype: DType) -> tuple[Array, Array]:
    """Round a mean to `dtype`, moving the digits that this cuts to its low part."""
    if mean.dtype == dtype:
        return mean, mean_low
    rounded = cast(cast(mean, dtype), mean.dtype)
    return rounded, (mean - rounded) + mean_low


def _noise(tail: Tail, unit: Array, shape: tuple[int, ...], dtype: DType) -> dict[str, Any]:
    """Return the fields of `Model` that describe the discarded variance."""
    k, d = shape[-2:]
    deviation = safe_sqrt(tail.total / max(d - k, 1)) * unit
    arrays = {
        "noise_deviation": deviation[..., 0, 0],
        "noise_variance": (deviation**2)[..., 0, 0],
        "tail_deviations": (safe_sqrt(tail.variances) * unit)[..., 0],
        "tail_counts": tail.counts[..., 0],
    }
    return {name: cast(array, dtype) for name, array in arrays.items()}
