"""Fitting with NaN cells: fill them from the model, refit, and repeat."""

from __future__ import annotations

from dataclasses import replace

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.host import linalg
from .._platform.standard import Array
from .._platform.tracing import fails, needed_value, surely
from .._solve.arithmetic import divide, max_down, sum_across, sum_down
from .._solve.measure import column_sizes
from .._solve.settings import Settings
from .._solve.solve import solve
from .._solve.source import ROWS, Block
from .._sources.table import Table, spans
from .model import Model

MOST_ROUNDS = 1000

# Filled cells have settled when a round moves them by less than this share of their
# column's spread, in root mean square.
SETTLED = 1e-5

# Each row has a (k, d) matrix of its own, so rows go a few at a time.
CELLS_AT_ONCE = 2**21


def fill(model: Model, X: Array) -> Array:
    """Replace each NaN by its expected value, given the other cells in its row."""
    xp, (k, d), n = namespace(X), model.components.shape[-2:], X.shape[ROWS]
    X = cast(X, model.mean.dtype)
    if surely(~xp.isnan(X)):
        return X
    wide, step = model.astype(backend_of(X).wide), max(CELLS_AT_ONCE // (k * d + d), 1)
    parts = [X[..., span, :] for span in spans(n, step)]
    expected = [_expected(wide, widen(part)) for part in parts]
    return xp.where(xp.isnan(X), cast(xp.concat(expected, axis=ROWS), X.dtype), X)


def _expected(model: Model, X: Array) -> Array:
    """Rows rebuilt from the posterior mean of their scores, under probabilistic PCA."""
    backend, xp, k = backend_of(X), namespace(X), model.components.shape[-2]
    seen = ~xp.isnan(X)
    standardised = xp.where(seen, model.standardise(X), 0.0)
    deviations = model.deviations[..., None]
    # Dividing each component's equation by its variance frees it of units.
    noise = divide(model.noise_deviation[..., None, None], deviations) ** 2
    signal = xp.where(deviations > 0, xp.sqrt(xp.clip(1 - noise, min=0.0)), 0.0)
    axes = model.components * signal
    ridge = (noise + backend.epsilon(backend.wide) ** 0.75 * 8) * backend.identity(k)

    own_axes = axes[..., None, :, :] * xp.astype(seen, X.dtype)[..., None, :]
    normal = own_axes @ axes.mT[..., None, :, :] + ridge[..., None, :, :]
    scores = (standardised @ axes.mT)[..., None]
    if k:
        scores = linalg.solve(normal, scores)
    return model.restore(scores[..., 0] @ axes)


def fit_with_holes(rows: Table, settings: Settings) -> Model:
    """The PCA of the data as that same PCA fills it in."""
    backend, xp = rows.backend, rows.backend.xp
    X = Block(rows.cells, rows.weights).dense(backend.wide)
    holes = xp.isnan(X)
    known = xp.where(holes, 0.0, X)
    column_sizes(rows, holes=True)
    if not needed_value(xp.any(holes), 'missing="impute"'):
        return Model.of(*solve(rows, settings), settings)

    weights = xp.astype(~holes, backend.wide)
    weights = weights if rows.weights is None else weights * rows.weights
    counts = sum_down(weights)
    if fails(counts > 0):
        raise ValueError(
            f"X has no values in {rows.label(counts == 0)}, so there is nothing to "
            "estimate them from. Drop that column."
        )
    mean = sum_down(known * (weights / counts))
    filled = xp.where(holes, mean, X)
    spread = max_down(xp.abs(filled - mean))
    # A cell cannot settle more finely than its float can hold it.
    grain = 2 * backend.epsilon(rows.dtype) * xp.abs(mean)
    allowed = SETTLED * spread + grain
    hole_count = sum_across(sum_down(xp.astype(holes, backend.wide)))

    for _ in range(MOST_ROUNDS):
        completed = replace(rows, cells=cast(filled, rows.dtype))
        model = Model.of(*solve(completed, settings), settings)
        earlier, filled = filled, fill(model.astype(backend.wide), X)
        moved = divide(filled - earlier, allowed) ** 2
        if surely(sum_across(sum_down(moved)) <= hole_count):
            return model
    raise ValueError(
        f"The missing cells did not converge in {MOST_ROUNDS} rounds with n_components="
        f"{settings.n_components}. Ask for fewer components, or drop the emptiest rows "
        "and columns."
    )
