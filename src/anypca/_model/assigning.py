"""Building a model from arrays that are assigned to it, as scikit-learn programs do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from .._labels.features import Features, labels_of_last_axis
from .._labels.names import Names
from .._platform.arrays import require_same_device
from .._platform.backend import backend_of, cast, instance_of, namespace
from .._platform.dtypes import float_type_on
from .._platform.host import to_host
from .._platform.standard import Array
from .._platform.tracing import is_in_graph, known_false, known_true
from .._solve.model import Model, round_mean
from .._sources.values import as_array
from .fit import Fit
from .parameters import Parameters
from .unknown import DISCARDED, PER_COMPONENT, NotFittedError, Unknown


class Assigned(NamedTuple):
    """Arrays that were assigned, and are not yet part of the model."""

    arrays: dict[str, Any]  # The keys are attributes. A mean of None stands for zeros.
    names: Names | None = None  # These are the features' labels, if an array had any.

    def with_array(self, name: str, given: Any, fit: Fit | None) -> Assigned:
        """Check and copy one more array.

        Its shape is left for later, as others may change too.
        """
        if given is None and name == "mean_":
            return self._replace(arrays=self.arrays | {name: None})
        array = _checked_copy(name, given, fit)
        names = None if name == "explained_variance_" else labels_of_last_axis(given)
        # pandas numbers the entries of an array that was given no labels.
        if names is None or instance_of(names.original, "pandas", "RangeIndex"):
            return self._replace(arrays=self.arrays | {name: array})
        for known in (self.names, fit and fit.features.axis_names()):
            if known and len(known.keys) == len(names.keys):
                known.require_same(names, f"The labels of {name}")
        return Assigned(self.arrays | {name: array}, names)


def _checked_copy(name: str, given: Any, fit: Fit | None) -> Array:
    array = as_array(given, name)
    backend, xp = backend_of(array), namespace(array)
    if fit is not None:
        require_same_device(backend, fit.backend)
    array = counted = xp.astype(array, float_type_on(backend, array.dtype, name), copy=True)
    same_width = fit is not None and array.shape[-1:] == (fit.features.width,)
    if fit is not None and same_width and name == "mean_":
        counted = fit.features.compressed(array)  # A skipped feature's mean is NaN.
    if known_false(xp.isfinite(counted)):
        raise ValueError(f"{name} must hold finite real numbers.")
    if fit is not None and same_width and name == "components_":
        _require_zero_where_skipped(array, fit.features)
    if name == "explained_variance_" and known_false(array >= 0):
        raise ValueError(f"{name} must not be negative.")
    return array


def _require_zero_where_skipped(components: Array, features: Features) -> None:
    if features.kept is None or is_in_graph(components):
        return
    used: Any = to_host(components).reshape(-1, features.width).any(axis=0)
    used[features.kept] = False
    if used.any():
        raise ValueError(
            f"components_ is not 0 at {features.name(int(used.argmax()))}, which this "
            "PCA skips. Assign the arrays to a new PCA()."
        )


def assembled(
    fit: Fit | None, settings: Parameters, feature_weight: Any, assigned: Assigned
) -> Fit:
    """Return the fit with the assigned arrays, or raise if they make no model."""
    arrays = assigned.arrays
    components = arrays.get("components_")
    if components is not None and components.ndim < 2:
        raise ValueError(f"components_ has shape {tuple(components.shape)}, and needs (k, d).")
    if (
        fit is None
        or not fit.ready
        or not (components is None or _has_features_of(fit, components))
    ):
        earlier, fit = fit, _from_nothing(settings, arrays, fit)
        if settings.scale or feature_weight is not None:
            raise ValueError(
                "scale and feature_weight need each feature's scale, which only a fit "
                "gives. Assign to a PCA without them, and scale the rows yourself. To "
                "copy a whole model, use state_dict."
            )
        # If k is unchanged, the earlier variances still apply.
        if earlier is not None and earlier.ready:
            old = earlier.whole_model.variances
            if getattr(old, "shape", None) == fit.whole_model.components.shape[:-1]:
                arrays = {"explained_variance_": old} | arrays
    model, features = fit.whole_model, fit.features
    dtype, stack = model.mean.dtype, tuple(model.mean.shape[:-1])
    for array in arrays.values():
        if array is not None:
            require_same_device(backend_of(array), fit.backend)

    if components is not None:
        model = _with_components(fit, cast(components, dtype))
    if "mean_" in arrays:
        mean: Any = arrays["mean_"]
        if mean is not None:
            _require_shape("mean_", mean, (*stack, features.width))
        mean = 0 * model.mean if mean is None else features.compressed(mean)
        mean, low = (cast(x, dtype) for x in round_mean(mean, 0 * mean, dtype))
        model = model._replace(mean=mean, mean_low=low)
    if (variances := arrays.get("explained_variance_")) is not None:
        _require_shape("explained_variance_", variances, tuple(model.components.shape[:-1]))
        deviations = namespace(variances).sqrt(variances)
        model = model._replace(variances=cast(variances, dtype), deviations=cast(deviations, dtype))
    names = assigned.names
    if names and features.shape == (len(names.keys),) and not features.axis_names():
        features = replace(features, names=names)
    return replace(fit, features=features, solved=[model])


def _has_features_of(fit: Fit, components: Array) -> bool:
    own, new = fit.whole_model.components.shape, components.shape
    return (*own[:-2], own[-1]) == (*new[:-2], new[-1])


def _require_shape(name: str, array: Array, needed: tuple[int, ...]) -> None:
    if tuple(array.shape) != needed:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, and components_ needs {needed}.")


def _with_components(fit: Fit, components: Array) -> Model:
    """Replace the components. The leading ones, with any signs, truncate the model."""
    model, count = fit.whole_model, components.shape[-2]
    xp, own = namespace(components), model.components
    if count <= own.shape[-2] and known_true(xp.abs(components) == xp.abs(own[..., :count, :])):
        return fit.truncate(count).whole_model._replace(components=components)
    if count != own.shape[-2]:
        model = model._replace(**_unknown(*PER_COMPONENT, *DISCARDED))
    return model._replace(components=components, correlations=None, correlated_axes=None)


def _from_nothing(settings: Parameters, arrays: dict[str, Any], earlier: Fit | None) -> Fit:
    """Make a model that knows only the shape of the assigned components."""
    if "components_" not in arrays:
        raise NotFittedError("This PCA has no components. Assign components_ too, or call fit.")
    components = arrays["components_"]
    *stack, _, d = components.shape
    if "mean_" not in arrays:
        if earlier is not None and earlier.ready:
            raise ValueError(
                f"components_ has shape {tuple(components.shape)}, and mean_ has "
                f"{earlier.features.width} features. Assign both, or neither."
            )
        raise NotFittedError("This PCA has no mean. Assign mean_ too, or None for zeros.")
    backend, dtype = backend_of(components), components.dtype
    zeros = backend.full((*stack, d), 0.0, dtype)
    unknown = _unknown("n_samples", "solver", "effective_rows", *PER_COMPONENT, *DISCARDED)
    model = Model(
        whiten=settings.whiten,
        ridge=settings.whiten_ridge,
        scaled=False,
        components=components,
        mean=zeros,
        mean_low=zeros,
        scale=zeros + 1,
        **unknown,
    )
    plain = replace(
        settings, n_components=None, sample_axes=None, batched=bool(stack), missing="raise"
    )
    return Fit(plain, Features((d,)), None, [model])


def _unknown(*fields: str) -> dict[str, Any]:
    return {field: Unknown(field) for field in fields}
