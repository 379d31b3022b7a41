"""From a user's rows to a fit: all at once, or one batch of a stream."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._labels.features import Features
from .._labels.reading import Input, read_first, read_later
from .._platform.ambient import outside_inference_mode
from .._platform.standard import Shape
from .._platform.tracing import is_recorded, untraceable
from .._solve import gradients
from .._solve.lasting import lasting
from .._solve.measure import Request, measure
from .._solve.moments import Moments
from .._solve.plan import reads_once
from .._solve.route import require_streamable_width
from .._solve.settings import Settings
from .._solve.solve import solve
from .._solve.source import COLUMNS, ROWS, Block
from .._sources import unsupported
from .._sources.arrays import ArraySource
from .._sources.base import BaseSource
from .._sources.batches import require_not_collated
from .._sources.weights import require_spread
from .fit import Fit, home_on
from .missing import imputed_model, require_imputable, without_empty
from .model import Model
from .parameters import refuse, require_streamable


def read_to_fit(X: Any, settings: Settings) -> Input:
    data = read_first(
        X, settings.sample_axes, settings.batched, settings.missing != "raise"
    )
    _require_training_shape(data.source.shape, settings.batched)
    if settings.differentiable and (
        data.source.density is not None or not data.source.in_memory
    ):
        raise unsupported.DIFFERENTIABLE_STORAGE.error()
    return data


def fit_at_once(
    settings: Settings, feature_weight: Any, data: Input, weights: Any
) -> Fit:
    with outside_inference_mode():
        features = data.features.with_weights(feature_weight)
        source, features, complete = _counted_values(
            settings, data.weighted(weights), features
        )
        if source is None:
            raise ValueError("X has no values in any row of positive weight.")
        if not (reads_once(source, settings) and len(source.shape) == 2):
            source = source.counted()
        model, moments = model_of(source, settings, features, complete)
        return Fit.of(settings, features, moments, model, weights is not None)


def model_of(
    source: BaseSource, settings: Settings, features: Features, complete: bool = True
) -> tuple[Model, Moments | None]:
    """And the moments, where a fit keeps them. Unless `complete`, it imputes."""
    *stack, n, d = source.shape
    if stack and not (
        complete and (isinstance(source, ArraySource) or settings.differentiable)
    ):
        members = map(source.member, range(stack[0]))
        return Model.stacked(
            [model_of(x, settings, features, complete)[0] for x in members]
        ), None

    constant = source.detached()
    settings.require_fittable(
        n if source.weights is None else require_spread(source.weights), d
    )
    if not complete:
        return imputed_model(constant, settings, features), None
    roots = features.sqrt_weights_on(source.backend)
    if settings.differentiable:
        whole = solve(constant, replace(settings, n_components=None), roots)
        block = Block(source.whole(), source.weights)
        data, spectrum = gradients.attach(block, *whole, settings)
    else:
        data, spectrum = solve(constant, settings, roots)
    model = Model.of(data, spectrum, settings)
    kept = settings.keeps_moments(model.n_samples, d)
    return model, lasting(constant, data.moments, settings) if kept else None


def rows_like_the_fit(fit: Fit, X: Any, weights: Any) -> tuple[BaseSource, bool]:
    """Ready for `model_of`, and whether they are complete."""
    data = _read_more(fit, X)
    source, _, complete = _counted_values(
        fit.settings, data.weighted(weights), fit.features
    )
    if source is None:
        raise ValueError("X has no values in any row of positive weight.")
    return source.counted().detached(), complete


def fit_of_batch(
    fit: Fit | None, settings: Settings, feature_weight: Any, X: Any, weights: Any
) -> Fit | None:
    """The moments of a batch for the stream `fit`, or None if it has no rows."""
    require_streamable(settings)
    if fit is not None:
        fit.require_moments()
    if isinstance(X, list | tuple) and not X:
        return None
    require_not_collated(X)
    if fit is None:
        data = read_to_fit(X, settings)
        features = data.features.with_weights(
            feature_weight if data.features.width else None
        )
    else:
        data = _read_more(fit, X)
        features = fit.features.with_labels_of(data.features)
    if data.source.shape[ROWS] == 0:
        return None

    backend, home = data.source.backend, None
    with outside_inference_mode():
        source, features, _ = _counted_values(
            settings, data.weighted(weights), features
        )
        if source is None:
            return None
        width, source = source.shape[COLUMNS], source.detached()
        if isinstance(settings.n_components, int) and settings.n_components > width:
            refuse("n_components", settings.n_components, f"at most n_features={width}")
        require_streamable_width(width)

        if not (backend.has_float64 or is_recorded(source.cells)):
            source, home = source.on_host(), home_on(backend)
        moments = measure(source, Request(source.backend.wide, True, settings))
        if not isinstance(moments.mass.total, float):
            raise untraceable("A weighted stream")
        if moments.mass.rows == 0:
            return None
        moments = lasting(source, moments, settings)
    return Fit(settings, features, moments, home=home, weighted=weights is not None)


def _read_more(fit: Fit, X: Any) -> Input:
    data = read_later(X, fit.features, False, fit.settings.missing != "raise")
    _require_training_shape(data.source.shape, batched=False)
    fit.require_same_place(data.source.backend)
    return data


def _counted_values(
    settings: Settings, source: BaseSource, features: Features
) -> tuple[BaseSource | None, Features, bool]:
    """The source without what is skipped, and whether it has nothing to impute."""
    if settings.missing == "raise":
        return features.kept_of(source), features, True
    if settings.missing == "impute":
        require_imputable(source, settings)
    rest, features, complete = without_empty(source, features, settings.missing)
    return rest, features, complete or settings.missing == "skip"


def _require_training_shape(shape: Shape, batched: bool) -> None:
    if len(shape) > 2 and not batched:
        raise ValueError(
            f"X has shape {shape}, and fit takes two axes. Say which axes count rows "
            f"with sample_axes, or flatten it: reshape to (-1, {shape[-1]}). For one "
            "PCA per leading index, use batched=True."
        )
    if shape[COLUMNS] == 0 and shape[ROWS]:
        raise ValueError(
            f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )
    if 0 in shape[:-2]:
        raise ValueError(f"X has shape {shape}: a stack needs at least one matrix.")
