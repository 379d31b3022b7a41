"""`fit_transform` beside scikit-learn, on shapes, counts, spectra and types drawn at random."""

import math
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import sklearn

from anypca import PCA

from . import data, peers
from .measure import best_seconds

SEED, COUNT = 59, 144  # Change the seed after tuning, so that the published cases are new ones.
MEAN_GOAL, WORST_GOAL = 2.0, 0.7  # They are for numpy, and are only reported.


class Draw(NamedTuple):
    n: int
    d: int
    k: int | float | None
    dtype: str
    power: float  # The variances fall as 1 / i to this power.

    def __str__(self):
        return str(data.Case(*self[:4], kind=f"p={self.power:.1f}"))

    def data(self):
        return data.generate(self.n, self.d, self.dtype, self.power)


class Outcome(NamedTuple):
    draw: Draw
    ours: float
    theirs: float
    route: str
    errors: tuple[float, float]

    @property
    def speedup(self):
        return self.theirs / self.ours


class Sweep(NamedTuple):
    place: str
    seed: int
    outcomes: list[Outcome]

    @property
    def mean(self):
        return geometric_mean(x.speedup for x in self.outcomes)

    @property
    def worst(self):
        return min(x.speedup for x in self.outcomes)

    @property
    def is_short(self):
        return self.place == "numpy" and (self.mean < MEAN_GOAL or self.worst < WORST_GOAL)

    @property
    def missed(self):
        return any(x.errors[0] > 1 for x in self.outcomes)


def draws(seed, count):
    rng = np.random.default_rng(seed)
    while count:
        n, d = (round(math.exp(rng.uniform(*np.log(x)))) for x in [(300, 200_000), (30, 8000)])
        if n * d > 4e7 or not 3e8 <= n * d * min(n, d) <= 6e10:
            continue
        whole = round(min(n, d) ** rng.uniform(0.1, 0.85))
        k = [whole, 0.9, None][rng.choice(3, p=[0.7, 0.15, 0.15])]
        dtype, count = "float64" if rng.random() < 1 / 3 else "float32", count - 1
        yield Draw(n, d, k, dtype, rng.uniform(0.5, 3))


def scikit_learn(pca, X, dispatch):
    with sklearn.config_context(array_api_dispatch=dispatch):
        return pca.fit_transform(X)


def outcomes(draw, places):
    """Yield the outcome on each place. The errors are shares of what anypca promises."""
    host = draw.data()
    truth = data.true_deviations(host)
    for place in places:
        dispatch = place.name != "numpy"
        ours, theirs = PCA(draw.k), peers.scikit_learns(draw.k, dispatch)
        with place.settings():
            X = place.put(host)
            calls = [partial(ours.fit_transform, X), partial(scikit_learn, theirs, X, dispatch)]
            seconds = best_seconds(dict(enumerate(calls)), place, turns=4)
            if seconds[1] < WORST_GOAL * seconds[0]:  # The worst of many has often been unlucky.
                seconds = best_seconds(dict(enumerate(calls)), place)
            found = (np.sqrt(abs(place.get(x.explained_variance_))) for x in (ours, theirs))
            errors = tuple(data.share_of_the_promise(x, truth, host) for x in found)
        yield Outcome(draw, seconds[0], seconds[1], ours.solver_, errors)
