"""Running a fitted model over new rows, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from .._labels.features import Features
from .._labels.reading import Input, read_later, read_scores
from .._platform.backend import cast, namespace
from .._platform.buffers import compact
from .._platform.standard import Array
from .._platform.tracing import fails, is_recorded
from .._solve.measure import column_sizes
from .._solve.precision import products_for
from .._solve.route import require_square_fits
from .._solve.source import ROWS, Block, Cut
from .._sources.arrays import LEAST_ROWS, ArraySource
from .._sources.base import Axes
from . import likelihood, outliers
from .fit import Fit, require_same_place
from .holes import Seen, with_holes
from .limits import Laws, checked_level
from .missing import without_empty_rows
from .model import Model

OfRows = Callable[[Array], Array]


REMEDY_FOR_NEW_ROWS = (
    "Drop those rows, or estimate their NaN values as in transform(impute(X)), which "
    "needs no new fit."
)
REMEDY_FOR_SCORES = "Drop those rows, or set those scores to 0."


def read(fit: Fit, X: Any, *, masks_allowed: bool = False) -> Input:
    """New rows for a fit."""
    settings = fit.settings
    return read_later(
        X, fit.features, settings.batched, masks_allowed or settings.missing != "raise"
    )


class RowMap(NamedTuple):
    """A function of a model and rows, (..., m, width) to (..., m, any)."""

    prepare: Callable[[Model, bool], OfRows]  # it is told whether to expect holes
    takes: Literal["data", "shifted data", "scores", "whitened data"] = "data"
    gives: Literal["columns", "number", "data"] = "columns"
    wide: bool = False  # computes in the widest float
    fills: bool = False  # takes NaN cells, whatever `missing` says
    checked: int | None = None  # only so many columns of the result must be finite

    def __call__(self, fit: Fit, data: Input, weights: Any = None, /) -> Any:
        """The result, with the input's axes and any of xarray's labels."""
        result, samples = self.flat(fit, data, weights), data.samples
        if self.gives == "data":
            return samples.wrap_as_data(result, data.features)
        return samples.wrap(result[..., 0] if self.gives == "number" else result)

    def flat(self, fit: Fit, data: Input, weights: Any = None) -> Any:
        """A row for each of the source's. Rows of weight 0 may hold anything."""
        model, features, missing = fit.model, fit.features, fit.settings.missing
        source = data.weighted(weights)
        source = source if self.takes == "scores" else features.kept_of(source)
        require_same_place(source.backend, fit.backend)
        if not source.gives_columns:  # Its parts are on several devices.
            model = model.map(source.beside_parts)
        *leading, height, _ = source.shape
        if stack := tuple(model.mean.shape[:-1]):
            if tuple(leading) != stack:
                raise ValueError(
                    f"X has shape {source.shape}, and this stack of models needs "
                    f"leading axes {stack} before the rows and columns."
                )
            source = source.stacked()

        inverse = self.takes in ("scores", "whitened data")
        holes = self.fills or (missing == "impute" and not inverse)
        # A masked `fit_transform` gives rows of NaN, which may come back as they are.
        skips = missing == "skip" or (inverse and features.sample_axes is not None)
        run = partial(self._on_part, model, features, holes, skips)
        short = leading and not stack and height < LEAST_ROWS
        if not (short and isinstance(source, ArraySource) and weights is None):
            return source.map_parts(run)
        # Matrices that are too short to cut up go as one, although that may copy them.
        result: Array = run(source.flattened(Axes.in_order(0, len(leading) + 1, 1)))
        return source.backend.xp.reshape(result, (*leading, height, result.shape[-1]))

    def _on_part(
        self, model: Model, features: Features, holes: bool, skips: bool, part: Any
    ) -> Array:
        backend, xp = part.backend, part.backend.xp
        result_type = part.dtype if part.dtype == model.mean.dtype else backend.wide
        wide = self.wide or holes or part.density is not None  # Sparse sums are long.
        dtype = products_for(part, backend.wide if wide else result_type)
        direct = self.takes == "shifted data" and not holes  # cheap for sparse blocks

        spares = is_recorded(model.components) and not holes and part.density is None

        def sparing(rows: Array) -> Array:
            """An ignored row's NaN must not reach the model's gradient."""
            lost = ~xp.all(xp.isfinite(rows), axis=-1, keepdims=True)
            spared: Array = xp.where(
                lost, math.nan, function(xp.where(lost, 0.0, rows))
            )
            return spared

        def kernel(block: Block) -> Array:
            rows = block.shifted(mean) if direct else block.dense(dtype)
            result = cast((sparing if spares else function)(rows), result_type)
            return (
                features.expanded(result, math.nan) if self.gives == "data" else result
            )

        model = model.astype(dtype)
        function, mean = self.prepare(model, holes), model.mean[..., None, :]
        if direct and self.gives != "data":
            cut = Cut(ROWS, dtype, min(LEAST_ROWS, part.shape[ROWS] // 16))
        else:
            cut = Cut(ROWS, dtype, dense_width=features.width)
        unweighted = part if part.weights is None else replace(part, weights=None)
        result: Array = unweighted.map(kernel, cut)
        # A cell that is not finite shows in the result, which is the smaller array.
        finite = xp.isfinite(xp.sum(result[..., : self.checked]))
        if (result.shape[-1] == 0 or fails(finite)) and 0 not in part.shape:
            counted = without_empty_rows(part) if skips else part
            remedy = (
                REMEDY_FOR_SCORES if self.takes == "scores" else REMEDY_FOR_NEW_ROWS
            )
            column_sizes(counted, holes=holes, remedy=remedy)
        return result


def matrix(fit: Fit, function: Callable[[Model], Array]) -> Array:
    """A d×d function of the model, computed in the widest float."""
    backend, model, features = fit.backend, fit.model, fit.features
    require_square_fits(features.width)
    result = cast(function(model.astype(backend.wide)), model.mean.dtype)
    return features.expanded(features.expanded(result, 0.0), 0.0, ROWS)


def affine(fit: Fit) -> tuple[Array, Array]:
    backend, model, features = fit.backend, fit.model, fit.features
    zca = model.whiten == "zca"
    if zca:
        require_square_fits(features.width)
    wide = model.astype(backend.wide)
    weight = wide.finished(wide.scaled_down(wide.components).mT)
    bias = -(wide.mean[..., None, :] @ weight + wide.mean_low[..., None, :] @ weight)
    if zca:
        weight, bias = features.expanded(weight, 0.0), features.expanded(bias, 0.0)
    weight, dtype = features.expanded(weight.mT, 0.0), model.mean.dtype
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


def flags(found: Any) -> Any:
    """Whether either distance is beyond its limit."""
    return (found[..., 0] > found[..., 2]) | (found[..., 1] > found[..., 3])


def transform(fit: Fit, data: Input, weights: Any = None) -> Any:
    return (_ZCA if fit.settings.whiten == "zca" else _SCORES)(fit, data, weights)


def inverse_transform(fit: Fit, X: Any, names: list[str]) -> Any:
    settings = fit.settings
    if settings.whiten == "zca":
        return _FROM_ZCA(fit, read(fit, X))
    masks_allowed = settings.missing != "raise"
    return _FROM_SCORES(
        fit, read_scores(X, fit.features, names, settings.batched, masks_allowed)
    )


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
