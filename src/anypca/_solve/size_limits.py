"""The largest matrix that is ever formed, and the errors for data that would need more."""

from __future__ import annotations

from .eigensolvers.contract import pair_count
from .settings import Settings

# A dense route forms no matrix of a higher order. This one takes 3.2 GB in float64, and
# `eigh` holds about five of that size.
MAX_ORDER = 20_000
# A stream may be wider, since a search needs no such workspace. Its matrix then takes 8.6 GB.
MAX_STREAMED = 32_768


def too_large(n: int, d: int, order: int, settings: Settings) -> str:
    if min(n, d) <= MAX_ORDER:
        advice = f'svd_solver="auto" would use a matrix of order {min(n, d):,}'
    else:
        advice = (
            'Ask for a few components with an int n_components and svd_solver="auto" '
            'or "krylov" (not batched or differentiable), which forms no such matrix'
        )
    return (
        f"{n:,}×{d:,} data with n_components={settings.n_components!r} and "
        f"svd_solver={settings.svd_solver!r} needs a {order:,}×{order:,} matrix; the "
        f"limit is {MAX_ORDER:,}×{MAX_ORDER:,}. {advice}."
    )


def require_square_fits(d: int) -> None:
    if d > MAX_ORDER:
        raise ValueError(
            f"A d×d matrix with d = {d:,} is past the limit of {MAX_ORDER:,}. "
            "score, score_samples and hotelling_t2 form no such matrix."
        )


def require_streamable_width(d: int, settings: Settings | None = None) -> None:
    if d > MAX_STREAMED:
        raise ValueError(
            f"Data that is read once needs a d×d matrix, and d = {d:,} is past the "
            f"limit of {MAX_STREAMED:,}. Call fit on an array, a memmap or a sparse "
            'matrix with an int n_components: its "gram_eigh" and "krylov" routes '
            "form no such matrix."
        )
    if settings is None or d <= MAX_ORDER:
        return
    k, solver = settings.n_components, settings.svd_solver
    is_searched = solver in ("auto", "krylov") and not settings.batched
    if not (is_searched and isinstance(k, int) and 4 * pair_count(k, settings.n_oversamples) <= d):
        raise ValueError(
            f"A stream of d = {d:,} columns is past the limit of {MAX_ORDER:,} for eigh. It needs "
            'an int n_components below d / 4, svd_solver="auto" or "krylov", and no stack; got '
            f"{k!r} and {solver!r}."
        )
