"""From a user's rows to a fit, all at once."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from .._labels.features import Features
from .._labels.reading import Input, read_first, read_later
from .._platform.ambient import outside_inference_mode
from .._platform.backend import Backend
from .._platform.standard import Shape
from .._platform.tracing import is_recorded
from .._solve import gradients
from .._solve.arithmetic import ones_where, sum_down
from .._solve.lasting import lasting
from .._solve.moments import Moments
from .._solve.plan import reads_once
from .._solve.settings import KEPT_WIDTH, Settings
from .._solve.solve import solve
from .._solve.source import COLUMNS, ROWS, Block, Cut
from .._sources import unsupported
from .._sources.arrays import THREADED_FROM, ArraySource
from .._sources.base import BaseSource
from .._sources.opening import with_all_ranks
from .._sources.weights import require_spread
from .fit import MOST_HALVINGS, Fit, require_same_place
from .missing import imputed_model, require_imputable, without_empty
from .model import Model

# From so many operations on, the calls of a fit are under a tenth of its time.
ALONE_FROM = 2**27


def read_to_fit(X: Any, settings: Settings) -> Input:
    data = read_first(
        X, settings.sample_axes, settings.batched, settings.missing != "raise"
    )
    _require_training_shape(data.source.shape, settings.batched)
    if settings.differentiable and (
        data.source.density is not None or not data.source.in_memory
    ):
        raise unsupported.DIFFERENTIABLE_STORAGE.error()
    if settings.differentiable:
        data.samples.require_all_here()
    if settings.svd_solver == "gram_eigh" and not data.source.gives_columns:
        raise unsupported.GRAM_ON_SHARDS.error()
    return data


def fit_at_once(
    settings: Settings, feature_weight: Any, data: Input, weights: Any
) -> Fit:
    with outside_inference_mode():
        features = data.features.with_weights(feature_weight)
        source, features, complete = counted_values(
            settings, data.weighted(weights), features
        )
        if source is None:
            raise ValueError("X has no values in any row of positive weight.")
        source = decayed(source, settings.half_life)
        if not (reads_once(source, settings) and len(source.shape) == 2):
            source = source.counted()
        weighted = weights is not None or settings.half_life is not None
        model, moments = model_of(source, settings, features, complete)
        return Fit.of(settings, features, moments, model, weighted)


def model_of(
    source: BaseSource, settings: Settings, features: Features, complete: bool = True
) -> tuple[Model, Moments | None]:
    """And the moments, where a fit keeps them. Unless `complete`, it imputes."""
    *stack, n, d = source.shape
    if stack and _is_fitted_one_by_one(source, settings, complete):
        alone, members = (
            replace(settings, batched=len(stack) > 1),
            map(source.member, range(stack[0])),
        )
        return Model.stacked(
            [model_of(x, alone, features, complete)[0] for x in members]
        ), None

    constant = source.detached()
    if source.ranks is not None:
        constant = with_all_ranks(constant)
        n, source = constant.mass().rows, constant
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
        rows = constant.without_ignored_rows()
        # A small `eigh` gains nothing from BLAS's threads, which then spin for a while.
        small = min(n, d) <= KEPT_WIDTH and n * d >= THREADED_FROM
        with rows.passes(Cut(ROWS, rows.dtype)) if small else nullcontext():
            data, spectrum = solve(rows, settings, roots)
    model = Model.of(data, spectrum, settings)
    kept = settings.keeps_moments(model.n_samples, d)
    return model, lasting(constant, data.moments, settings) if kept else None


def _is_fitted_one_by_one(
    stack: BaseSource, settings: Settings, complete: bool
) -> bool:
    """Together, matrices share their calls. Alone, each can take its own best route."""
    if settings.differentiable or is_recorded(stack.cells):
        return False
    if not (complete and isinstance(stack, ArraySource)):
        return True
    n, d = stack.shape[-2:]
    same_count = settings.n_components is not None or stack.weights is None
    large = n * d * min(n, d) > ALONE_FROM and not stack.backend.accelerated
    return large and same_count


def rows_like_the_fit(fit: Fit, X: Any, weights: Any) -> tuple[BaseSource, bool]:
    """Ready for `model_of`, and whether they are complete."""
    data = read_more(X, fit.features, fit.settings, fit.backend)
    data.samples.require_all_here()
    source, _, complete = counted_values(
        fit.settings, data.weighted(weights), fit.features
    )
    if source is None:
        raise ValueError("X has no values in any row of positive weight.")
    return decayed(source, fit.settings.half_life).counted().detached(), complete


def decayed(source: BaseSource, half_life: float | None) -> BaseSource:
    """Halve each row's weight for every so many rows of positive weight after it."""
    if half_life is None:
        return source
    source, backend = source.counted(), source.backend
    weights = source.weights
    weights = backend.full((source.shape[ROWS], 1), 1.0) if weights is None else weights
    counted = ones_where(weights > 0)
    after = sum_down(counted) - backend.xp.cumulative_sum(counted, axis=ROWS)
    if source.ranks is not None:
        after = after + source.ranks.before_and_after(float(sum_down(counted)))[1]
    most = MOST_HALVINGS if backend.has_float64 else MOST_HALVINGS // 9
    halvings = backend.xp.clip(after / half_life, max=most)
    return source.weighted((weights * 2.0**-halvings)[..., 0]).counted()


def read_more(
    X: Any, features: Features, settings: Settings, backend: Backend
) -> Input:
    data = read_later(X, features, False, settings.missing != "raise")
    _require_training_shape(data.source.shape, batched=False)
    require_same_place(data.source.backend, backend)
    return data


def counted_values(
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
