"""Running a fitted model over new rows, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from .._labels.features import Features
from .._labels.reading import Input, read_for_model, read_scores
from .._platform.arrays import is_plain_tensor, require_same_device
from .._platform.backend import backend_of, cast, is_array, namespace, widen
from .._platform.buffers import compact, subtract_row
from .._platform.standard import Array
from .._platform.tracing import is_in_graph, known_false, known_true, python_float, read_scalar
from .._solve import maps
from .._solve.blocks import GPU_BLOCK_BYTES, MIN_ROWS
from .._solve.model import Model
from .._solve.moments.magnitudes import column_magnitudes
from .._solve.precision import multiplies_float32_in_full, products_for
from .._solve.products import LONG_RUN
from .._solve.route import SMALL_ORDER
from .._solve.size_limits import require_square_fits
from .._solve.source import ROWS, Block, BlockHint, Source
from .._sources.arrays import ArraySource
from .._sources.base import AxisRoles
from .._sources.values import computed
from .._statistics import likelihood
from .._statistics.posterior import NewRows, RowPosterior, with_missing_values
from .._statistics.span import departures, rounding_of_constants
from .fit import Fit
from .missing import without_empty_rows

BlockFunction = Callable[[Array], Array]

T = TypeVar("T")
MOST_KEPT = 8
# Two blocks' worth of float32 values are shifted at once, which saves joining their scores.
GPU_SHIFTED_WHOLE = GPU_BLOCK_BYTES // 2
WORTH_ASKING = 2**22  # Shifting fewer values takes less time than asking whether they need it.
ONE_BLOCK = 2**18  # So many values stay in the cache, so that blocks would gain nothing.
# From this many components on, shifting the rows takes little beside their product. A fit above
# `SMALL_ORDER` leaves BLAS's threads spinning, so that product is then better left to them.
WIDE = 100
HALF_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}

REMEDY_FOR_NEW_ROWS = (
    "Drop those rows, or estimate their NaN values as in transform(impute(X)), which "
    "needs no new fit."
)
REMEDY_FOR_SCORES = "Drop those rows, or set those scores to 0."


def read(fit: Fit, X: Any, *, masks_allowed: bool = False) -> Input:
    """Read new rows, and check that they have the fit's features."""
    settings = fit.settings
    return read_for_model(
        X, fit.features, settings.batched, masks_allowed or settings.missing != "raise"
    )


class RowFunction(NamedTuple):
    """A function of a model and rows, which runs on any kind of source.

    It handles what all per-row methods share: blocks, float types, skipped features,
    the check for NaN and the labels.
    """

    # This returns a function from a block (..., m, width) to results (..., m, any).
    prepare: Callable[[Model, NewRows], BlockFunction]
    # "shifted data" has had the mean subtracted, unless NaN is allowed.
    takes: Literal["data", "shifted data", "scores", "whitened data"] = "data"
    gives: Literal["columns", "number", "data"] = "columns"
    # A statistic is computed in the widest float, and is NaN for a row without values.
    is_statistic: bool = False
    # If the model has noise, it also takes a sparse block from which the mean was subtracted.
    takes_sparse: bool = False
    # It takes NaN whatever `missing` says, and gives back every other value as it is,
    # also in the skipped features.
    fills: bool = False
    # Only this many leading columns of the result must be finite.
    checked: int | None = None

    def __call__(self, fit: Fit, data: Input, weights: Any = None, /) -> Any:
        """Return the result with the input's axes, and any of xarray's labels."""
        result, samples = self.flat(fit, data, weights), data.samples
        if self.gives == "data":
            return samples.wrap_as_data(result, data.features)
        return samples.wrap(result[..., 0] if self.gives == "number" else result)

    def flat(self, fit: Fit, data: Input, weights: Any = None) -> Any:
        """Return flat results without labels, one for each row of the input.

        Rows of weight 0 may hold anything.
        """
        model, features, missing = fit.model, fit.features, fit.settings.missing
        source = data.weighted(weights)
        if self.takes != "scores" and not self.fills:
            source = features.kept_of(source)
        require_same_device(source.backend, fit.backend)
        if not source.has_whole_columns:  # The slabs are on several devices.
            model = model.map(source.replicated)
        *leading, height, _ = source.shape
        if stack := tuple(model.mean.shape[:-1]):
            if tuple(leading) != stack:
                raise ValueError(
                    f"X has shape {source.shape}, and this stack of models needs "
                    f"leading axes {stack} before the rows and columns."
                )
            source = source.with_whole_stack()

        inverse = self.takes in ("scores", "whitened data")
        allow_nan = self.fills or (missing == "impute" and not inverse)
        # With `sample_axes`, weights are often a mask over padding, whose scores can be
        # NaN. `inverse_transform` passes such rows through.
        skips = missing == "skip" or (inverse and features.sample_axes is not None)
        # Preparing a statistic can take far longer than a few rows do.
        reuses = self.is_statistic and _can_keep(fit, source)
        run = partial(
            self._on_slab, model, features, allow_nan, skips, fit.cache if reuses else None
        )
        short = leading and not stack and height < MIN_ROWS
        if not (short and isinstance(source, ArraySource) and weights is None):
            return source.map_slabs(run)
        # Many short matrices are faster as one tall matrix, although that may copy
        # them.
        result: Array = run(source.flattened(AxisRoles.in_order(0, len(leading) + 1, 1)))
        return source.backend.xp.reshape(result, (*leading, height, result.shape[-1]))

    def _on_slab(
        self, model: Model, features: Features, allow_nan: bool, skips: bool, cache: Any, slab: Any
    ) -> Array:
        backend, xp = slab.backend, slab.backend.xp
        result_type = slab.dtype if slab.dtype == model.mean.dtype else backend.widest_float
        # Sparse sums are too long for float32.
        wide = (self.is_statistic and self.takes == "data") or allow_nan or slab.density is not None
        dtype = products_for(slab, backend.widest_float if wide else result_type)

        def prepared() -> tuple[Model, BlockFunction, bool]:
            rows = NewRows(allow_nan, _epsilons(slab, model) if self.is_statistic else None)
            own, measures = model.astype(dtype), self.is_statistic and self.takes == "data"
            if not measures or (rounding := rounding_of_constants(own)) is None:
                return own, self.prepare(own, rows), self.takes_sparse
            own = own._replace(mean_low=xp.where(rounding[..., 0, :] > 0, 0.0, own.mean_low))
            return own, partial(_rounded_to, own.mean, rounding, self.prepare(own, rows)), False

        if cache is None:
            model, function, takes_sparse = prepared()
        else:
            model, function, takes_sparse = kept_in(
                cache, (self.prepare, allow_nan, dtype, slab.storage.dtype), prepared
            )
        mean, pre_shifted = model.mean[..., None, :], self.takes == "shifted data" and not allow_nan
        # A sparse block can be shifted without being made dense.
        if takes_sparse and slab.density is not None and not (allow_nan or skips):
            noise = model.noise_deviation
            if pre_shifted := hasattr(noise, "shape") and known_true(noise > 0):
                mean = mean + model.mean_low
        # Asking takes about four times as long as shifting as many rows as there are components.
        least = max(WORTH_ASKING, 4 * math.prod(model.components.shape))
        is_large = slab.density is None and math.prod(slab.shape) > least
        if keeps_mean := pre_shifted and is_large and _for_unshifted_rows(model):
            function = self.prepare(keeps_mean, NewRows(False, None))
        if is_in_graph(model.components) and not allow_nan and slab.density is None:
            function = partial(_with_nan_rows_masked, function)

        def kernel(block: Block) -> Array:
            rows = block.shifted(mean) if pre_shifted and not keeps_mean else block.dense(dtype)
            if self.fills and features.kept is not None:
                of_kept = function(features.compressed(rows))
                filled = features.expanded(of_kept, math.nan)
                return cast(xp.where(xp.isnan(rows), filled, rows), result_type)
            result = cast(function(rows), result_type)
            if self.is_statistic and (allow_nan or skips) and is_array(rows):
                result = xp.where(xp.all(xp.isnan(rows), axis=-1, keepdims=True), math.nan, result)
            return features.expanded(result, math.nan) if self.gives == "data" else result

        if pre_shifted:
            # Each block's product reads all the components, so it needs several rows for each.
            # The cap keeps wide data from being copied whole, unless its scores are as large.
            (k, d), n = model.components.shape[-2:], slab.shape[ROWS]
            lines = min(max(MIN_ROWS, 8 * k), LONG_RUN // 2, max(n // 16, n * k // (2 * d)))
            is_wide = k >= WIDE and d > SMALL_ORDER and slab.density is None
            hint = BlockHint(ROWS, dtype, lines, is_wide=is_wide)
        else:
            hint = BlockHint(ROWS, dtype, dense_width=features.width)
        unweighted = slab if slab.weights is None else replace(slab, weights=None)
        result: Array = unweighted.map(kernel, hint)
        if self.checked == 0:
            return result
        # A value that is not finite shows in the result, which is cheaper to check. The
        # input is read again only to name the column.
        finite = xp.isfinite(xp.sum(result[..., : self.checked]))
        if (result.shape[-1] == 0 or known_false(finite)) and 0 not in slab.shape:
            kept = features.kept_of(slab) if self.fills else slab
            counted = without_empty_rows(kept) if skips else kept
            remedy = REMEDY_FOR_SCORES if self.takes == "scores" else REMEDY_FOR_NEW_ROWS
            # This raises if the bad value is in a row that counts.
            column_magnitudes(counted, allow_nan=allow_nan, remedy=remedy)
        return result


def _can_keep(fit: Fit, source: Source) -> bool:
    """Tell whether what is prepared for these rows can serve later calls. A tracer cannot."""
    if not isinstance(source, ArraySource) or source.stored_epsilons is not None:
        return False
    arrays = (source.storage, fit.whole_model.components)
    return not (fit.backend.uses_jit or any(map(is_in_graph, arrays)))


def kept_in(cache: dict[Any, Any], key: Any, make: Callable[[], T]) -> T:
    if (found := cache.get(key)) is None:
        if len(cache) > MOST_KEPT:
            cache.clear()
        found = cache[key] = make()
    return found


def _epsilons(slab: Any, model: Model) -> Array:
    stored = str(slab.storage.dtype).rpartition(".")[2]
    least = HALF_EPSILONS.get(stored, slab.backend.epsilon(model.mean.dtype))
    return slab.backend.xp.clip(slab.epsilons(), min=least)  # type: ignore[no-any-return]


def _rounded_to(mean: Array, rounding: Array, function: BlockFunction, rows: Array) -> Array:
    xp, mean = namespace(rows), mean[..., None, :]
    return function(xp.where(xp.abs(rows - mean) < rounding, mean, rows))


def _with_nan_rows_masked(function: BlockFunction, rows: Array) -> Array:
    """Keep the NaN of an ignored row out of the model's gradient."""
    xp = namespace(rows)
    bad_rows = ~xp.all(xp.isfinite(rows), axis=-1, keepdims=True)
    return xp.where(bad_rows, math.nan, function(xp.where(bad_rows, 0.0, rows)))


def matrix(fit: Fit, function: Callable[[Model], Array]) -> Array:
    """Compute a d×d function of the model, in the widest float."""
    backend, model, features = fit.backend, fit.model, fit.features
    require_square_fits(features.width)
    result = cast(function(model.astype(backend.widest_float)), model.mean.dtype)
    return features.expanded(features.expanded(result, 0.0), 0.0, ROWS)


def affine(fit: Fit) -> tuple[Array, Array]:
    """Return W and b such that `transform(X)` is `X @ W.mT + b`."""
    backend, model, features = fit.backend, fit.model, fit.features
    zca = model.whiten == "zca"
    if zca:
        require_square_fits(features.width)
    wide = model.astype(backend.widest_float)
    units = wide.divided_by_scale(backend.identity(fit.width)) if zca else None
    weight = maps.whiten_if_asked(wide, wide.divided_by_scale(wide.components).mT, units)
    bias = -(wide.mean[..., None, :] @ weight + wide.mean_low[..., None, :] @ weight)
    if zca:
        weight = features.expanded(weight, 0.0)
        bias = features.expanded(bias, 0.0)
    weight, dtype = features.expanded(weight.mT, 0.0), model.mean.dtype
    return compact(weight, dtype), compact(bias[..., 0, :], dtype)


def _filling(model: Model, rows: NewRows) -> BlockFunction:
    def copy(X: Array) -> Array:
        return namespace(X).astype(X, X.dtype, copy=True)

    return with_missing_values(copy, model, rows, RowPosterior.filled)


def _projecting(model: Model, rows: NewRows) -> BlockFunction:
    if not rows.allow_nan:
        return partial(maps.project, model)
    fill = _filling(model, rows)
    return lambda X: maps.project(model, fill(X) - model.mean[..., None, :])


def _zca(model: Model, rows: NewRows) -> BlockFunction:
    zca = partial(maps.zca, model)
    return with_missing_values(zca, model, rows, lambda x: zca(x.filled()))


def _residuals(model: Model, rows: NewRows) -> BlockFunction:
    # Adding 0 times X keeps the NaN, since a missing value has no residual.
    left = partial(maps.residuals, model)
    return with_missing_values(left, model, rows, lambda x: left(x.filled()) + 0 * x.X)


def _log_density(model: Model, rows: NewRows) -> BlockFunction:
    complete = likelihood.Gaussian(model).log_density
    inside = with_missing_values(complete, model, rows, RowPosterior.log_density)
    if (departure := departures(model, rows)) is None:
        return inside
    return lambda X: namespace(X).where(departure(X)[..., :1] > 1, -math.inf, inside(X))


def _t2(model: Model, rows: NewRows) -> BlockFunction:
    shifted = partial(likelihood.hotelling_t2, model)
    if not rows.allow_nan:
        return shifted
    mean = model.mean[..., None, :]
    return with_missing_values(lambda X: shifted(X - mean), model, rows, lambda x: x.distances().t2)


def _q(model: Model, rows: NewRows) -> BlockFunction:
    complete = partial(likelihood.q_residuals, model)
    return with_missing_values(complete, model, rows, lambda x: x.distances().q * x.unit * x.unit)


def mean_log_density(fit: Fit, data: Input) -> float:
    scores, ranks = computed(log_density.flat(fit, data)), data.source.ranks
    xp = namespace(scores)
    scored = ~xp.isnan(scores)  # A row without values has no score.
    total = xp.sum(xp.where(scored, widen(scores), 0.0))
    sums = xp.stack([total, xp.sum(xp.astype(scored, total.dtype))])
    sums = sums if ranks is None else ranks.reduce(sums)
    if known_false(sums[1] > 0):
        raise ValueError("X has no rows with values, and a mean needs at least one.")
    return python_float(sums[0] / sums[1])


def scores_if_ordinary(fit: Fit, X: Any) -> Array | None:
    """Project a plain matrix that matches the model and needs no blocks, or else give None."""
    model, settings, features = fit.whole_model, fit.settings, fit.features
    mean = model.mean
    if type(X) is not np.ndarray:
        if not (is_plain_tensor(X) and X.device == getattr(mean, "device", None)):
            return None
        if X.itemsize < 8 and not multiplies_float32_in_full(backend_of(X)):
            return None
    if not (type(X) is type(mean) and X.dtype == mean.dtype and X.shape[1:] == mean.shape):
        return None
    takes_all = (
        settings.take_rows_as_they_are and settings.sample_axes is None and features.kept is None
    )
    if not (takes_all and settings.whiten != "zca" and X.ndim == 2):
        return None
    size = math.prod(X.shape)
    if not size or (size > ONE_BLOCK and not (backend_of(X).is_gpu and size <= GPU_SHIFTED_WHOLE)):
        return None
    unshifted = size > WORTH_ASKING and kept_in(
        fit.cache, "unshifted", partial(_for_unshifted_rows, model)
    )
    scores = (
        maps.project(unshifted, X)
        if unshifted
        else maps.project(model, subtract_row(X, mean[None, :]))
    )
    # A value that is not finite shows in each of its row's scores. The general way then names it.
    total = read_scalar(namespace(scores).sum(scores[:, :1]), 0.0)
    return scores if scores.shape[1] and math.isfinite(total) else None


def _for_unshifted_rows(model: Model) -> Model | Literal[False]:
    """Leave the whole mean to be subtracted from the scores, if it is small enough for that."""
    return maps.has_small_mean(model) and model._replace(mean_low=model.mean + model.mean_low)


def transform(fit: Fit, data: Input, weights: Any = None, *, were_fitted: bool = False) -> Any:
    function = _ZCA if fit.settings.whiten == "zca" else _TRANSFORM
    return (function._replace(checked=0) if were_fitted else function)(fit, data, weights)


def inverse_transform(fit: Fit, X: Any, names: list[str]) -> Any:
    settings = fit.settings
    if settings.whiten == "zca":
        return _FROM_ZCA(fit, read(fit, X))
    masks_allowed = settings.missing != "raise"
    return _FROM_SCORES(fit, read_scores(X, fit.features, names, settings.batched, masks_allowed))


_TRANSFORM = RowFunction(_projecting, takes="shifted data")
_ZCA = RowFunction(_zca, gives="data")
_FROM_SCORES = RowFunction(
    lambda model, _: partial(maps.rebuild, model), takes="scores", gives="data"
)
_FROM_ZCA = _FROM_SCORES._replace(takes="whitened data")
# These are always scores on the components, even where ZCA would rotate them back.
component_scores = RowFunction(
    lambda model, rows: _projecting(model._replace(whiten=bool(model.whiten)), rows),
    takes="shifted data",
)
impute = RowFunction(_filling, gives="data", fills=True)
residuals = RowFunction(_residuals, gives="data")
log_density = RowFunction(_log_density, gives="number", is_statistic=True, takes_sparse=True)
hotelling_t2 = RowFunction(_t2, takes="shifted data", gives="number", is_statistic=True)
q_residuals = RowFunction(_q, gives="number", is_statistic=True, takes_sparse=True)
