"""Checking the arrays that users assign or write to, and building them into a model."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from .._labels.features import Features, labels_of_last_axis
from .._labels.names import Names
from .._platform.arrays import require_same_device
from .._platform.backend import backend_of, cast, instance_of, is_array, namespace
from .._platform.dtypes import float_type_on
from .._platform.host import move, to_host
from .._platform.standard import Array
from .._platform.tracing import is_in_graph, is_one_of_a_batch, known_false, known_true
from .._solve.arithmetic import row_maxima, row_sums, safe_divide, safe_sqrt
from .._solve.model import PER_COMPONENT, Model, round_mean
from .._solve.products import matmul
from .._sources.values import as_array
from .fit import Fit
from .parameters import Parameters
from .unknown import DISCARDED, NotFittedError, Unknown, unknown_fields

# These attributes can be edited, and each shows this field of a `Model`.
FIELDS = {
    "components_": "components",
    "mean_": "mean",
    "explained_variance_": "variances",
    "explained_variance_ratio_": "ratios",
    "singular_values_": "singular_values",
    "noise_variance_": "noise_variance",
}
PROJECTING = ("components_", "mean_", "explained_variance_")
SIZES = ("explained_variance_", "explained_variance_ratio_", "singular_values_")

# Components this close are the same. It is some 100 float32 roundings, and moves a variance by at
# most 1e-10 of the largest.
SAME_WITHIN = 1e-5
NEGATIVE_ROUNDINGS = 450  # In float64, this is the promised absolute error.

Arrays = Mapping[str, Any]


def value_of(fit: Fit, name: str) -> Any:
    """Return an attribute as users see it. It may be `Unknown`."""
    value = getattr(fit.whole_model, FIELDS[name])
    return fit.features.expanded(value, math.nan) if name == "mean_" else value


def checked_copy(name: str, given: Any, fit: Fit | None) -> Array:
    """Check an assigned array. Its shape is left for later, as others may change too."""
    array = as_array(given, name)
    dtype = float_type_on(backend := backend_of(array), array.dtype, name)
    if fit is not None and name not in PROJECTING and not is_array(given):
        array = move(array, backend := fit.backend, dtype := backend.widest_float)
    if fit is not None:
        require_same_device(backend, fit.backend)
    array = counted = backend.xp.astype(array, dtype, copy=True)
    same_width = fit is not None and array.shape[-1:] == (fit.features.width,)
    if fit is not None and same_width and name == "mean_":
        counted = fit.features.compressed(array)  # A skipped feature's mean is NaN.
    if known_false(backend.xp.isfinite(counted)):
        raise ValueError(f"{name} must hold finite real numbers.")
    if fit is not None and same_width and name == "components_":
        _require_zero_where_skipped(array, fit.features)
    if name not in ("components_", "mean_") and known_false(array >= 0):
        # `eigh` leaves a null on either side of 0, by a few ε of the largest eigenvalue.
        least = -NEGATIVE_ROUNDINGS * backend.epsilon(dtype) * backend.xp.max(array)
        if known_false(array >= least):
            raise ValueError(f"{name} must not be negative.")
        array = backend.xp.clip(array, min=0.0)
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


def checked_labels(name: str, given: Any, earlier: Names | None, fit: Fit | None) -> Names | None:
    """Return the features' labels, from an assigned array or else from an earlier one."""
    names = labels_of_last_axis(given) if name in ("components_", "mean_") else None
    # pandas numbers the entries of an array that was given no labels.
    if names is None or instance_of(names.original, "pandas", "RangeIndex"):
        return earlier
    for known in (earlier, fit and fit.features.axis_names()):
        if known and len(known.keys) == len(names.keys):
            known.require_same(names, f"The labels of {name}")
    return names


# Comparing


def same_shape(a: Any, b: Any) -> bool:
    return not isinstance(b, Unknown) and tuple(a.shape) == tuple(b.shape)


def was_written(name: str, array: Array, fit: Fit) -> bool:
    """Tell whether an array that was handed out no longer has the fit's values."""
    array = fit.features.compressed(array) if name == "mean_" else array
    own = getattr(fit.whole_model, FIELDS[name])
    return same_shape(array, own) and known_false(cast(array, own.dtype) == own)


def are_same_axes(components: Array, own: Array) -> bool:
    """Tell whether two sets of components differ only in signs. A trace takes that on trust."""
    if not same_shape(components, own):
        return False
    xp, components = namespace(own), cast(components, own.dtype)
    distances = xp.minimum(*(row_sums(x * x) for x in (components - own, components + own)))
    return not known_false(distances <= SAME_WITHIN**2)


def are_other_sizes(sizes: Array, own: Array) -> bool:
    """Tell whether sizes may be meant for other components, in every matrix of a stack.

    A multiple of the old ones is not, since it only changes their divisor or unit.
    """
    if not same_shape(sizes, own) or 0 in own.shape:
        return True
    a, b = (safe_divide(x, row_sums(x)) for x in (cast(sizes, own.dtype), own))
    return not known_false(row_maxima(namespace(a).abs(a - b)) > SAME_WITHIN)


def are_leading_rows(components: Array, own: Array) -> bool:
    count = components.shape[-2]
    traced = is_one_of_a_batch(components)
    return count < own.shape[-2] and not traced and are_same_axes(components, own[..., :count, :])


def are_some_rows(components: Array, own: Array) -> bool:
    """Tell whether these are fewer of the same components, in any order."""
    if not (has_features_of(components, own) and components.shape[-2] < own.shape[-2]):
        return False
    xp = namespace(own)
    cosines = row_maxima(xp.abs(matmul(cast(components, own.dtype), own.mT)))
    return known_true(xp.abs(cosines - 1) < SAME_WITHIN)


def has_features_of(components: Array, own: Array) -> bool:
    return (*own.shape[:-2], own.shape[-1]) == (*components.shape[:-2], components.shape[-1])


# Building


def projecting_model(model: Model, arrays: Arrays, compress: Any) -> Model:
    """Put the arrays that `transform` follows into a model, without reading a value.

    A value that is unchanged keeps the digits that the model holds beside it.
    """
    xp, dtype = namespace(model.mean), model.mean.dtype
    fields: dict[str, Any] = {}
    if "components_" in arrays:
        fields["components"] = cast(arrays["components_"], dtype)
    if "mean_" in arrays:
        given = compress(arrays["mean_"])
        mean, low = (cast(x, dtype) for x in round_mean(given, 0 * given, dtype))
        unchanged = (mean == model.mean) & (low == 0)
        fields = {**fields, "mean": mean, "mean_low": xp.where(unchanged, model.mean_low, low)}
    given = arrays.get("explained_variance_")
    if given is not None and given.shape == fields.get("components", model.components).shape[:-1]:
        variances, deviations = cast(given, dtype), cast(safe_sqrt(given), dtype)
        if same_shape(given, model.variances) and not is_in_graph(given):
            deviations = xp.where(variances == model.variances, model.deviations, deviations)
        fields = {**fields, "variances": variances, "deviations": deviations}
    # torch 2.4 can compile neither `_replace` nor `|=`.
    return type(model)(*[fields.get(name, getattr(model, name)) for name in type(model)._fields])


def consistent_model(
    fit: Fit, arrays: Arrays, changed: Collection[str], assigned_early: Collection[str]
) -> Model:
    """Build in the arrays that have changed, and mark as unknown what they make untrue.

    Other components than the fit's have only the sizes that are `assigned_early`, or were
    rewritten too.
    """
    model, used = fit.whole_model, {name: arrays[name] for name in changed}
    are_new = "components_" in used and not are_same_axes(used["components_"], model.components)
    if are_new:
        _require_zero_where_skipped(used["components_"], fit.features)
        used = {
            x: y for x, y in used.items() if x not in SIZES or are_other_sizes(y, value_of(fit, x))
        }
        used |= {name: arrays[name] for name in assigned_early if name in arrays}
    model = projecting_model(model, used, fit.features.compressed)
    fields: dict[str, Any] = {}
    if are_new:
        fields = unknown_fields(*PER_COMPONENT, *DISCARDED)
        fields |= {"correlations": None, "correlated_axes": None, "rounding": None}
    shape, dtype = tuple(model.components.shape[:-1]), model.mean.dtype
    for name in SIZES:
        if name in used and tuple(used[name].shape) == shape:
            fields[FIELDS[name]] = cast(used[name], dtype)
    if "explained_variance_" in used and not isinstance(fields.get("variances"), Unknown):
        fields["deviations"] = model.deviations
    noise = used.get("noise_variance_")
    if noise is not None and tuple(noise.shape) == shape[:-1]:
        if (
            are_new
            or not same_shape(noise, model.noise_variance)
            or was_written("noise_variance_", noise, fit)
        ):
            fields |= unknown_fields(*DISCARDED)
        fields["noise_variance"] = cast(noise, dtype)
        fields["noise_deviation"] = cast(safe_sqrt(noise), dtype)
    if "noise_deviation" in fields:
        # Fewer components than the fit's have left some of its variance out.
        known = model.discarded is not None and shape[-1] >= fit.whole_model.components.shape[-2]
        ones = backend_of(model.mean).full(shape[:-1], 1.0, dtype)
        fields["fitted_noise"] = model.discarded if known else ones
    return model._replace(**fields)


def fit_for_assigned(
    fit: Fit | None, arrays: Arrays, assigned: Collection[str], settings: Parameters, weights: Any
) -> Fit:
    """Return the fit that assigned arrays change, or a blank one. Raise if they make no model."""
    fit = fit if fit is not None and fit.ready else None
    components = arrays.get("components_")
    if components is not None and components.ndim < 2:
        raise ValueError(f"components_ has shape {tuple(components.shape)}, and needs (k, d).")
    if fit is None or not (
        components is None or has_features_of(components, fit.whole_model.components)
    ):
        fit = _blank(settings, {name: arrays[name] for name in assigned}, fit)
        if settings.scale or weights is not None:
            raise ValueError(
                "scale and feature_weight need each feature's scale, which only a fit "
                "gives. Assign to a PCA without them, and scale the rows yourself. To "
                "copy a whole model, use state_dict."
            )
    *stack, k, d = (fit.whole_model.components if components is None else components).shape
    for name in assigned:
        if arrays[name] is not None:
            require_same_device(backend_of(arrays[name]), fit.backend)
    for name, needed in [("mean_", (*stack, d)), ("explained_variance_", (*stack, k))]:
        if name in assigned and arrays[name] is not None and tuple(arrays[name].shape) != needed:
            raise ValueError(
                f"{name} has shape {tuple(arrays[name].shape)}, and components_ needs {needed}."
            )
    return fit


def _blank(settings: Parameters, arrays: Arrays, earlier: Fit | None) -> Fit:
    """Make a model that knows only the assigned components."""
    if "components_" not in arrays:
        raise NotFittedError("This PCA has no components. Assign components_ too, or call fit.")
    components = arrays["components_"]
    *stack, _, d = components.shape
    if "mean_" not in arrays:
        if earlier is not None:
            raise ValueError(
                f"components_ has shape {tuple(components.shape)}, and mean_ has "
                f"{earlier.features.width} features. Assign both, or neither."
            )
        raise NotFittedError("This PCA has no mean. Assign mean_ too, or None for zeros.")
    zeros = backend_of(components).full((*stack, d), 0.0, components.dtype)
    model = Model(
        whiten=settings.whiten,
        ridge=settings.whiten_ridge,
        scaled=False,
        components=components,
        mean=zeros,
        mean_low=zeros,
        scale=zeros + 1,
        **unknown_fields("n_samples", "solver", "effective_rows", *PER_COMPONENT, *DISCARDED),
    )
    plain = replace(
        settings, n_components=None, sample_axes=None, batched=bool(stack), missing="raise"
    )
    return Fit(plain, Features((d,)), None, [model])
