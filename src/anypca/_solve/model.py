"""A fitted model's arrays, in the data's units."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._platform.backend import Backend, backend_of, cast, cast_all, namespace
from .._platform.buffers import compact
from .._platform.host import move
from .._platform.jit import jittable
from .._platform.standard import Array, DType
from .._platform.tracing import stop_gradient
from . import projection
from .arithmetic import safe_divide, safe_sqrt
from .eigensolvers.tail import Tail
from .moments.standardise import SPREAD_ROUNDINGS, Standardised
from .settings import Settings, Whiten
from .spectrum import Spectrum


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
    components: Array  # (..., k, d)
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
    effective_rows: Array  # This is the variances' divisor plus 1, in rows.
    # Kish's effective sample size, (Σw)² / Σw², is None in older files.
    kish_size: Array | None = None
    # In each standardised column, the fit may have taken this deviation for rounding, (..., d).
    rounding: Array | None = None
    # Where an edit has replaced the noise, `transform` still goes by this one, (...).
    fitted_noise: Array | None = None
    # With feature weights, this is `scale` without them.
    own_scale: Array | None = None
    # After imputing, each column has this share of the discarded variance, (..., d).
    noise_shares: Array | None = None
    # After imputing, the tail was estimated from this fraction of the values, (...).
    observed_fraction: Array | None = None
    # A differentiable fit has these two, as explained in `correlations`.
    correlations: Array | None = None  # (..., k, k)
    # These are the components before any sign was flipped.
    correlated_axes: Array | None = None

    @staticmethod
    @jittable
    def of(data: Standardised, spectrum: Spectrum, settings: Settings) -> Model:
        """Convert a solver's result to the data's units and the output type."""
        xp, moments = namespace(data.mean), data.moments
        dtype = xp.float32 if moments.result_bits == 32 else xp.float64
        variances, axes, tail, solver, null_share, correlations = spectrum
        deviations = safe_sqrt(variances.mT) * data.working_unit
        total = xp.sum(variances, axis=-2, keepdims=True) + tail.total
        dof = (zero := 0 * total) + data.dof
        mean, mean_low = data.mean, data.mean_low
        if moments.unit is not None:
            mean, mean_low = mean * moments.unit, mean_low * moments.unit
        mean, mean_low = round_mean(mean, mean_low, dtype)

        rounding = moments.epsilon * xp.abs(mean)
        rounding = rounding if data.scale is None else rounding / data.scale
        share = SPREAD_ROUNDINGS * moments.epsilon + null_share
        rows = {
            "mean": mean,
            "mean_low": mean_low,
            "scale": xp.ones_like(mean) if data.scale is None else data.scale,
            "deviations": deviations,
            "variances": deviations * deviations,
            "ratios": safe_divide(variances, total).mT,
            "singular_values": deviations * xp.sqrt(dof),
            "rounding": stop_gradient(
                rounding + share * xp.sqrt(data.variances) * data.working_unit
            ),
        }
        if data.own_scale is not None:
            rows["own_scale"] = data.own_scale
        fields = noise_fields(tail, data.working_unit, axes.shape)
        fields["effective_rows"] = (dof + 1)[..., 0, 0]
        fields["kish_size"] = (zero + moments.weight_sums.kish_size)[..., 0, 0]
        for name, row in rows.items():
            fields[name] = row[..., 0, :]
        if correlations is not None:
            fields |= {"correlations": correlations, "correlated_axes": stop_gradient(axes) + 0}
        if mean.dtype != dtype:
            fields = dict(zip(fields, cast_all(fields.values(), dtype), strict=True))
        own = namespace(axes)  # The components stay on their device, wherever the vectors are.
        return Model(
            moments.weight_sums.rows,
            solver,
            settings.whiten,
            settings.whiten_ridge,
            data.scale is not None,
            compact(axes, own.float32 if moments.result_bits == 32 else own.float64),
            **fields,
        )

    @classmethod
    def stacked(cls, members: Sequence[Model], *, along_new_axis: bool) -> Model:
        """Join separately fitted models along their first axis, or a new one."""
        xp = namespace((first := members[0]).mean)
        stack: Any = xp.stack if along_new_axis else partial(xp.concat, axis=0)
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
        mapped = [function(x) if hasattr(x, "shape") else x for x in arrays]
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
        # The fit's own rounding says too little once its arrays have been in both float types.
        own = backend_of(self.mean)
        if own.itemsize(self.mean.dtype) != target.itemsize(dtype):
            moved = moved._replace(rounding=None)
        return moved.map(lambda array: move(array, target, dtype))

    def loadings(self) -> Array:
        """Return the loadings as rows, (..., k, d), with any feature weights undone."""
        loadings = self.components * self.deviations[..., None]
        if self.own_scale is None:
            return loadings
        return loadings * (self.scale / self.own_scale)[..., None, :]

    def live_components(self) -> Array:
        """Return the components, with zeros in place of any that are known to be null."""
        if not hasattr(self.deviations, "shape"):
            return self.components
        return self.components * cast(self.deviations[..., None] > 0, self.components.dtype)

    @property
    def discarded(self) -> Array | None:
        """A size that is 0 if the fit discarded no variance, or None if that is not known."""
        noise = self.noise_deviation if self.fitted_noise is None else self.fitted_noise
        return noise if hasattr(noise, "shape") else None

    @property
    def divisor(self) -> Array | None:
        return self.scale if self.scaled else None

    def divided_by_scale(self, centred: Array) -> Array:
        return projection.divided(centred, self.divisor)

    def standardise(self, X: Array) -> Array:
        return projection.standardised(self, self.divisor, X)

    def unstandardise(self, standardised: Array) -> Array:
        return projection.unstandardised(self, self.divisor, standardised)


# The fields before `components` are not arrays.
N_SCALAR_FIELDS = Model._fields.index("components")
PER_COMPONENT = ("deviations", "variances", "ratios", "singular_values")


def round_mean(mean: Array, mean_low: Array, dtype: DType) -> tuple[Array, Array]:
    """Round a mean to `dtype`, moving the digits that this cuts to its low part."""
    if mean.dtype == dtype:
        return mean, mean_low
    rounded = cast(cast(mean, dtype), mean.dtype)
    return rounded, (mean - rounded) + mean_low


def noise_fields(tail: Tail, unit: Array, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the fields of `Model` that describe the discarded variance."""
    k, d = shape[-2:]
    deviation = safe_sqrt(tail.total / max(d - k, 1)) * unit
    return {
        "noise_deviation": deviation[..., 0, 0],
        "noise_variance": (deviation * deviation)[..., 0, 0],
        "tail_deviations": (safe_sqrt(tail.variances) * unit)[..., 0],
        "tail_counts": tail.counts[..., 0],
    }
