"""New rows with NaN cells, under the model's Gaussian given the other cells."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .._platform.backend import backend_of, cast, namespace
from .._platform.host import linalg
from .._platform.standard import Array
from .._platform.tracing import surely
from .._solve.arithmetic import (
    diagonal,
    ones_where,
    root,
    sum_across,
    sum_down,
)
from .._solve.source import ROWS
from .._sources.base import spans
from .model import Model

# Each row has a (k, d) matrix of its own, so rows go a few at a time.
CELLS_AT_ONCE = 2**21


def with_holes(
    complete: Callable[[Array], Array], model: Model, partial: Callable[[Seen], Array]
) -> Callable[[Array], Array]:
    """A function of rows, which takes the second form for those that have holes."""
    k, d = model.components.shape[-2:]
    step = max(CELLS_AT_ONCE // (k * d + d), 1)

    def of_rows(X: Array) -> Array:
        xp = namespace(X)
        holed = xp.any(xp.isnan(X), axis=-1, keepdims=True)
        if surely(~holed):
            return complete(X)
        parts = [partial(Seen(model, X[..., s, :])) for s in spans(X.shape[ROWS], step)]
        whole = complete(xp.where(holed, model.mean[..., None, :], X))
        return xp.where(holed, xp.concat(parts, axis=ROWS), whole)

    return of_rows


class Distances(NamedTuple):
    t2: Array
    q: Array  # over the square of `Seen.unit`
    dimensions: Array  # that the components span among the seen cells


class Seen:
    """Rows in units of the noise, and the posterior of their whitened scores."""

    def __init__(self, model: Model, X: Array) -> None:
        backend, (k, d) = backend_of(X), model.components.shape[-2:]
        xp, self.model, self.X = backend.xp, model, X
        self.epsilon, identity = backend.epsilon(X.dtype), backend.identity(k)
        deviations = model.deviations[..., None]
        self.noise = model.noise_deviation[..., None, None]
        self.whole = (sum_down(ones_where(deviations > 0)) == d) & (self.noise == 0)
        self.unit = xp.where(self.noise > 0, self.noise, self._stand_in(deviations))

        self.seen = ~xp.isnan(X)
        self.cells = xp.where(self.seen, model.standardise(X), 0.0) / self.unit
        self.axes = model.components * ones_where(deviations > 0)
        self.overlaps = self.own_axes() @ self.axes.mT[..., None, :, :]
        self.pulls = (self.cells @ self.axes.mT)[..., None]

        self.gains = gains = root((deviations / self.unit) ** 2 - 1)[..., None, :, :]
        precision = gains * self.overlaps * gains.mT
        self.precision = precision * (1 + 8 * k * self.epsilon * identity) + identity
        self.scores = (
            linalg.solve(self.precision, gains * self.pulls) if k else self.pulls
        )
        self.expected = (gains * self.scores)[..., 0] @ self.axes

    def _stand_in(self, deviations: Array) -> Array:
        """For a noise of 0. The least deviation serves exactly, if all d are kept."""
        xp = namespace(deviations)
        live = xp.where(deviations > 0, deviations, math.inf)
        least = xp.min(
            xp.concat([live, self.noise + math.inf], axis=-2), axis=-2, keepdims=True
        )
        least = xp.where(self.whole, least, least * self.epsilon ** (1 / 3))
        return xp.where(xp.isfinite(least), least, 1.0)

    def own_axes(self) -> Array:
        """For each row, the components with 0 in its holes."""
        return self.axes[..., None, :, :] * cast(self.seen, self.X.dtype)[..., None, :]

    def least_squares(self, sides: Array) -> Array:
        """Divide by the overlaps, which a row with few cells leaves singular."""
        k = self.axes.shape[-2]
        ridge = self.epsilon**0.7 * backend_of(sides).identity(k)
        return linalg.solve(self.overlaps + ridge, sides) if k else sides

    def filled(self) -> Array:
        guesses = self.model.restore(self.expected * self.unit)
        return namespace(self.X).where(self.seen, self.X, guesses)

    def distances(self) -> Distances:
        """Q is what least squares leaves. T² is the rest of Mahalanobis's distance."""
        xp = namespace(self.X)
        solved = self.least_squares(xp.concat([self.pulls, self.overlaps], axis=-1))
        fitted = solved[..., 0] @ self.axes
        spanned = xp.round(sum_across(diagonal(solved[..., 1:]))[..., 0])
        q = sum_across(xp.where(self.seen, self.cells - fitted, 0.0) ** 2)
        return Distances(self._mahalanobis(fitted), q, spanned)

    def _mahalanobis(self, cells: Array) -> Array:
        left = namespace(cells).where(self.seen, cells - self.expected, 0.0)
        return sum_across(self.scores[..., 0] ** 2) + sum_across(left**2)

    def log_density(self) -> Array:
        xp, (t2, _, spanned) = namespace(self.X), self.distances()
        regular = (self.noise > 0) | self.whole
        dimensions = xp.where(regular, sum_across(ones_where(self.seen)), spanned)
        scales = xp.where(self.seen, xp.log(self.model.scale[..., None, :]), 0.0)
        volume = sum_across(scales) + dimensions * xp.log(self.unit * math.tau**0.5)
        if self.axes.shape[-2]:
            lengths = diagonal(linalg.cholesky(self.precision))
            volume = volume + sum_across(xp.log(lengths))[..., 0]
        return -volume - xp.where(regular, self._mahalanobis(self.cells), t2) / 2
