"""Running a fitted model over new rows, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from .._platform.backend import cast, namespace
from .._platform.buffers import compact
from .._platform.standard import Array
from .._platform.tracing import fails, is_recorded
from .._solve.measure import column_sizes
from .._solve.precision import products_for
from .._solve.route import require_square_fits
from .._solve.source import ROWS, Block, Cut, Source
from .._sources import boundary, gate
from .._sources.arrays import LEAST_ROWS, ArraySource
from .._sources.boundary import Rows
from .._sources.layout import Layout
from .._sources.skipping import without_empty_rows
from .._sources.table import Table
from . import likelihood, outliers
from .fit import Fit
from .holes import Seen, with_holes
from .limits import Laws, checked_level
from .model import Model

OfRows = Callable[[Array], Array]


class RowMap(NamedTuple):
    """A function of a model and rows, (..., m, width) to (..., m, any)."""

    prepare: Callable[[Model, bool], OfRows]  # it is told whether to expect holes
    takes: Literal["data", "shifted data", "scores", "whitened data"] = "data"
    gives: Literal["columns", "number", "data"] = "columns"
    wide: bool = False  # computes in the widest float
    fills: bool = False  # takes NaN cells, whatever `missing` says
    checked: int | None = None  # only so many columns of the result must be finite

    def __call__(self, fit: Fit, X: Any, weights: Any = None, /) -> Any:
        """The result with X's axes and labels. Rows of weight 0 may hold anything."""
        result, rows = self.flat(fit, X, weights)
        if self.gives == "data":
            return rows.as_data(result)
        return rows.per_row(result[..., 0] if self.gives == "number" else result)

    def flat(self, fit: Fit, X: Any, weights: Any = None) -> tuple[Any, Rows]:
        model, layout, missing = fit.model, fit.layout, fit.settings.missing
        masks = self.fills or missing != "raise"
        if self.takes == "scores":
            rows = boundary.scores(X, layout, model.components.shape[-2], masks)
            source = rows.weighted(weights)
        else:
            rows = boundary.later_rows(X, layout, masks)
            source = boundary.kept_features(rows.weighted(weights), layout)
        _require_suited(fit, source)
        imputes = missing == "impute" and self.takes in ("data", "shifted data")
        holes = self.fills or imputes
        # A masked `fit_transform` gives rows of NaN, which may come back as they are.
        masked = layout.sample_axes is not None and self.takes in (
            "scores",
            "whitened data",
        )
        run = partial(self._on_part, model, layout, holes, missing == "skip" or masked)
        flattens = len(source.shape) > 2 and model.mean.ndim == 1
        if not (flattens and isinstance(source, ArraySource)):
            return source.map_parts(run), rows
        result = run(source.flattened())
        shape = (*source.shape[:-1], result.shape[-1])
        return source.backend.xp.reshape(result, shape), rows

    def _on_part(
        self, model: Model, layout: Layout, holes: bool, skips: bool, part: Source
    ) -> Array:
        backend, xp = part.backend, part.backend.xp
        result_type = part.dtype if part.dtype == model.mean.dtype else backend.wide
        dtype = products_for(part, backend.wide if self.wide or holes else result_type)
        direct = self.takes == "shifted data" and not holes  # cheap for sparse blocks

        spares = is_recorded(model.components) and not holes and part.density is None

        def sparing(rows: Array) -> Array:
            """An ignored row's NaN must not reach the model's gradient."""
            lost = ~xp.all(xp.isfinite(rows), axis=-1, keepdims=True)
            return xp.where(lost, math.nan, function(xp.where(lost, 0.0, rows)))

        def kernel(block: Block) -> Array:
            block = block if block.weights is None else block._replace(weights=None)
            rows = block.shifted(mean) if direct else block.dense(dtype)
            result = cast((sparing if spares else function)(rows), result_type)
            return layout.expanded(result, math.nan) if self.gives == "data" else result

        model = model.astype(dtype)
        function, mean = self.prepare(model, holes), model.mean[..., None, :]
        if direct and self.gives != "data":
            cut = Cut(ROWS, dtype, min(LEAST_ROWS, part.shape[ROWS] // 16))
        else:
            cut = Cut(ROWS, dtype, dense_width=layout.width)
        result = part.map(kernel, cut)
        # A cell that is not finite shows in the result, which is the smaller array.
        finite = xp.isfinite(xp.sum(result[..., : self.checked]))
        if (result.shape[-1] == 0 or fails(finite)) and 0 not in part.shape:
            column_sizes(without_empty_rows(part) if skips else part, holes=holes)
        return result


def _require_suited(fit: Fit, source: Table) -> None:
    gate.require_same_place(source.backend, fit.backend)
    stack = tuple(fit.whole_model.mean.shape[:-1])
    if stack and source.read_once:
        raise TypeError("A stack of models takes no Dask array. Compute it first.")
    if stack and source.shape[:-2] != stack:
        raise ValueError(
            f"X has shape {source.shape}, and this stack of models needs leading axes "
            f"{stack} before the rows and columns."
        )


def matrix(fit: Fit, function: Callable[[Model], Array]) -> Array:
    """A d×d function of the model, computed in the widest float."""
    backend, model, layout = fit.backend, fit.model, fit.layout
    require_square_fits(layout.width)
    result = cast(function(model.astype(backend.wide)), model.mean.dtype)
    return layout.expanded(layout.expanded(result, 0.0), 0.0, ROWS)


def affine(fit: Fit) -> tuple[Array, Array]:
    backend, model, layout = fit.backend, fit.model, fit.layout
    zca = model.whiten == "zca"
    if zca:
        require_square_fits(layout.width)
    wide = model.astype(backend.wide)
    weight = wide.finished(wide.scaled_down(wide.components).mT)
    bias = -(wide.mean[..., None, :] @ weight + wide.mean_low[..., None, :] @ weight)
    if zca:
        weight, bias = layout.expanded(weight, 0.0), layout.expanded(bias, 0.0)
    weight, dtype = layout.expanded(weight.mT, 0.0), model.mean.dtype
    return compact(weight, dtype), compact(bias[..., 0, :], dtype)


def _filling(model: Model, holes: bool) -> OfRows:
    def copy(X: Array) -> Array:
        return namespace(X).astype(X, X.dtype, copy=True)

    return with_holes(copy, model, Seen.filled)


def _projecting(model: Model, holes: bool) -> OfRows:
    if not holes:
        return model.project
    fill = _filling(model, holes)
    return lambda X: model.project(fill(X) - model.mean[..., None, :])


def _residuals(model: Model, holes: bool) -> OfRows:
    if not holes:
        return model.residuals
    fill = _filling(model, holes)
    return lambda X: model.residuals(fill(X)) + 0 * X  # a hole has no residual


def _scoring(model: Model, holes: bool) -> OfRows:
    complete = likelihood.Gaussian(model).log_density
    return with_holes(complete, model, Seen.log_density) if holes else complete


def _t2(model: Model, holes: bool) -> OfRows:
    def of_seen(seen: Seen) -> Array:
        return seen.distances().t2

    complete = partial(likelihood.hotelling_t2, model)
    return with_holes(complete, model, of_seen) if holes else complete


def _q(model: Model, holes: bool) -> OfRows:
    def of_seen(seen: Seen) -> Array:
        return seen.distances().q * seen.unit * seen.unit

    complete = partial(likelihood.q_residuals, model)
    return with_holes(complete, model, of_seen) if holes else complete


def against_limits(fit: Fit, alpha: float, *, pvalues: bool = False) -> RowMap:
    """Gives the columns of `outliers.against_limits`."""
    laws, level = Laws.of(fit.model), checked_level(alpha)
    prepare = partial(outliers.against_limits, laws, level, pvalues)
    return RowMap(prepare, wide=True, checked=2)


def flags(fit: Fit, found: Any) -> Any:
    """Whether either distance is beyond its limit."""
    return (found[..., 0] > found[..., 2]) | (found[..., 1] > found[..., 3])


def transform(fit: Fit, X: Any, weights: Any = None) -> Any:
    return (_ZCA if fit.settings.whiten == "zca" else _SCORES)(fit, X, weights)


def inverse_transform(fit: Fit, X: Any) -> Any:
    return (_FROM_ZCA if fit.settings.whiten == "zca" else _FROM_SCORES)(fit, X)


_SCORES = RowMap(_projecting, "shifted data")
_ZCA = RowMap(_projecting, "shifted data", "data")
_FROM_SCORES = RowMap(lambda model, _: model.inverse_transform, "scores", "data")
_FROM_ZCA = _FROM_SCORES._replace(takes="whitened data")
# On the components, even where `transform` would turn them back.
scores = RowMap(
    lambda model, holes: _projecting(model._replace(whiten=bool(model.whiten)), holes),
    "shifted data",
)
impute = RowMap(_filling, gives="data", fills=True)
residuals = RowMap(_residuals, gives="data")
log_density = RowMap(_scoring, gives="number", wide=True)
hotelling_t2 = RowMap(_t2, gives="number", wide=True)
q_residuals = RowMap(_q, gives="number", wide=True)
