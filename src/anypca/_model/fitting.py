"""From a user's rows to a `Fit`, all at once."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from .._labels.features import Features
from .._labels.reading import Input, read_for_fit, read_for_model
from .._platform.arrays import require_same_device
from .._platform.backend import Backend
from .._platform.context import outside_inference_mode, with_float64
from .._platform.standard import Array
from .._platform.tracing import is_in_graph
from .._solve.checks import require_training_shape
from .._solve.fit import fit_source, in_parts, require_fittable
from .._solve.model import Model
from .._solve.moments.moments import Moments
from .._solve.plan import takes_single_pass
from .._solve.solve import solve
from .._solve.source import Block
from .._sources import unsupported
from .._sources.arrays import ArraySource
from .._sources.base import BaseSource
from .._sources.opening import with_all_ranks
from .decay import with_decay_weights
from .fit import Fit, marker_for
from .light_rows import lightest_weight, with_rows_inside
from .missing import imputed_model, require_imputable, without_empty
from .parameters import Parameters
from .without_float64 import on_host, with_square_root


def read_training_data(X: Any, settings: Parameters) -> Input:
    """Read the input of a first fit, and refuse what the settings cannot work on."""
    data = read_for_fit(X, settings.sample_axes, settings.batched, settings.missing != "raise")
    require_training_shape(data.source.shape, settings.batched)
    if settings.differentiable and (data.source.density is not None or not data.source.in_memory):
        raise unsupported.DIFFERENTIABLE_STORAGE.error()
    if len(data.source.shape) > 2 and not data.source.has_whole_columns:
        if data.source.ranks is not None:
            raise unsupported.STACK_ON_RANKS.error()
        data = data._replace(source=data.source.with_whole_stack())
    if settings.differentiable:
        data.samples.require_all_here()
    if settings.svd_solver == "gram_eigh" and not data.source.has_whole_columns:
        raise unsupported.GRAM_ON_SHARDS.error()
    return data


def fit_at_once(settings: Parameters, feature_weight: Any, data: Input, weights: Any) -> Fit:
    """Do the work of `PCA.fit`."""
    with outside_inference_mode():
        source: Any = data.source
        # A plain matrix with the usual options has nothing to skip, to weight or to share.
        is_plain = type(source) is ArraySource and data.samples.placement is None
        if is_plain and weights is feature_weight is None and settings.take_rows_as_they_are:
            settings.require_fittable(*source.shape)
            source = data.features.kept_of(source).detached()
            model, moments = _solved(source, settings, None)
            return Fit.of(settings, data.features, moments, model, weighted=False)

        features = data.features.with_weights(feature_weight)
        source, features, complete = without_skipped(settings, data.weighted(weights), features)
        if source is None:
            raise ValueError("X has no values in any row of positive weight.")
        given, source = source, with_decay_weights(source, settings.half_life)
        if not (takes_single_pass(source, settings) and len(source.shape) == 2):
            source = source.with_row_count()
        weighted = weights is not None or settings.half_life is not None
        model, moments = model_of(source, settings, features, complete)
        if weighted:
            model = with_rows_inside(model, source, settings.center, complete)
        fit = Fit.of(settings, features, moments, model, weighted)
        fit = fit if weights is None else replace(fit, lightest=lightest_weight(given))
        return fit.shared_by(data.samples.mesh)


def fit_in_float64(
    settings: Parameters, feature_weight: Any, X: Any, weights: Any, backend: Backend
) -> Fit:
    """Do the same with JAX's float64 turned on, and leave only float32 on the device."""
    with with_float64():
        data = read_training_data(X, settings)
        data = data._replace(source=replace(data.source, dtype=backend.widest_float))
        fit = fit_at_once(settings, feature_weight, data, weights).with_moments(on_host)
    return replace(fit, device_marker=marker_for(fit.moments, backend))


def model_of(
    source: BaseSource, settings: Parameters, features: Features, complete: bool = True
) -> tuple[Model, Moments | None]:
    """Return the model, and the moments if a fit keeps them.

    Unless the source is `complete`, its missing values are imputed.
    """
    *stack, _, d = source.shape
    together = settings.differentiable or is_in_graph(source.storage)
    if stack and not (together or (complete and isinstance(source, ArraySource))):
        require_fittable(source, settings)
        fit = partial(model_of, features=features, complete=complete)
        return in_parts(source, settings, fit), None

    constant = with_all_ranks(source.detached())
    if source.ranks is not None:
        settings.require_fittable(constant.weight_sums().rows, d)
    require_fittable(constant, settings)
    if not complete:
        return imputed_model(constant, settings, features), None
    sqrt_feature_weights = features.sqrt_weights_on(source.backend)
    if settings.differentiable:
        from .._statistics import gradients

        whole = solve(constant, replace(settings, n_components=None), sqrt_feature_weights)
        block = Block(source.whole(), source.weights)
        return Model.of(*gradients.attach(block, *whole.on_device(), settings), settings), None
    return _solved(constant, settings, sqrt_feature_weights)


def _solved(
    source: BaseSource, settings: Parameters, sqrt_feature_weights: Array | None
) -> tuple[Model, Moments | None]:
    model, moments = fit_source(source, settings, sqrt_feature_weights)
    if moments and not source.backend.has_float64:
        moments = with_square_root(source, moments, settings)
    return model, moments


def read_more_training_data(
    X: Any, features: Features, settings: Parameters, backend: Backend
) -> Input:
    data = read_for_model(X, features, False, settings.missing != "raise")
    require_training_shape(data.source.shape, batched=False)
    require_same_device(data.source.backend, backend)
    return data


def without_skipped(
    settings: Parameters, source: BaseSource, features: Features
) -> tuple[BaseSource | None, Features, bool]:
    """Drop the skipped rows and features.

    Also tell whether no NaN is left to impute.
    """
    if settings.missing == "raise":
        return features.kept_of(source), features, True
    if settings.missing == "impute":
        require_imputable(source, settings)
    rest, features, complete = without_empty(source, features, settings.missing)
    return rest, features, complete or settings.missing == "skip"
