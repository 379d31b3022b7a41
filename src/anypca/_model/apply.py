"""Running a fitted model over new rows, a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._platform.ambient import plain_arithmetic
from .._platform.backend import cast
from .._platform.buffers import compact
from .._platform.standard import Array
from .._platform.tracing import fails
from .._solve.measure import column_sizes
from .._solve.precision import products_for
from .._solve.route import require_square_fits
from .._solve.source import COLUMNS, ROWS, Block, Cut, Source
from .._sources import gate
from .._sources.arrays import LEAST_ROWS, ArraySource
from .._sources.table import Table
from . import likelihood
from .fit import Fit
from .missing import fill
from .model import Model


class RowMap(NamedTuple):
    """A function of a model and rows, (..., m, width) to (..., m, any)."""

    prepare: Callable[[Model], Callable[[Array], Array]]
    takes_scores: bool = False  # rows of k scores, not of d features
    takes_shifted: bool = False  # `X - mean`, which a sparse matrix gives cheaply
    wide: bool = False  # computes in the widest float
    fills: bool = False  # takes NaN cells, whatever `missing` says

    def __call__(self, fit: Fit, X: Any) -> Any:
        model = fit.model
        imputes = fit.settings.missing == "impute" and not self.takes_scores
        holes = self.fills or imputes
        source = gate.as_source(X, holes=holes)
        self._require_matching(fit, source)
        run = partial(self._on_part, model, holes)
        flattens = len(source.shape) > 2 and model.mean.ndim == 1
        if not (flattens and isinstance(source, ArraySource)):
            return source.map_parts(run)
        result = run(source.flattened())
        return source.backend.xp.reshape(result, (*source.shape[:-1], result.shape[-1]))

    def _require_matching(self, fit: Fit, source: Table) -> None:
        shape, stack = source.shape, tuple(fit.model.mean.shape[:-1])
        gate.require_two_axes(shape)
        gate.require_same_place(source.backend, fit.backend)
        if self.takes_scores:
            k = fit.model.components.shape[-2]
            gate.require_width(shape[COLUMNS], k, "components")
        else:
            fit.require_matching(shape[COLUMNS], source.names)
        if stack and source.read_once:
            raise TypeError("A stack of models takes no Dask array. Compute it first.")
        if stack and shape[:-2] != stack:
            raise ValueError(
                f"X has shape {shape}, and this stack of models needs leading axes "
                f"{stack} before the rows and columns."
            )

    def _on_part(self, model: Model, holes: bool, part: Source) -> Array:
        backend, xp = part.backend, part.backend.xp
        result_type = part.dtype if part.dtype == model.mean.dtype else backend.wide
        dtype = products_for(part, backend.wide if self.wide else result_type)
        direct = self.takes_shifted and not holes

        def kernel(block: Block) -> Array:
            if direct:
                rows = block.shifted(mean)
            else:
                rows = fill(model, block.dense(dtype)) if holes else block.dense(dtype)
                rows = rows - mean if self.takes_shifted else rows
            return cast(function(rows), result_type)

        with plain_arithmetic(backend):
            model = model.astype(dtype)
            function, mean = self.prepare(model), model.mean[..., None, :]
            cut = Cut(ROWS, dtype, dense_width=mean.shape[COLUMNS])
            least = min(LEAST_ROWS, part.shape[ROWS] // 16)
            result = part.map(kernel, Cut(ROWS, dtype, least) if direct else cut)
            # A cell that is not finite shows in the result, which is the smaller array.
            finite = xp.isfinite(xp.sum(result))
            if (result.shape[-1] == 0 or fails(finite)) and 0 not in part.shape:
                column_sizes(part, holes=holes)
        return result


def matrix(fit: Fit, function: Callable[[Model], Array]) -> Array:
    """A d×d function of the model, computed in the widest float."""
    backend, model = fit.backend, fit.model
    require_square_fits(fit.width)
    with plain_arithmetic(backend):
        return cast(function(model.astype(backend.wide)), model.mean.dtype)


def _bound(function: Callable[[Model, Array], Array], **options: bool) -> RowMap:
    return RowMap(partial(partial, function), **options)


transform = _bound(Model.project, takes_shifted=True)
inverse_transform = _bound(Model.inverse_transform, takes_scores=True)
impute = _bound(lambda model, rows: compact(rows, rows.dtype), fills=True)
log_density = RowMap(lambda model: likelihood.Gaussian(model).log_density, wide=True)
hotelling_t2 = _bound(likelihood.hotelling_t2, wide=True)
q_residuals = _bound(likelihood.q_residuals, wide=True)
distances = _bound(likelihood.distances, wide=True)
