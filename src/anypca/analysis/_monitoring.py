"""Which rows are odd, by which test, and because of which feature."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._labels.frames import frame_of_columns, index_of, library_of
from .._labels.grid import is_data_array
from .._labels.samples import is_dtensor
from .._model import apply
from .._model.entry import entry_point
from .._model.outliers import are_fitted, is_outlier, with_limits
from .._model.summary import printable
from .._pca import PCA
from .._platform.backend import backend_of, namespace
from .._platform.host import to_host
from .._platform.linalg import linalg
from .._platform.standard import Array
from .._solve.arithmetic import column_sums, safe_divide
from .._solve.model import Model
from .._sources.values import is_dask
from .._statistics.posterior import NewRows, RowPosterior, with_missing_values
from ._tables import Shown, in_figures, single_fit

SHOWN_ROWS = 10  # A table shows so many of the first rows, and as many of the flagged.


class Monitoring(NamedTuple):
    """The outlier tests that `monitor` returns. Each field has one value per row.

    It prints as a table of the first rows and the first that are flagged.

    Attributes
    ----------
    t2 : array or Series
        Hotelling's T², the distance along the kept components.
    q : array or Series
        The squared prediction error, the distance from them.
    t2_limit, q_limit : array or Series
        The largest values that are not flagged.
    t2_pvalue, q_pvalue : array or Series
        The chance of a larger value in a Gaussian row.
    flagged : boolean array or Series
        Whether either statistic is beyond its limit.
    """

    t2: Any
    q: Any
    t2_limit: Any
    q_limit: Any
    t2_pvalue: Any
    q_pvalue: Any
    flagged: Any

    def to_frame(self) -> Any:
        """Convert the tests to a data frame, which computes any that are lazy.

        Returns
        -------
        data frame
            A column for each field, with the rows' labels, in the frame library of X or else in
            pandas. Several sample axes are flattened, and the rows of a Dask frame are numbered.
        """
        return frame_of_columns(library_of(self.t2) or "pandas", *self._columns(), None)

    def _columns(self) -> tuple[dict[str, Any], Any]:
        """Return the flat fields on the host, and any labels of the rows."""
        fields = [x.full_tensor() if is_dtensor(x) else x for x in self]
        fields = sys.modules["dask"].compute(*fields) if self._is_lazy() else fields
        fields = [x.to_series() if is_data_array(x) else x for x in fields]
        arrays = (np.asarray(x) if library_of(x) else to_host(x).ravel() for x in fields)
        return dict(zip(self._fields, arrays, strict=True)), index_of(fields[0])

    def _is_lazy(self) -> bool:
        return is_dask(self.t2.data if is_data_array(self.t2) else self.t2)

    def _shown(self) -> Shown:
        header = ["", "T²", "Q", "T² limit", "Q limit", "T² p-value", "Q p-value", "Flagged"]
        if self._is_lazy() or is_dtensor(self.t2):
            return Shown("The tests are not all here yet. to_frame() fetches them.", header, [])
        fields, index = self._columns()
        *numbers, flags = fields.values()
        flagged = np.flatnonzero(flags)
        shown = np.union1d(np.arange(len(flags))[:SHOWN_ROWS], flagged[:SHOWN_ROWS])
        labels = shown if index is None else index[shown].to_flat_index()
        labels = labels.astype(str) if labels.dtype.kind == "M" else labels  # This omits midnight.
        columns = [[printable(str(x)) for x in labels]]
        columns += [in_figures(x[shown]) for x in numbers[:4]]
        columns += [[f"{p:.2g}" for p in x[shown]] for x in numbers[4:]]
        columns += [["yes" * bool(x) for x in flags[shown]]]
        caption = f"Flagged: {len(flagged):,} of {len(flags):,} rows."
        caption += f" These are {len(shown)}, and to_frame() has all." * (len(shown) < len(flags))
        return Shown(caption, header, [*map(list, zip(*columns, strict=True))])

    def __repr__(self) -> str:
        return self._shown().text()

    def _repr_html_(self) -> str:
        return self._shown().html()


class Blame(NamedTuple):
    """The contributions that `blame` returns.

    Attributes
    ----------
    t2, q : table of the shape of X
        How far that statistic would fall if this one value were corrected.
    """

    t2: Any
    q: Any


@entry_point
def monitor(pca: PCA, X: Any, alpha: float = 0.01, *, fitted: bool | None = None) -> Monitoring:
    """Test each row with T² and Q, and give their limits and p-values.

    This needs scipy. A row with missing values has limits of its own. Where the model has no
    variance outside its span, Q's limit is the row's rounding, and its p-value 1 or 0.

    Parameters
    ----------
    pca : PCA
        A model that was fitted on normal rows, or on these.
    X : array-like of shape (m, d)
        The rows to test.
    alpha : float, default=0.01
        The share of Gaussian rows that the two tests flag together.
    fitted : bool, optional
        As in `PCA.outliers`.

    Returns
    -------
    Monitoring
        Its `flagged` equals `PCA.outliers`.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(500, 3)) * [10, 1, 1]
    >>> tests = monitor(PCA(1).fit(X), [[50, 0, 0], [0, 5, 0]])
    >>> tests.t2 > tests.t2_limit, tests.q > tests.q_limit
    (array([ True, False]), array([False,  True]))
    """
    fit = single_fit(pca, "monitor")
    data = apply.read(fit, X)
    tests = with_limits(fit, alpha, are_fitted(fit, data, fitted), pvalues=True)
    widened = tests._replace(prepare=_WithQ(tests.prepare))
    found = widened.flat(fit, data)
    columns = [found[..., i] for i in (0, 6, 2, 7, 4, 5)] + [is_outlier(found)]
    named = zip(Monitoring._fields, columns, strict=True)
    return Monitoring(*(data.samples.series(values, name) for name, values in named))


@dataclass(frozen=True)
class _WithQ:
    """Ends the tests' columns with Q and its limit, which they give as multiples of a unit."""

    prepare: Any

    def __call__(self, model: Model, rows: NewRows) -> apply.BlockFunction:
        tests, q = self.prepare(model, rows), apply.q_residuals.prepare(model, rows)

        def of_rows(X: Array) -> Array:
            xp = namespace(found := tests(X))
            limit, unit = found[..., 3:4], found[..., 6:]
            limit = xp.where(xp.isfinite(limit), limit * unit, math.inf)
            return xp.concat([found[..., :6], q(X), limit], axis=-1)

        return of_rows


@entry_point
def blame(pca: PCA, X: Any) -> Blame:
    """Find which feature makes a row's T² or Q large.

    For a statistic xᵀMx, correcting feature j alone lowers it by (Mx)ⱼ² / Mⱼⱼ. This is
    the reconstruction-based contribution, which always blames a large fault in one
    sensor most on that sensor.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        The rows to explain.

    Returns
    -------
    Blame
        A contribution to each statistic for each value of X. A missing value has NaN.
    """
    fit, tables = single_fit(pca, "blame"), []
    data = apply.read(fit, X)
    names = data.feature_names(fit.features)
    for within in (True, False):
        contributions = apply.RowFunction(
            partial(_contributions, within), gives="data", is_statistic=True
        )
        tables.append(
            data.samples.table(contributions(fit, data), names, fit.features, as_data=True)
        )
    return Blame(*tables)


def _contributions(within: bool, model: Model, new_rows: NewRows) -> apply.BlockFunction:
    """Return the function for (Mx)ⱼ² / Mⱼⱼ: of T² if `within`, and otherwise of Q."""
    axes = model.live_components()
    least = 64 * backend_of(axes).epsilon(axes.dtype)
    # Work in units of the largest deviation, so that no square overflows.
    unit = model.deviations[:1] if within and axes.shape[0] else 1.0
    rows = safe_divide(axes, model.deviations[:, None] / unit) if within else axes

    def contribution(gradient: Array, weight: Array) -> Array:
        """Divide by Mⱼⱼ. A feature that the statistic does not depend on gets 0."""
        xp = namespace(gradient)
        return safe_divide(
            gradient * gradient, weight if within else xp.where(weight > least, weight, 0.0)
        )

    def complete(X: Array) -> Array:
        values = model.standardise(X) / unit
        gradient = (values @ rows.mT) @ rows
        weight = column_sums(rows * rows)
        return (
            contribution(gradient, weight)
            if within
            else contribution(values - gradient, 1 - weight)
        )

    def of_posterior(posterior: RowPosterior) -> Array:
        backend, own = backend_of(axes), posterior.own_axes()
        identity = backend.identity(axes.shape[0])
        # This maps a row's values to its scores.
        fitting = posterior.least_squares(own)
        if within and axes.shape[0]:
            fitting = linalg.solve(posterior.gains**2 * posterior.overlaps + identity, fitting)
        gradient = ((fitting @ posterior.values[..., None]).mT @ own)[..., 0, :]
        weight = column_sums(own * fitting)[..., 0, :]
        found = (
            contribution(gradient, weight)
            if within
            else contribution((posterior.values - gradient) * posterior.unit, 1 - weight)
        )
        return backend.xp.where(posterior.observed, found, math.nan)

    return with_missing_values(complete, model, new_rows, of_posterior)
