"""From a source of rows to a model."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

from .._platform.host import host_float64
from .._platform.standard import Array
from .._platform.tracing import is_one_of_a_batch, known_true
from .blocks import THREADED_FROM
from .model import Model
from .moments.moments import Moments
from .precision import needs_the_host
from .settings import MAX_KEPT_MOMENTS_WIDTH, Settings
from .solve import solve
from .source import ROWS, BlockHint, Source
from .weights import require_two_weighted_rows

# From this many operations on, the overhead of calls is under a tenth of a fit's time.
FIT_ALONE_FROM = 2**27


def require_fittable(source: Source, settings: Settings) -> None:
    n, d = source.shape[-2:]
    weights = source.weights
    settings.require_fittable(n if weights is None else require_two_weighted_rows(weights), d)


def fit_source(
    source: Source, settings: Settings, sqrt_feature_weights: Array | None = None
) -> tuple[Model, Moments | None]:
    """Return the model of some rows, and their moments unless they are a stack."""
    backend, (*stack, n, d) = source.backend, source.shape
    traced = is_one_of_a_batch(source.storage)
    if stack and not traced and _is_fitted_one_by_one(source, settings):
        alone, members = replace(settings, batched=len(stack) > 1), range(stack[0])
        fits = (fit_source(source.member(i), alone, sqrt_feature_weights) for i in members)
        return Model.stacked([model for model, _ in fits]), None
    if not traced and needs_the_host(backend):
        factors = None if sqrt_feature_weights is None else host_float64(sqrt_feature_weights)
        model, moments = fit_source(source.on_host(), settings, factors)
        return model.to(backend, source.dtype), moments

    rows = source.without_ignored_rows()
    # A small `eigh` gains nothing from BLAS's threads, which would then spin for a while and slow
    # the `transform` that follows.
    small = min(n, d) <= MAX_KEPT_MOMENTS_WIDTH and n * d >= THREADED_FROM
    with rows.repeated_passes(BlockHint(ROWS, rows.dtype)) if small else nullcontext():
        data, spectrum = solve(rows, settings, sqrt_feature_weights)
    return Model.of(data, spectrum, settings), None if stack else data.moments


def _is_fitted_one_by_one(stack: Source, settings: Settings) -> bool:
    """Tell whether to loop over a stack.

    Together, small matrices share the overhead of calls. Alone, a large one can take its own best
    route, but it must have the rows for as many components as the others.
    """
    (n, d), weights, k = stack.shape[-2:], stack.weights, settings.n_components
    if stack.backend.is_gpu or n * d * min(n, d) <= FIT_ALONE_FROM:
        return False
    if weights is None or not isinstance(k, int):
        return weights is None
    return known_true(stack.backend.xp.count_nonzero(weights, axis=ROWS) >= k)
