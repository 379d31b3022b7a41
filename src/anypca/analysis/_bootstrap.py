"""Intervals for variances and loadings, from resampling the rows."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._model.entry import entry_point
from .._model.parameters import seed_from
from .._pca import PCA
from .._platform.host import to_host
from .._platform.releases import optional
from .._solve.checks import checked_level, is_count, raise_bad_parameter
from ._refits import Numbers, TrainingRows
from ._resamples import Fitted, Resampling, resamples
from ._tables import by_feature, like_model, single_fit


class Interval(NamedTuple):
    """A confidence interval.

    Attributes
    ----------
    low, high : array or data frame
        The two ends, each with the shape of the quantity that it bounds.
    """

    low: Any
    high: Any


class Bootstrap(NamedTuple):
    """The confidence intervals that `bootstrap` returns.

    Attributes
    ----------
    explained_variance : Interval
        Each end has shape (k,).
    explained_variance_ratio : Interval
        Each end has shape (k,).
    loadings : Interval
        Each end has shape (d, k).
    """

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
    frequency_weights: bool | None = None,
    progress: bool = False,
) -> Bootstrap:
    """Estimate confidence intervals, by refitting on resamples of the rows.

    The rows must be independent, and this needs scipy. Each resample's components are
    matched to the fit's, in order and in sign. If a component's variance cannot be told
    from a neighbour's at this level, its direction is not determined, and the intervals
    of its loadings are NaN.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (n, d)
        The rows that it was fitted on. Others are refused.
    n_resamples : int, default=1000
        How many resamples to fit.
    level : float, default=0.95
        The share of samples in which an interval should hold the true value.
    random_state : int, numpy generator or None, default=None
        Seeds the resampling. None is the same as 0.
    sample_weight : array-like of shape (n,), optional
        The fit's weights. Each drawn row keeps its weight, as in a survey.
    frequency_weights : bool, optional
        With True, a weight counts repeated rows instead, so larger weights narrow the
        intervals. Integer weights above 1 could mean either, and need this to be given.
    progress : bool, default=False
        Show a progress bar, which needs tqdm.

    Returns
    -------
    Bootstrap
        Intervals for the variances, their shares and the loadings.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X = load_iris().data
    >>> low, high = bootstrap(PCA(1).fit(X), X).explained_variance_ratio
    >>> low.round(2), high.round(2)
    (array([0.91]), array([0.94]))
    """
    fit, level = single_fit(pca, "bootstrap"), checked_level(level, "level")
    if not is_count(n_resamples, least=2):
        raise_bad_parameter("n_resamples", n_resamples, "an int of at least 2")
    if pca._count == 0:
        raise ValueError("bootstrap needs at least 1 component, and this PCA has none.")
    if not isinstance(frequency_weights, bool | np.bool_ | None):
        raise_bad_parameter("frequency_weights", frequency_weights, "True, False or None")
    rows, k = TrainingRows.of(fit, X, sample_weight), pca._count
    plan = Resampling.of(rows.source, frequency_weights)
    whole, axes = _fit_of_all_rows(rows, int(np.count_nonzero(plan.chances)))

    share = _tail_share(level, plan)
    tails, covariances = [_Tails(n_resamples, share) for _ in range(3)], []
    seed = seed_from(random_state)
    with _bar(n_resamples) if progress else nullcontext() as bar:
        for group in resamples(rows, plan, axes, n_resamples, seed):
            for each, values in zip(tails, group, strict=False):
                each.add(values[:, :k])
            covariances.append([group.covariance.diagonal(i, 1, 2).copy() for i in (0, 1)])
            if bar is not None:
                bar.update(len(group.ratios))
    tied = _tied(
        whole.variances[0], *map(np.concatenate, zip(*covariances, strict=True)), level=level
    )

    # Resamples are biased as the sample is, so the variances' intervals are reflected
    # about the estimate (the basic bootstrap). That is done on a log or a logit scale,
    # which has no bounds.
    variances, ratios, loadings = (each.quantiles() for each in tails)
    variances = _reflected(whole.variances[:, :k], variances)
    loadings[:, tied[:k]] = np.nan
    with np.errstate(all="ignore"):
        odds = _reflected(*(x / (1 - np.minimum(x, 1)) for x in (whole.ratios[:, :k], ratios)))
    names = pca._score_names(pca._count)
    ends = [fit.features.expanded(like_model(fit, x), 0.0).mT for x in loadings]
    return Bootstrap(
        Interval(*(like_model(fit, x) for x in variances)),
        Interval(*(like_model(fit, 1 - 1 / (1 + x)) for x in odds)),
        Interval(*(by_feature(fit, end, names) for end in ends)),
    )


def _fit_of_all_rows(rows: TrainingRows, n: int) -> tuple[Fitted, Numbers]:
    """Refit X, and check that it reproduces the model.

    Also returns the reference axes: the model's components, and the next one, with
    which the last may mix.
    """
    fit = rows.fit
    kept, settings = to_host(fit.model.components).astype(float), fit.settings
    k, d = kept.shape
    replace(settings, n_components=k).require_fittable(n, d)
    model = rows.model(min(k + 2, n, d), rows.source)
    axes = np.r_[kept, to_host(model.components)[k : k + 1]]
    whole, variances = Fitted.of(model, axes), to_host(fit.model.variances)

    # Imputing with more components gives a slightly different estimate.
    tolerance = max(1e-3, settings.tol) if rows.complete else 0.1
    errors = abs(whole.covariance[0].diagonal()[:k] - variances)
    if np.any(errors > tolerance * variances + 1e-5 * variances[0]):
        raise ValueError(
            "X does not reproduce this fit, so its intervals would be for another. "
            "Pass the rows that were fitted, with their sample_weight if they had any."
        )
    return whole, axes


def _tied(estimates: Numbers, variances: Numbers, covariances: Numbers, *, level: float) -> Any:
    """Flag the components whose gap to a neighbouring variance could be chance.

    If two variances are equal, their gap in a sample is the eigenvalue gap of a 2×2
    matrix of sampling errors. The resamples give those errors (Beran and Srivastava,
    1985).
    """
    errors = (x - x.mean(axis=0) for x in (np.diff(variances), 2 * covariances))
    by_chance = np.quantile(np.hypot(*errors), level, axis=0)
    close = (-np.diff(estimates) <= by_chance) & (estimates[1:] > 0)
    return np.r_[close, False] | np.r_[False, close]


def _tail_share(level: float, plan: Resampling) -> float:
    """Return the share of resamples that each end of an interval leaves out.

    With a few heavy rows, the resamples' spread is itself uncertain. So the normal
    quantile is replaced by Student's, with Satterthwaite's degrees of freedom.
    """
    stats = optional("scipy.stats")
    if plan.attached is None:
        return (1 - level) / 2
    squares = (plan.attached / plan.attached.max()) ** 2
    dof = squares.sum() ** 2 / (squares @ squares)
    return float(stats.norm.cdf(stats.t.ppf((1 - level) / 2, dof)))


def _bar(total: int) -> Any:
    tqdm = optional("tqdm.auto").tqdm
    return tqdm(total=total, desc="Bootstrap", unit="resample")


def _reflected(estimate: Numbers, ends: Numbers) -> Numbers:
    """Reflect the ends about the estimate on a log scale, if all are finite there."""
    with np.errstate(all="ignore"):
        reflected = estimate * (estimate / ends[::-1])
    usable = np.all(np.isfinite(reflected) & (reflected > 0), axis=0)
    return np.where(usable, reflected, ends)


class _Tails:
    """Finds two quantiles along the first axis, holding only the values beyond them."""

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
        ordered = self._ordered().astype(float)
        rank, part = divmod(self.position, 1)
        sides = [side[int(rank) :] for side in (ordered, ordered[::-1])]
        return np.stack([side[0] + part * (side[1] - side[0]) for side in sides])

    def _ordered(self) -> Numbers:
        return np.sort(np.concatenate(self.held), axis=0)
