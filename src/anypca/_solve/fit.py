"""From a source of rows to a model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .._platform.backend import backend_of, cast
from .._platform.host import host_float64
from .._platform.standard import Array
from .._platform.tracing import is_one_of_a_batch
from .blocks import THREADED_FROM
from .eigensolvers.orthonormal import completed
from .model import PER_COMPONENT, Model
from .moments.moments import Moments
from .precision import needs_the_host
from .route import SMALL_ORDER
from .settings import Settings
from .solve import solve
from .source import ROWS, BlockHint, Source
from .weights import require_two_weighted_rows

S = TypeVar("S", bound=Source)
T = TypeVar("T", bound=Settings)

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
    # Together, small matrices share the overhead of calls. Alone, a large one can take its own
    # best route.
    if stack and not traced and not backend.is_gpu and n * d * min(n, d) > FIT_ALONE_FROM:
        fit = partial(fit_source, sqrt_feature_weights=sqrt_feature_weights)
        return one_by_one(source, settings, fit), None
    if not traced and needs_the_host(backend):
        factors = None if sqrt_feature_weights is None else host_float64(sqrt_feature_weights)
        model, moments = fit_source(source.on_host(), settings, factors)
        return model.to(backend, source.dtype), moments

    rows = source.without_ignored_rows()
    small = min(n, d) <= SMALL_ORDER and n * d >= THREADED_FROM  # Its threads are set up once.
    with rows.repeated_passes(BlockHint(ROWS, rows.dtype)) if small else nullcontext():
        data, spectrum = solve(rows, settings, sqrt_feature_weights)
    return Model.of(data, spectrum, settings), None if stack else data.moments


def one_by_one(stack: S, settings: T, fit: Callable[[S, T], tuple[Model, object]]) -> Model:
    """Fit each matrix of a stack alone. One with too few rows gets null components."""
    d, k, models = stack.shape[-1], settings.n_components, []
    count = k if isinstance(k, int) else min(stack.weight_sums().rows, d)
    for index in range(stack.shape[0]):
        member = stack.member(index)
        own = None if k is None else min(count, member.weight_sums().rows)
        alone = replace(settings, n_components=own, batched=len(stack.shape) > 3)
        try:
            models.append(with_null_components(fit(member, alone)[0], count))
        except ValueError as error:
            raise ValueError(f"In matrix {index} of the stack: {error}") from error
    return Model.stacked(models)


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
