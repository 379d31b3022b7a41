"""Which rows are odd, by which test, and because of which feature."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from .._model import apply
from .._model.entry import entry_point
from .._model.holes import Seen, with_holes
from .._model.model import Model
from .._pca import PCA
from .._platform.backend import backend_of, namespace
from .._platform.host import linalg
from .._platform.standard import Array
from .._solve.arithmetic import divide, sum_down
from ._tables import single_fit


class Monitoring(NamedTuple):
    """What `monitor` returns. Each field has one value per row."""

    t2: Any
    q: Any
    t2_limit: Any
    q_limit: Any
    t2_pvalue: Any
    q_pvalue: Any
    flagged: Any


class Blame(NamedTuple):
    """What `blame` returns. Each field has the layout of X."""

    t2: Any
    q: Any


@entry_point
def monitor(pca: PCA, X: Any, alpha: float = 0.01) -> Monitoring:
    """Each row's T² and Q, with their limits and p-values. Needs scipy.

    `flagged` equals `PCA.outliers`, which splits `alpha` between the two tests. A row
    with holes has limits of its own. With no discarded variance, Q's is infinite.
    """
    fit = single_fit(pca, "monitor")
    tests = apply.against_limits(fit, alpha, pvalues=True)
    widened = tests._replace(prepare=partial(_in_units_of_q, tests.prepare))
    found = widened.flat(fit, data := apply.read(fit, X))
    columns = [found[..., i] for i in (0, 6, 2, 7, 4, 5)] + [apply.flags(found)]
    named = zip(Monitoring._fields, columns, strict=True)
    return Monitoring(*(data.samples.series(values, name) for name, values in named))


def _in_units_of_q(prepare: Any, model: Model, holes: bool) -> apply.OfRows:
    """Adds Q and its limit, which the tests give as multiples of the noise."""
    tests, q = prepare(model, holes), apply.q_residuals.prepare(model, holes)

    def of_rows(X: Array) -> Array:
        xp, found = namespace(X), tests(X)
        limit = found[..., 3:4]
        limit = xp.where(xp.isfinite(limit), limit * model.noise_variance, math.inf)
        return xp.concat([found, q(X), limit], axis=-1)

    return of_rows


@entry_point
def blame(pca: PCA, X: Any) -> Blame:
    """How far each statistic would fall if one feature alone were corrected.

    For a statistic xᵀMx that is (Mx)ⱼ² / Mⱼⱼ, the reconstruction-based contribution. A
    large fault in one sensor is always blamed most on that sensor. A hole is NaN.
    """
    fit, tables = single_fit(pca, "blame"), []
    data = apply.read(fit, X)
    names = data.feature_names(fit.features)
    for within in (True, False):
        falls = apply.RowMap(partial(_falls, within), gives="data", wide=True)
        tables.append(
            data.samples.table(falls(fit, data), names, fit.features, as_data=True)
        )
    return Blame(*tables)


def _falls(within: bool, model: Model, holes: bool) -> apply.OfRows:
    axes = model.components
    least = 64 * backend_of(axes).epsilon(axes.dtype)
    # In units of the largest deviation, so that no square leaves the range.
    unit = model.deviations[:1] if within and axes.shape[0] else 1.0
    rows = divide(axes, model.deviations[:, None] / unit) if within else axes

    def fall(pull: Array, weight: Array) -> Array:
        """A feature that the statistic cannot see takes no blame."""
        xp = namespace(pull)
        return divide(
            pull * pull, weight if within else xp.where(weight > least, weight, 0.0)
        )

    def complete(X: Array) -> Array:
        cells = model.standardise(X) / unit
        pull, weight = (cells @ rows.mT) @ rows, sum_down(rows * rows)
        return fall(pull, weight) if within else fall(cells - pull, 1 - weight)

    def of_seen(seen: Seen) -> Array:
        backend, own = backend_of(axes), seen.own_axes()
        identity = backend.identity(axes.shape[0])
        fitting = seen.least_squares(own)  # from a row's cells to its scores
        if within and axes.shape[0]:
            fitting = linalg.solve(seen.gains**2 * seen.overlaps + identity, fitting)
        pull = ((fitting @ seen.cells[..., None]).mT @ own)[..., 0, :]
        weight = sum_down(own * fitting)[..., 0, :]
        found = (
            fall(pull, weight)
            if within
            else fall((seen.cells - pull) * seen.unit, 1 - weight)
        )
        return backend.xp.where(seen.seen, found, math.nan)

    return with_holes(complete, model, of_seen) if holes else complete
