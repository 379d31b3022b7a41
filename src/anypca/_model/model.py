"""A fitted model, and the maps between rows and scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._platform.backend import backend_of, cast, namespace
from .._platform.buffers import compact, subtract_row
from .._platform.standard import Array, DType, Namespace
from .._solve.arithmetic import divide, root, sum_down
from .._solve.pairs import Tail
from .._solve.settings import Settings
from .._solve.spectrum import Spectrum
from .._solve.standardise import Standardised

PER_COMPONENT = ("deviations", "variances", "ratios", "singular_values")


class Model(NamedTuple):
    """Arrays in the shapes that users see. Only the variances can leave the range."""

    components: Array  # (..., k, d)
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
    n_samples: int
    solver: str
    whiten: bool
    scaled: bool

    @classmethod
    def of(cls, data: Standardised, spectrum: Spectrum, settings: Settings) -> Model:
        xp, moments = namespace(data.mean), data.moments
        dtype = xp.float32 if moments.result_bits == 32 else xp.float64
        variances, axes, tail, solver = spectrum
        deviations = root(variances) * data.working_unit
        total = sum_down(variances) + tail.total
        n = 0 * total + data.effective_rows
        mean, mean_low = data.mean, data.mean_low
        if moments.unit is not None:
            mean, mean_low = mean * moments.unit, mean_low * moments.unit
        mean, mean_low = round_mean(mean, mean_low, dtype)
        scale = xp.ones_like(mean) if data.scale is None else data.scale

        def flat(x: Array) -> Array:
            return compact(x[..., 0, :], dtype)

        return cls(
            components=compact(axes, dtype),
            mean=flat(mean),
            mean_low=flat(mean_low),
            scale=flat(scale),
            deviations=flat(deviations.mT),
            variances=flat(deviations.mT**2),
            ratios=flat(divide(variances, total).mT),
            singular_values=flat(deviations.mT * xp.sqrt(n - 1)),
            **_noise(tail, data.working_unit, axes.shape, dtype),
            effective_rows=compact(n[..., 0, 0], dtype),
            n_samples=moments.mass.rows,
            solver=solver,
            whiten=settings.whiten,
            scaled=settings.scale,
        )

    def map(self, function: Callable[[Array], Array]) -> Model:
        plain = (int, str)
        fields: list[Any] = list(self)
        return Model(*[x if isinstance(x, plain) else function(x) for x in fields])  # type: ignore[arg-type]

    def astype(self, dtype: DType) -> Model:
        """The same model in a type that is at least as wide."""
        if self.mean.dtype == dtype:
            return self
        return self.map(lambda array: cast(array, dtype))

    def truncate(self, count: int) -> Model:
        dtype = self.mean.dtype
        k, d = self.components.shape[-2:]
        if count == k:
            return self
        wide = self.astype(backend_of(self.mean).wide)
        unit = wide.deviations[..., None, :1]
        noise = divide(wide.noise_deviation[..., None, None], unit) ** 2
        earlier = divide(wide.tail_deviations[..., None], unit) ** 2
        dropped = divide(wide.deviations[..., count:, None], unit) ** 2
        beyond = Tail(earlier, wide.tail_counts[..., None], noise * (d - k))
        fields = _noise(Tail.of(dropped, beyond), unit, (count, d), dtype)
        for name in PER_COMPONENT:
            fields[name] = compact(getattr(self, name)[..., :count], dtype)
        components = compact(self.components[..., :count, :], dtype)
        return self._replace(components=components, **fields)

    def standardise(self, X: Array) -> Array:
        centred = (X - self.mean[..., None, :]) - self.mean_low[..., None, :]
        return centred / self.scale[..., None, :] if self.scaled else centred

    def restore(self, standardised: Array) -> Array:
        if self.scaled:
            standardised = standardised * self.scale[..., None, :]
        return (standardised + self.mean_low[..., None, :]) + self.mean[..., None, :]

    def project(self, shifted: Array) -> Array:
        """Step 5: the scores of `X - mean`."""
        return project(
            namespace(self.mean),
            shifted,
            self.mean_low,
            self.components,
            self.scale if self.scaled else None,
            self.deviations if self.whiten else None,
        )

    def inverse_transform(self, scores: Array) -> Array:
        if self.whiten:
            scores = scores * self.deviations[..., None, :]
        return self.restore(scores @ self.components)


def project(
    xp: Namespace,
    shifted: Array,
    mean_low: Array,
    components: Array,
    scale: Array | None,
    deviations: Array | None,
) -> Array:
    """Scores of `X - mean`, whitened if given deviations. Compilers can trace this."""
    low = mean_low[..., None, :]
    if scale is not None:
        shifted, low = shifted / scale[..., None, :], low / scale[..., None, :]
    scores = subtract_row(shifted @ components.mT, low @ components.mT)
    if deviations is None:
        return scores
    return scores / xp.where(deviations > 0, deviations, math.inf)[..., None, :]


def round_mean(mean: Array, mean_low: Array, dtype: DType) -> tuple[Array, Array]:
    """Round a mean to `dtype`, moving the digits that this cuts to its low part."""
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
    return {name: compact(array, dtype) for name, array in arrays.items()}
