"""Fitting resamples of the rows: many at a time if they are small."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._model.fit import Fit
from .._model.fitting import model_of
from .._model.model import Model
from .._platform import threads
from .._platform.host import to_host
from .._solve.source import ROWS
from .._solve.weights import Mass
from .._sources.arrays import ArraySource
from .._sources.dask import DaskSource
from .._sources.gathered import columns_of
from .._sources.table import Table

Numbers = NDArray[np.float64]

CELLS_AT_ONCE = 2**20  # of resampled rows: enough that the calls cost little
SPARE_COMPONENTS = 2  # since the last kept one may swap places with the next


class Fitted(NamedTuple):
    """Of some resamples, along the first axis."""

    variances: Numbers  # (b, k)
    ratios: Numbers
    loadings: Numbers  # (b, k, d), of the features that are not skipped


def whole_and_resamples(
    fit: Fit, source: Table, count: int, seed: int
) -> Iterator[Fitted]:
    """The fit of all rows, then groups of resamples. All are aligned with `fit`."""
    (n, d), backend, axes = source.shape, source.backend, to_host(fit.model.components)
    weights, shares = source.row_weights(), None
    mass = Mass.of(weights, n)
    if weights is not None:
        shares = to_host(weights)[:, 0].astype(float)
        shares /= shares.sum()
    draws = round(float(mass.freedom)) + 1
    replace(fit.settings, n_components=len(axes)).require_fittable(mass.rows, d)
    k = min(len(axes) + SPARE_COMPONENTS, mass.rows, d)
    settings = replace(fit.settings, n_components=k, differentiable=False)

    def fitted(rows: Table, k: int = k) -> Fitted:
        own = replace(settings, n_components=k, batched=len(rows.shape) > 2)
        return _aligned(model_of(rows, own, fit.layout)[0], axes)

    yield fitted(source)
    rng, group = np.random.default_rng(seed), CELLS_AT_ONCE // (draws * d)
    small = type(source) is ArraySource and group > 1 and settings.missing != "impute"
    if not small:
        for _ in range(count):
            counts = rng.multinomial(
                draws, np.ones(n) / n if shares is None else shares
            )
            distinct = int(np.count_nonzero(counts))
            rows = source.weighted(counts)
            yield fitted(
                rows.counted() if isinstance(rows, DaskSource) else rows,
                min(k, distinct),
            )
        return

    def stack(chosen: Any) -> list[Fitted]:
        cells = columns_of(source.cells, chosen.ravel(), ROWS)
        cells = backend.xp.reshape(cells, (*chosen.shape, d))
        return [fitted(replace(source, cells=cells, weights=None), min(k, draws))]

    workers = threads.allowed_threads() if backend.serial else 1
    sizes = [min(group, count - start) for start in range(0, count, group)]
    for start in range(0, len(sizes), 4 * workers):
        chosen = [
            rng.choice(n, (b, draws), p=shares) for b in sizes[start:][: 4 * workers]
        ]
        yield from threads.fold(stack, chosen, list.__add__, min(workers, len(chosen)))


def _aligned(model: Model, axes: Numbers) -> Fitted:
    """Give each of the fit's components its closest match, with the same sign."""
    from scipy.optimize import linear_sum_assignment

    k, d = axes.shape
    arrays = (model.variances, model.ratios, model.components, model.loadings())
    shapes = [(1,), (1,), (d,), (d,)]
    found = model.components.shape[-2]
    variances, ratios, components, loadings = (
        # A resample with few distinct rows has fewer components: the rest are null.
        np.pad(
            to_host(x).reshape(-1, found, *shape),
            [(0, 0), (0, max(k - found, 0)), (0, 0)],
        )
        for x, shape in zip(arrays, shapes, strict=True)
    )
    cosines = axes @ components.mT
    order = abs(cosines).argmax(axis=-1)
    clear = np.all(
        np.max(cosines**2, axis=-1) > 0.5, axis=-1
    )  # so no two share a match
    for index in np.flatnonzero(~clear):
        order[index] = linear_sum_assignment(-(cosines[index] ** 2))[1]
    signs = np.where(np.take_along_axis(cosines, order[..., None], -1) < 0, -1, 1)
    variances, ratios, loadings = (
        np.take_along_axis(x, order[..., None], 1)
        for x in (variances, ratios, loadings)
    )
    return Fitted(variances[..., 0], ratios[..., 0], loadings * signs)
