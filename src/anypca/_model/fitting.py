"""From a user's rows to a `Fit`, all at once."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from .._labels.features import Features
from .._labels.reading import Input, read_for_fit, read_for_model
from .._platform.backend import Backend
from .._platform.context import outside_inference_mode
from .._platform.standard import Shape
from .._platform.tracing import is_in_graph, is_one_of_a_batch
from .._solve.arithmetic import column_sums, indicator
from .._solve.model import Model
from .._solve.moments.moments import Moments
from .._solve.precision import needs_the_host
from .._solve.settings import MAX_KEPT_MOMENTS_WIDTH, Settings
from .._solve.solve import solve, takes_single_pass
from .._solve.source import COLUMNS, ROWS, Block, BlockHint
from .._sources import unsupported
from .._sources.arrays import THREADED_FROM, ArraySource
from .._sources.base import BaseSource, require_two_weighted_rows
from .._sources.opening import with_all_ranks
from .fit import MAX_HALVINGS, Fit, require_same_device
from .missing import imputed_model, require_imputable, without_empty
from .without_float64 import persistent

# From this many operations on, the overhead of calls is under a tenth of a fit's time.
FIT_ALONE_FROM = 2**27


def read_training_data(X: Any, settings: Settings) -> Input:
    """Read the input of a first fit, and refuse what the settings cannot work on."""
    data = read_for_fit(X, settings.sample_axes, settings.batched, settings.missing != "raise")
    _require_training_shape(data.source.shape, settings.batched)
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


def fit_at_once(settings: Settings, feature_weight: Any, data: Input, weights: Any) -> Fit:
    """Do the work of `PCA.fit`."""
    with outside_inference_mode():
        features = data.features.with_weights(feature_weight)
        source, features, complete = without_skipped(settings, data.weighted(weights), features)
        if source is None:
            raise ValueError("X has no values in any row of positive weight.")
        source = with_decay_weights(source, settings.half_life)
        if not (takes_single_pass(source, settings) and len(source.shape) == 2):
            source = source.with_row_count()
        weighted = weights is not None or settings.half_life is not None
        model, moments = model_of(source, settings, features, complete)
        return Fit.of(settings, features, moments, model, weighted)


def model_of(
    source: BaseSource, settings: Settings, features: Features, complete: bool = True
) -> tuple[Model, Moments | None]:
    """Return the model, and the moments if a fit keeps them.

    Unless the source is `complete`, its missing values are imputed.
    """
    *stack, n, d = source.shape
    if stack and _is_fitted_one_by_one(source, settings, complete):
        alone = replace(settings, batched=len(stack) > 1)
        members = map(source.member, range(stack[0]))
        return Model.stacked([model_of(x, alone, features, complete)[0] for x in members]), None

    constant = source.detached()
    if source.ranks is not None:
        constant = with_all_ranks(constant)
        n, source = constant.weight_sums().rows, constant
    settings.require_fittable(
        n if source.weights is None else require_two_weighted_rows(source.weights), d
    )
    if not complete:
        return imputed_model(constant, settings, features), None
    if needs_the_host(source.backend) and not _is_traced(source, settings):
        model, moments = model_of(constant.on_host(), settings, features)
        return model.to(source.backend, source.dtype), moments
    sqrt_feature_weights = features.sqrt_weights_on(source.backend)
    if settings.differentiable:
        from .._statistics import gradients

        whole = solve(constant, replace(settings, n_components=None), sqrt_feature_weights)
        block = Block(source.whole(), source.weights)
        data, spectrum = gradients.attach(block, *whole, settings)
    else:
        rows = constant.without_ignored_rows()
        # A small `eigh` gains nothing from BLAS's threads, which would then spin for a
        # while and slow the `transform` that follows.
        small = min(n, d) <= MAX_KEPT_MOMENTS_WIDTH and n * d >= THREADED_FROM
        with rows.repeated_passes(BlockHint(ROWS, rows.dtype)) if small else nullcontext():
            data, spectrum = solve(rows, settings, sqrt_feature_weights)
    model = Model.of(data, spectrum, settings)
    kept = settings.keeps_moments(model.n_samples, d)
    return model, persistent(constant, data.moments, settings) if kept else None


def _is_traced(source: BaseSource, settings: Settings) -> bool:
    return settings.differentiable or is_one_of_a_batch(source.storage)


def _is_fitted_one_by_one(stack: BaseSource, settings: Settings, complete: bool) -> bool:
    """Tell whether to loop over a stack.

    Together, small matrices share the overhead of calls. Alone, a large one can take
    its own best route.
    """
    if settings.differentiable or is_in_graph(stack.storage):
        return False
    if not (complete and isinstance(stack, ArraySource)):
        return True
    n, d = stack.shape[-2:]
    same_count = settings.n_components is not None or stack.weights is None
    large = n * d * min(n, d) > FIT_ALONE_FROM and not stack.backend.is_gpu
    return large and same_count


def rows_like_the_fit(fit: Fit, X: Any, weights: Any) -> tuple[BaseSource, bool]:
    """Prepare rows for `model_of` as the fit's were. Also tell if they are complete."""
    data = read_more_training_data(X, fit.features, fit.settings, fit.backend)
    data.samples.require_all_here()
    source, _, complete = without_skipped(fit.settings, data.weighted(weights), fit.features)
    if source is None:
        raise ValueError("X has no values in any row of positive weight.")
    return with_decay_weights(source, fit.settings.half_life).with_row_count().detached(), complete


def with_decay_weights(source: BaseSource, half_life: float | None) -> BaseSource:
    """Halve a row's weight for every `half_life` later rows of positive weight."""
    if half_life is None:
        return source
    source, backend = source.with_row_count(), source.backend
    weights = source.weights
    weights = backend.full((source.shape[ROWS], 1), 1.0) if weights is None else weights
    counted = indicator(weights > 0)
    after = column_sums(counted) - backend.xp.cumulative_sum(counted, axis=ROWS)
    if source.ranks is not None:
        after = after + source.ranks.before_and_after(float(column_sums(counted)))[1]
    # float32 ends near 2⁻¹²⁶, so there the limit is 100 halvings.
    most = MAX_HALVINGS if backend.has_float64 else MAX_HALVINGS // 9
    halvings = backend.xp.clip(after / half_life, max=most)
    return source.weighted((weights * 2.0**-halvings)[..., 0]).with_row_count()


def read_more_training_data(
    X: Any, features: Features, settings: Settings, backend: Backend
) -> Input:
    data = read_for_model(X, features, False, settings.missing != "raise")
    _require_training_shape(data.source.shape, batched=False)
    require_same_device(data.source.backend, backend)
    return data


def without_skipped(
    settings: Settings, source: BaseSource, features: Features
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


def _require_training_shape(shape: Shape, batched: bool) -> None:
    if len(shape) > 2 and not batched:
        raise ValueError(
            f"X has shape {shape}, and fit takes two axes. Say which axes count rows "
            f"with sample_axes, or flatten it: reshape to (-1, {shape[-1]}). For one "
            "PCA per leading index, use batched=True."
        )
    if shape[COLUMNS] == 0 and shape[ROWS]:
        raise ValueError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if 0 in shape[:-2]:
        raise ValueError(f"X has shape {shape}: a stack needs at least one matrix.")
