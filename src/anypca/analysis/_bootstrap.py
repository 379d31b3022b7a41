"""Intervals for variances and loadings, from resampling the rows."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from .._model.entry import entry_point
from .._model.fitting import counted_rows
from .._model.limits import checked_level
from .._model.parameters import is_count, refuse, seed_from
from .._pca import PCA
from ._resamples import Numbers, whole_and_resamples
from ._tables import beside_model, by_feature, single_fit


class Interval(NamedTuple):
    """The two ends, each with the shape of what it bounds."""

    low: Any
    high: Any


class Bootstrap(NamedTuple):
    """What `bootstrap` returns."""

    explained_variance: Interval
    explained_variance_ratio: Interval
    loadings: Interval


@entry_point
def bootstrap(
    pca: PCA,
    X: Any,
    n_resamples: int = 1000,
    level: float = 0.95,
    random_state: int | np.random.RandomState | np.random.Generator | None = None,
    *,
    sample_weight: Any = None,
    progress: bool = False,
) -> Bootstrap:
    """Confidence intervals from refitting resamples of X, the fitted rows. Needs scipy.

    Each resample's components are matched to the fit's, in order and in sign. The rows
    must be independent. Pass the fit's `sample_weight` again, if it had any. With
    `progress`, show a tqdm bar. A `random_state` of None is the same as 0.
    """
    fit, share = single_fit(pca, "bootstrap"), (1 - checked_level(level, "level")) / 2
    if not is_count(n_resamples, least=2):
        refuse("n_resamples", n_resamples, "an int of at least 2")
    if pca.n_components_ == 0:
        raise ValueError("bootstrap needs at least 1 component, and this PCA has none.")
    source = counted_rows(fit, X, sample_weight)
    groups = whole_and_resamples(fit, source, n_resamples, seed_from(random_state))
    whole, tails = next(groups), [_Tails(n_resamples, share) for _ in range(3)]
    with _bar(n_resamples) if progress else nullcontext() as bar:
        for group in groups:
            for each, values in zip(tails, group, strict=True):
                each.add(values)
            if bar is not None:
                bar.update(len(group.ratios))

    # Resamples are biased as the sample is, so the variances' intervals are reflected
    # about the estimate, on a scale that has no bounds (the basic bootstrap).
    variances, ratios, loadings = (each.quantiles() for each in tails)
    variances = _reflected(whole.variances, variances)
    with np.errstate(all="ignore"):
        odds = _reflected(*(x / (1 - np.minimum(x, 1)) for x in (whole.ratios, ratios)))
    names = pca._score_names(pca.n_components_)
    ends = [fit.layout.expanded(beside_model(fit, x), 0.0).mT for x in loadings]
    return Bootstrap(
        Interval(*(beside_model(fit, x) for x in variances)),
        Interval(*(beside_model(fit, 1 - 1 / (1 + x)) for x in odds)),
        Interval(*(by_feature(fit, end, names) for end in ends)),
    )


def _bar(total: int) -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=total, desc="Bootstrap", unit="resample")


def _reflected(estimate: Numbers, ends: Numbers) -> Numbers:
    """On a log scale. Where an end is 0 or infinite, the plain percentiles stand."""
    with np.errstate(all="ignore"):
        reflected = estimate * (estimate / ends[::-1])
    usable = np.all(np.isfinite(reflected) & (reflected > 0), axis=0)
    return np.where(usable, reflected, ends)


class _Tails:
    """Two quantiles along the first axis, holding only the values beyond them."""

    def __init__(self, count: int, share: float) -> None:
        self.position = share * (count - 1)
        self.each_side = math.floor(self.position) + 2
        self.held: list[Numbers] = []

    def add(self, values: Numbers) -> None:
        self.held.append(values)
        if sum(map(len, self.held)) > 4 * self.each_side:
            ordered = self._ordered()
            sides = (ordered[: self.each_side], ordered[-self.each_side :])
            self.held = [np.concatenate(sides)]

    def quantiles(self) -> Numbers:
        ordered, (rank, part) = self._ordered().astype(float), divmod(self.position, 1)
        sides = [side[int(rank) :] for side in (ordered, ordered[::-1])]
        return np.stack([side[0] + part * (side[1] - side[0]) for side in sides])

    def _ordered(self) -> Numbers:
        return np.sort(np.concatenate(self.held), axis=0)
