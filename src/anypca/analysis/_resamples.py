"""Fitting resamples of the rows: many at a time if they are small."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._platform import threads
from .._platform.host import to_host
from .._platform.releases import optional
from .._solve.model import Model
from .._solve.moments.moments import WeightSums
from .._solve.source import ROWS
from .._sources.arrays import ArraySource
from .._sources.base import BaseSource
from .._sources.values import take
from ._refits import Numbers, TrainingRows

# Resamples are stacked up to this many values, so that they share the cost of calls.
VALUES_AT_ONCE = 2**20


class Fitted(NamedTuple):
    """The results of b resamples, matched to the m reference axes."""

    variances: Numbers  # (b, m)
    ratios: Numbers
    loadings: Numbers  # (b, m, d), without skipped features
    # This is the covariance of the scores on the reference axes, (b, m, m).
    covariance: Numbers

    @classmethod
    def of(cls, model: Model, axes: Numbers) -> Fitted:
        """Match each axis with its closest component, and give that the same sign."""
        linear_sum_assignment = optional("scipy.optimize").linear_sum_assignment
        (m, d), found = axes.shape, model.components.shape[-2]
        variances, ratios, components, loadings = (
            # A resample with few distinct rows has fewer components. The rest are null.
            np.pad(to_host(x).reshape(-1, found, width), [(0, 0), (0, max(m - found, 0)), (0, 0)])
            for x, width in [
                (model.variances, 1),
                (model.ratios, 1),
                (model.components, d),
                (model.loadings(), d),
            ]
        )
        cosines = axes @ components.mT
        # Any direction outside the components has at most the smallest of their
        # variances.
        least = variances[:, -1:]
        covariance = cosines @ ((variances - least) * cosines.mT) + least * np.eye(m)

        order = abs(cosines).argmax(axis=-1)
        # Two axes can share a match only if one's squared cosine is at most a half.
        for index in np.flatnonzero(np.max(cosines**2, axis=-1).min(axis=-1) <= 0.5):
            order[index] = linear_sum_assignment(-(cosines[index] ** 2))[1]
        signs = np.where(np.take_along_axis(cosines, order[..., None], -1) < 0, -1, 1)
        variances, ratios, loadings = (
            np.take_along_axis(x, order[..., None], 1) for x in (variances, ratios, loadings)
        )
        return cls(variances[..., 0], ratios[..., 0], loadings * signs, covariance)


class Resampling(NamedTuple):
    """How the rows are drawn."""

    draws: int
    chances: Numbers  # Each draw picks a row with these probabilities.
    attached: Numbers | None  # A drawn row keeps this weight.

    @classmethod
    def of(cls, source: BaseSource, frequency_weights: bool | None) -> Resampling:
        n, given = source.shape[ROWS], source.weights
        if given is None:
            return cls(n, np.full(n, 1 / n), None)
        weights = to_host(given)[:, 0].astype(float)
        weight_sums = WeightSums.of(given, n)
        if frequency_weights:
            return cls(round(float(weight_sums.dof)) + 1, weights / weights.sum(), None)
        if frequency_weights is None and weights.max() > 1 and not np.any(weights % 1):
            raise ValueError(
                "sample_weight holds whole numbers, which can mean two things. Pass "
                "frequency_weights=True if they count repeated rows, or "
                "frequency_weights=False if they are a survey's weights."
            )
        return cls(
            weight_sums.rows,
            (weights > 0) / weight_sums.rows,
            weights / float(weight_sums.row_weight),
        )

    def rows_at(self, uniform: Numbers) -> Any:
        """Turn uniform numbers into drawn rows, by inverting the cumulative chances."""
        if np.all(self.chances == self.chances[0]):  # A search would take as long as the fits.
            return (uniform * len(self.chances)).astype(int)
        edges = np.cumsum(self.chances)
        return np.searchsorted(edges / edges[-1], uniform, side="right")


def resamples(
    rows: TrainingRows, plan: Resampling, axes: Numbers, count: int, seed: int
) -> Iterator[Fitted]:
    """Yield groups of resamples, each fitted with one more component than the axes."""
    source = rows.source
    d, backend, rng = source.shape[-1], source.backend, np.random.default_rng(seed)
    draws, chances, attached = plan
    k, group = min(len(axes) + 1, d), VALUES_AT_ONCE // (draws * d)
    small = type(source) is ArraySource and group > 1
    if not (small and rows.complete):
        for _ in range(count):
            counts = rng.multinomial(draws, chances)
            yield Fitted.of(
                rows.model_with(k, counts if attached is None else counts * attached), axes
            )
        return

    def stack(uniform: Numbers) -> list[Fitted]:
        chosen = plan.rows_at(uniform)
        values = take(source.storage, chosen.ravel(), ROWS)
        drawn = replace(source, storage=backend.xp.reshape(values, (*chosen.shape, d)))
        drawn = drawn.weighted(None if attached is None else attached[chosen])
        return [Fitted.of(rows.model(min(k, draws), drawn), axes)]

    workers = threads.allowed_threads() if backend.threads_only_in_blas else 1
    if backend.threads_only_in_blas:  # Half as many stay in the cache, and take a fifth less time.
        group //= 2
    sizes = [min(group, count - start) for start in range(0, count, group)]
    for start in range(0, len(sizes), 4 * workers):
        groups = [rng.random((b, draws)) for b in sizes[start:][: 4 * workers]]
        yield from threads.fold(stack, groups, list.__add__, min(workers, len(groups)))
