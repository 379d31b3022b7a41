"""New rows with missing values, under the model's Gaussian given their other values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._platform.backend import backend_of, cast, namespace
from .._platform.linalg import linalg
from .._platform.standard import Array
from .._platform.tracing import known_true
from .._solve.arithmetic import column_maxima, column_sums, diagonal, indicator, row_sums, safe_sqrt
from .._solve.model import Model
from .._solve.source import ROWS, spans
from .likelihood import require_orthonormal

# Each row needs a (k, d) matrix of its own, so rows are taken a few at a time.
VALUES_AT_ONCE = 2**21
# The normal equations serve while their rounding is below this share of the prior's precision.
PRIOR_ROUNDING = 1e-3


class NewRows(NamedTuple):
    """What a function of rows knows of them in advance."""

    allow_nan: bool
    # For a statistic, this has ε of the coarser of the model's type and each column's, (1, d).
    epsilons: Any = None


def with_missing_values(
    complete: Callable[[Array], Array],
    model: Model,
    rows: NewRows,
    partial: Callable[[Any], Array],
    kind: type[IncompleteRows] | None = None,
) -> Callable[[Array], Array]:
    """Combine a function of complete rows with one of `IncompleteRows`, by default a posterior."""
    if not rows.allow_nan:
        return complete
    (k, d), kind = model.components.shape[-2:], kind or RowPosterior
    step = max(VALUES_AT_ONCE // (k * d + d), 1)

    def of_rows(X: Array) -> Array:
        xp = namespace(X)
        incomplete = xp.any(xp.isnan(X), axis=-1, keepdims=True)
        if known_true(~incomplete):
            return complete(X)
        require_orthonormal(model)
        parts = [partial(kind(model, X[..., s, :])) for s in spans(X.shape[ROWS], step)]
        whole = complete(xp.where(incomplete, model.mean[..., None, :], X))
        return xp.where(incomplete, xp.concat(parts, axis=ROWS), whole)

    return of_rows


class Distances(NamedTuple):
    """T² and Q of incomplete rows."""

    t2: Array
    q: Array  # This is in units of `RowPosterior.unit` squared.
    # The components span this many dimensions among the observed values.
    dimensions: Array


class IncompleteRows:
    """Rows with NaN, and the components V at their observed values: `overlaps` is VₒVₒᵀ."""

    def __init__(self, model: Model, X: Array) -> None:
        xp, self.model, self.X = namespace(X), model, X
        self.epsilon = backend_of(X).epsilon(X.dtype)
        self.observed = ~xp.isnan(X)
        self.standardised = xp.where(self.observed, model.standardise(X), 0.0)
        self.axes = model.live_components()
        self.overlaps = self.own_axes() @ self.axes.mT[..., None, :, :]

    def own_axes(self) -> Array:
        """Return the components for each row, with 0 at that row's missing values."""
        return self.axes[..., None, :, :] * cast(self.observed, self.X.dtype)[..., None, :]

    def least_squares(self, sides: Array) -> Array:
        """Solve with `overlaps`. The ridge is for rows with too few observed values."""
        k = self.axes.shape[-2]
        ridge = self.epsilon**0.7 * backend_of(sides).identity(k)
        return linalg.solve(self.overlaps + ridge, sides) if k else sides

    def fitted(self, values: Array) -> tuple[Array, Array]:
        """Return the least-squares fit of the observed values, and its number of dimensions."""
        xp, sides = namespace(values), (values @ self.axes.mT)[..., None]
        solved = self.least_squares(xp.concat([sides, self.overlaps], axis=-1))
        scores, shrinkage = solved[..., :1], solved[..., 1:]
        scores = 2 * scores - shrinkage @ scores  # This undoes the ridge, to first order.
        return scores[..., 0] @ self.axes, xp.round(row_sums(diagonal(shrinkage))[..., 0])


class RowPosterior(IncompleteRows):
    """The posterior of each row's latent variables, given its observed values.

    In units of the noise, probabilistic PCA says that x = Vᵀ G z + e, where z and e are
    standard normal and G = diag(√(λ / s² - 1)) holds the `gains`. With Vₒ the observed
    columns of V, z has the precision P = I + G VₒVₒᵀ G and the mean P⁻¹ G Vₒ x.
    """

    def __init__(self, model: Model, X: Array) -> None:
        super().__init__(model, X)
        xp, d, deviations = namespace(X), X.shape[-1], model.deviations[..., None]
        self.noise = model.noise_deviation[..., None, None]
        self.whole = (column_sums(indicator(deviations > 0)) == d) & (self.noise == 0)
        self.unit = xp.where(self.noise > 0, self.noise, self._unit_without_noise(deviations))

        self.values = self.standardised / self.unit
        self.gains = safe_sqrt((deviations / self.unit) ** 2 - 1)[..., None, :, :]
        self.scores, self.pivots = self._solved()
        self.expected = (self.gains * self.scores)[..., 0] @ self.axes

    def _solved(self) -> tuple[Array, Callable[[], Array]]:
        """Return the posterior mean, and a function for the diagonal of P's Cholesky factor."""
        backend, gains, (k, d) = backend_of(self.X), self.gains, self.axes.shape[-2:]
        xp, identity = backend.xp, backend.identity(k)
        sides = gains * (self.values @ self.axes.mT)[..., None]
        if not k:
            return sides, lambda: sides.mT
        if known_true(self.epsilon * gains**2 < PRIOR_ROUNDING / k):
            precision = gains * self.overlaps * gains.mT + identity
            return linalg.solve(precision, sides), lambda: diagonal(linalg.cholesky(precision))
        # Large gains would round the I out of P, and it decides whatever a row's values leave
        # open. A QR of P's square root keeps it, and has R⁻¹ as the last rows of Q.
        own = (gains * self.own_axes()).mT
        root = xp.concat([own, xp.broadcast_to(identity, (*own.shape[:-2], k, k))], axis=-2)
        Q, R = linalg.qr(root)
        scores = Q[..., d:, :] @ (Q[..., :d, :].mT @ self.values[..., None])
        return scores, lambda: xp.abs(diagonal(R))

    def _unit_without_noise(self, deviations: Array) -> Array:
        """Choose a small noise level for a model that has none.

        If all d components are kept, the smallest standard deviation σ gives exact results.
        Otherwise a level s errs by (s / σ)², and rounding by (4 ε σ₁ / s)², so s is at least
        where those are equal.
        """
        xp = namespace(deviations)
        live = xp.where(deviations > 0, deviations, math.inf)
        least = xp.min(xp.concat([live, self.noise + math.inf], axis=-2), axis=-2, keepdims=True)
        largest = column_maxima(xp.concat([deviations, self.noise], axis=-2))
        share = xp.clip(safe_sqrt(4 * self.epsilon * largest / least), self.epsilon ** (1 / 3), 0.5)
        least = xp.where(self.whole, least, least * share)
        return xp.where(xp.isfinite(least), least, 1.0)

    def filled(self) -> Array:
        """Replace each missing value by its conditional mean."""
        guesses = self.model.unstandardise(self.expected * self.unit)
        return namespace(self.X).where(self.observed, self.X, guesses)

    def distances(self) -> Distances:
        """Split the Mahalanobis distance into Q, the least-squares residual, and T²."""
        xp, (fitted, spanned) = namespace(self.X), self.fitted(self.values)
        q = row_sums(xp.where(self.observed, self.values - fitted, 0.0) ** 2)
        return Distances(self._mahalanobis(fitted), q, spanned)

    def _mahalanobis(self, values: Array) -> Array:
        left = namespace(values).where(self.observed, values - self.expected, 0.0)
        return row_sums(self.scores[..., 0] ** 2) + row_sums(left**2)

    def log_density(self) -> Array:
        """Return the marginal log-likelihood of each row's observed values."""
        xp, (t2, _, spanned) = namespace(self.X), self.distances()
        regular = (self.noise > 0) | self.whole
        dimensions = xp.where(regular, row_sums(indicator(self.observed)), spanned)
        scales = xp.where(self.observed, xp.log(self.model.scale[..., None, :]), 0.0)
        volume = row_sums(scales) + dimensions * xp.log(self.unit * math.tau**0.5)
        volume = volume + row_sums(xp.log(self.pivots()))[..., 0]
        return -volume - xp.where(regular, self._mahalanobis(self.values), t2) / 2
