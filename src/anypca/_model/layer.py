"""A model as the plain arrays and numbers that a layer or a compiled graph takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._labels.features import Features
from .._platform.backend import backend_of, cast
from .._platform.standard import Array, Shape
from .._solve.model import Model
from .edits import same_shape, value_of
from .fit import Fit
from .unknown import Unknown


class GraphInputs(NamedTuple):
    """All models of one shape have these alike, whatever their history, and so share a graph.

    The edited arrays are those that users hold and may write to, or else the fit's own.
    """

    components: Array
    mean: Array
    mean_low: Array
    scale: Array
    variances: Array
    deviations: Array
    discarded: Array
    edited_mean: Array
    edited_variances: Array
    has_deviations: bool
    kept: Any
    shape: Shape
    axes: tuple[int, ...]
    has_sample_axes: bool

    @classmethod
    def of(cls, fit: Fit, overlay: Mapping[str, Any]) -> GraphInputs:
        model, features, backend = fit.whole_model, fit.features, fit.backend
        components = overlay.get("components_", model.components)
        variances, deviations = model.variances, model.deviations
        if isinstance(deviations, Unknown):
            variances, deviations = (backend.xp.ones_like(components[..., 0]) for _ in range(2))
        edited: Any = overlay.get("explained_variance_")
        is_edited = edited is not None and same_shape(edited, deviations)
        kept = features.kept
        return cls(
            components,
            model.mean,
            model.mean_low,
            model.scale,
            variances,
            deviations,
            has_discarded(model),
            # A compiler would tell an array that stands twice from two that are equal.
            overlay["mean_"] if "mean_" in overlay else value_of(fit, "mean_") + 0,
            edited if is_edited else variances + 0,
            is_edited or deviations is model.deviations,
            None if kept is None else backend.xp.asarray(kept, dtype=None, device=backend.device),
            features.shape,
            feature_axes(features, model.mean.ndim - 1),
            features.sample_axes is not None,
        )


def has_discarded(model: Model) -> Array:
    """Return 1 or 0, which a cast to half precision leaves as it is."""
    ones = backend_of(model.mean).xp.ones_like(model.mean[..., 0])
    return ones if model.discarded is None else cast(model.discarded != 0, ones.dtype)


def feature_axes(features: Features, stack: int) -> tuple[int, ...]:
    """Count the features' axes from the end."""
    samples = (*range(stack), *(features.sample_axes or (stack,)))
    count = len(samples) + len(features.shape)
    return tuple(axis - count for axis in range(count) if axis not in samples)
