"""Choosing the number of components by how well they predict values that were left out."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._labels.frames import frame_of_columns
from .._labels.grid import is_data_array
from .._labels.samples import Samples
from .._model.entry import entry_point
from .._model.unknown import known
from .._pca import PCA
from .._platform.backend import backend_of, cast, is_array, namespace, widen
from .._platform.host import to_host
from .._platform.linalg import linalg
from .._platform.standard import Array
from .._platform.tracing import stop_gradient
from .._solve.arithmetic import column_sums, indicator, row_sums, safe_divide
from .._solve.checks import is_count, raise_bad_parameter
from .._solve.model import Model
from .._solve.products import matmul, product_over_rows
from .._solve.source import ROWS, Block, BlockHint, spans, sum_over_blocks
from .._sources.values import computed
from .._statistics.posterior import VALUES_AT_ONCE
from .._statistics.span import rounding_of_constants
from ._refits import Numbers, TrainingRows
from ._tables import Shown, in_figures, like_model, single_fit

# One minus a leverage is a difference, which errs by some ε of the widest float, and a squared
# angle, which errs by the square of some ε of the components. Below this many, it counts as 0.
LEVERAGE_ROUNDINGS = 256


class _Errors(NamedTuple):
    press: Any
    q2: Any
    best: int


class CrossValidation(_Errors):
    """The prediction errors that `cross_validate` returns. This named tuple prints as a table.

    Attributes
    ----------
    press : array of shape (k + 1,)
        The sum of the squared errors with 0 to k components, in the model's standardised units.
    q2 : array of shape (k + 1,)
        Q², the share of the variance that is predicted: ``1 - press / press[0]``.
    best : int
        The number of components with the least `press`.
    """

    _frames = "pandas"

    def to_frame(self) -> Any:
        """Convert the table to a data frame.

        Returns
        -------
        data frame
            A row for each number of components, in the frame library of X or else in pandas.
        """
        counts = np.arange(len(press := to_host(self.press)))
        columns = {"press": press, "q2": to_host(self.q2), "best": counts == self.best}
        if self._frames == "pandas":
            return frame_of_columns("pandas", columns, counts, None).rename_axis("n_components")
        return frame_of_columns(self._frames, {"n_components": counts} | columns, (), None)

    def _shown(self) -> Shown:
        columns = zip(in_figures(to_host(self.press)), to_host(self.q2), strict=True)
        rows = [[str(k), press, f"{q2:z.1%}"] for k, (press, q2) in enumerate(columns)]
        caption = f"New values are predicted best by {self.best} of {len(rows) - 1} components."
        return Shown(caption, ["Components", "PRESS", "Q²"], rows)

    def __repr__(self) -> str:
        return self._shown().text()

    def _repr_html_(self) -> str:
        return self._shown().html()


@entry_point
def cross_validate(
    pca: PCA, X: Any, *, folds: Any = 7, sample_weight: Any = None
) -> CrossValidation:
    """Find how many components predict new rows best.

    Each fold of rows is left out of a fit with the model's parameters. Each of its values is then
    predicted from the rest of its row, by least squares on 0 to k components. That costs about one
    fit for each fold, whatever k is.

    If a column lies in the span of the components, so that its leverage is 1, the rest of a row
    says nothing of it, and it is predicted by its mean. So Q² is 0 with all d components.

    Parameters
    ----------
    pca : PCA
        A fitted model, with the most components that are worth trying.
    X : array-like of shape (n, d)
        The rows, in any form that `PCA.fit` takes. With ``missing="impute"``, only the values that
        are there are predicted.
    folds : int or array-like of shape (n,), default=7
        How many folds to draw, from the model's `random_state`. Or a label for each row, to leave
        out together the rows that are not independent, such as replicates or a block of time.
    sample_weight : array-like of shape (n,), optional
        Weights the rows in the fits and in the errors. It is required if the model had weights.

    Returns
    -------
    CrossValidation
        PRESS and Q² for each number of components, and the best number. If that is k, more may
        do better only if Q² is still rising there.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 3)) @ rng.normal(size=(3, 20)) + rng.normal(size=(100, 20))
    >>> cross_validate(PCA(10).fit(X), X).best
    3
    """
    fit, k = single_fit(pca, "cross_validate"), pca._count
    rows = TrainingRows.of(fit, X, sample_weight)
    weights, given = rows.weights(), fit.model.map(stop_gradient)
    fold_of_row, names = _folds(folds, rows.data.samples, weights > 0, fit.settings.seed)
    # Work in units of the largest deviation, so that no square overflows.
    largest = to_host(known(given.deviations[:1] if k else given.noise_deviation))
    unit, press = largest.item() or 1.0, np.zeros(k + 1)
    for fold, name in enumerate(names):
        left_out = weights * (fold_of_row == fold)
        try:
            model = rows.model_with(k, weights - left_out)
        except ValueError as error:
            raise ValueError(f"The rows outside fold {name!r} cannot be fitted. {error}") from error
        found = _press_of_fold(rows, left_out, model, given, unit)
        # Components beyond the number of fitted rows are null, and change nothing.
        press += np.pad(found, (0, k + 1 - len(found)), "edge")
    q2 = 1 - press / press[0] if press[0] else press
    errors = like_model(fit, press * unit * unit), like_model(fit, q2)
    result = CrossValidation(*errors, int(press.argmin()))
    result._frames = rows.data.samples.library or "pandas"
    return result


def _folds(
    folds: Any, samples: Samples, counted: NDArray[np.bool_], seed: int
) -> tuple[NDArray[Any], list[Any]]:
    """Return each row's fold, which is -1 unless it is counted, and the folds' names."""
    fold_of_row, n = np.full(len(counted), -1), int(counted.sum())
    if not hasattr(folds, "__len__") and not getattr(folds, "ndim", 0):
        if not is_count(folds, least=2):
            raise_bad_parameter("folds", folds, "an int of at least 2, or a label for each row")
        if n < folds:
            raise ValueError(
                f"X has {n} rows, which is too few for {folds} folds. Pass fewer folds."
            )
        fold_of_row[counted] = np.random.default_rng(seed).permutation(n) % folds
        return fold_of_row, list(range(folds))

    labels = computed(samples.align(folds, "folds"))
    labels = (
        to_host(labels) if is_array(labels) and not is_data_array(labels) else np.asarray(labels)
    )
    if labels.shape not in (samples.shape, counted.shape):
        raise ValueError(
            f"folds has shape {labels.shape}, and needs a label for each of {len(counted)} rows."
        )
    labels = labels.ravel()[counted]
    try:
        names, fold_of_row[counted] = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise ValueError("folds has missing labels, or labels of several types.") from error
    if np.any(names != names):
        raise ValueError("folds has missing labels. Give those rows a label, or a weight of 0.")
    if len(names) < 2:
        raise ValueError("folds needs at least 2 different labels, so that some rows stay to fit.")
    return fold_of_row, names.tolist()


def _press_of_fold(
    rows: TrainingRows, weights: Numbers, model: Model, given: Model, unit: float
) -> Numbers:
    """Sum the errors of the rows with these weights, as multiples of `unit` in the given model."""
    backend, (k, d) = rows.fit.backend, model.components.shape
    of_difference, of_angle = (
        LEVERAGE_ROUNDINGS * backend.epsilon(x) for x in (backend.widest_float, model.mean.dtype)
    )
    model = model.astype(backend.widest_float)
    live = indicator(model.deviations[:, None] > 0)
    units = model.scale / widen(given.scale)
    if (rounding := rounding_of_constants(given)) is not None:
        units = units * indicator(rounding == 0)
    errors = partial(_press, units=units, least=max(of_difference, of_angle**2))
    if rows.complete:
        kernel = partial(errors, axes=_orthonormal(model.components) * live)
    else:
        kernel = partial(_of_incomplete_rows, errors, model.components, live)
    hint = BlockHint(ROWS, backend.widest_float, min_lines=4 * k, dense_width=d)
    source = rows.weighted(weights).without_ignored_rows()
    found = sum_over_blocks(source, partial(_on_block, kernel, model, unit), hint)
    return to_host(found[0])[:, 0].astype(float)


def _on_block(kernel: Any, model: Model, unit: float, block: Block) -> list[Array]:
    rows = model.standardise(block.dense(model.mean.dtype)) / unit
    return [kernel(rows if block.weights is None else rows * namespace(rows).sqrt(block.weights))]


def _of_incomplete_rows(errors: Any, components: Array, live: Array, rows: Array) -> Any:
    """Each row is predicted from the components' entries at its own values."""
    xp, (k, d) = namespace(rows), components.shape
    total: Any = 0.0
    for span in spans(rows.shape[ROWS], max(VALUES_AT_ONCE // (k * d + d), 1)):
        each = rows[span, None, :]
        observed = cast(~xp.isnan(each), rows.dtype)
        axes = _orthonormal(components * observed) * observed * live
        total = total + xp.sum(errors(xp.where(xp.isnan(each), 0.0, each), axes), axis=0)
    return total


def _orthonormal(axes: Array) -> Array:
    """Make rows orthonormal, keeping the span of each number of leading ones."""
    return linalg.qr(axes.mT)[0].mT if axes.shape[ROWS] else axes


def _press(rows: Array, axes: Array, *, units: Array, least: float) -> Array:
    """Sum the squared errors of leaving out each value, with 0 to k axes, as (..., k + 1, 1).

    Such an error is the value's ordinary residual, over one minus its column's leverage.
    """
    xp, order = namespace(rows), backend_of(rows).index_column(axes.shape[ROWS])
    scores = matmul(rows, axes.mT)
    residuals = rows - matmul(scores, axes)
    # Going back from all k axes, each one adds a step to a column's squared residuals. In that
    # direction nothing cancels.
    onward = indicator(order.mT >= order)
    later = product_over_rows(scores, scores) * (onward + indicator(order.mT > order))
    steps = axes * (2 * product_over_rows(scores, residuals) + matmul(later, axes))
    last = column_sums(residuals * residuals)
    squares = last + xp.concat([onward @ steps, 0 * last], axis=ROWS)
    rest = 1 - xp.cumulative_sum(xp.concat([0 * last, axes * axes], axis=ROWS), axis=ROWS)
    errors = xp.where(rest > least, safe_divide(squares, rest * rest), squares[..., :1, :])
    return row_sums(errors * units * units)
