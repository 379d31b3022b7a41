"""From a source of rows to a model."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .._platform.backend import backend_of, cast
from .._platform.host import host_float64
from .._platform.standard import Array
from .._platform.tracing import is_one_of_a_batch
from .blocks import DenseSource
from .eigensolvers.orthonormal import completed
from .model import PER_COMPONENT, Model
from .moments.moments import Moments
from .ordinary import is_ordinary, solve_ordinary
from .precision import needs_the_host
from .route import SMALL_ORDER
from .settings import Settings
from .solve import solve
from .source import ROWS, BlockHint, Source, spans
from .weights import require_two_weighted_rows

S = TypeVar("S", bound=Source)
T = TypeVar("T", bound=Settings)

# From this many operations on, the overhead of calls is under a tenth of a fit's time.
FIT_ALONE_FROM = 2**27
# Small matrices are centred whole, so a long stack is taken this many values at a time.
CPU_PIECE, GPU_PIECE = 2**21, 2**27


def require_fittable(source: Source, settings: Settings) -> None:
    n, d = source.shape[-2:]
    weights = source.weights
    settings.require_fittable(n if weights is None else require_two_weighted_rows(weights), d)


def fit_source(
    source: Source, settings: Settings, sqrt_feature_weights: Array | None = None
) -> tuple[Model, Moments | None]:
    """Return the model of some rows, and their moments if a stream could go on from them."""
    if (
        sqrt_feature_weights is None
        and isinstance(source, DenseSource)
        and is_ordinary(source, settings)
    ):
        keeps_moments = settings.keeps_moments(*source.shape)
        return solve_ordinary(source, settings).finished(settings, keeps_moments)

    backend, (*stack, n, d) = source.backend, source.shape
    traced = is_one_of_a_batch(source.storage)
    # Together, small matrices share the overhead of calls. Alone, a large one can take its own
    # best route.
    if stack and not traced:
        fit = partial(fit_source, sqrt_feature_weights=sqrt_feature_weights)
        if not backend.is_gpu and n * d * min(n, d) > FIT_ALONE_FROM:
            return in_parts(source, settings, fit), None
        most = GPU_PIECE if backend.is_gpu else CPU_PIECE
        length = max(most // (math.prod(stack[1:]) * n * d), 1)
        if length < stack[0] and not backend.uses_jit:
            return in_parts(source, settings, fit, length), None
    # Sparse sums are too long for float32.
    if not (traced or backend.has_float64) and (
        needs_the_host(backend) or source.density is not None
    ):
        factors = None if sqrt_feature_weights is None else host_float64(sqrt_feature_weights)
        model, moments = fit_source(source.on_host(), settings, factors)
        return model.to(backend, source.dtype), moments

    rows = source.without_ignored_rows()
    with same_threads(rows):
        solution = solve(rows, settings, sqrt_feature_weights)
    keeps_moments = not stack and settings.keeps_moments(solution.moments.weight_sums.most_rows, d)
    return solution.finished(settings, keeps_moments)


def same_threads(source: Source) -> AbstractContextManager[object]:
    """Set up threads once for all passes, which takes a millisecond, unless `eigh` needs BLAS's."""
    serves = source.may_use_threads() and min(source.shape[-2:]) <= SMALL_ORDER
    return source.repeated_passes(BlockHint(ROWS, source.dtype)) if serves else nullcontext()


def in_parts(
    stack: S, settings: T, fit: Callable[[S, T], tuple[Model, object]], length: int = 0
) -> Model:
    """Fit each matrix of a stack alone, or else pieces of this length along its first axis.

    A part with too few rows gets null components.
    """
    (total, *inner, _, d), k, models = stack.shape, settings.n_components, []
    count = k if isinstance(k, int) else min(stack.weight_sums().rows, d)
    for place in spans(total, length) if length else range(total):
        part = stack.member(place)
        own = None if k is None else min(count, part.weight_sums().rows)
        try:
            model = fit(part, replace(settings, n_components=own, batched=bool(length or inner)))[0]
        except ValueError as error:
            if isinstance(place, slice):
                raise
            raise ValueError(f"In matrix {place} of the stack: {error}") from error
        models.append(with_null_components(model, count))
    return Model.stacked(models, along_new_axis=not length)


def with_null_components(model: Model, count: int) -> Model:
    """Add null components, orthogonal to the others, until there are this many."""
    backend, (*stack, k, d) = backend_of(model.mean), model.components.shape
    if k == count:
        return model

    def longer(x: Array, *rest: int) -> Array:
        zeros = backend.full((*stack, count - k, *rest), 0.0, x.dtype)
        return backend.xp.concat([x, zeros], axis=-1 - len(rest))

    is_known = cast(longer(model.ratios**0)[..., None], backend.widest_float)
    axes = completed(longer(model.components, d), is_known)
    sizes: Any = {x: longer(getattr(model, x)) for x in PER_COMPONENT}
    components = backend.xp.concat([model.components, axes[..., k:, :]], axis=ROWS)
    return model._replace(components=components, **sizes)
