"""Running a fitted model over new rows, a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._platform.ambient import plain_arithmetic
from .._platform.backend import cast, namespace
from .._platform.standard import Array
from .._platform.tracing import fails
from .._solve.measure import column_sizes
from .._solve.precision import products_for
from .._solve.route import require_square_fits
from .._solve.source import COLUMNS, ROWS, Block, Cut, Source
from .._sources import gate
from .._sources.arrays import LEAST_ROWS, ArraySource
from .._sources.frames import require_scores_in_order
from .._sources.table import Table
from . import likelihood, outliers
from .fit import Fit
from .holes import Seen, with_holes
from .limits import Laws, checked_level
from .model import Model


class RowMap(NamedTuple):
    """A function of a model and rows, (..., m, width) to (..., m, any)."""

    prepare: Callable[[Model, bool], Callable[[Array], Array]]  # told if holes may come
    takes_scores: bool = False  # rows of k scores, not of d features
    takes_shifted: bool = False  # `X - mean`, which a sparse matrix gives cheaply
    wide: bool = False  # computes in the widest float
    fills: bool = False  # takes NaN cells, whatever `missing` says
    checked: int | None = None  # only so many columns of the result must be finite

    def __call__(self, fit: Fit, X: Any, /) -> Any:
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
            require_scores_in_order(source.names)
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
        dtype = products_for(part, backend.wide if self.wide or holes else result_type)
        direct = self.takes_shifted and not holes

        def kernel(block: Block) -> Array:
            rows = block.shifted(mean) if direct else block.dense(dtype)
            return cast(function(rows), result_type)

        with plain_arithmetic(backend):
            model = model.astype(dtype)
            function, mean = self.prepare(model, holes), model.mean[..., None, :]
            cut = Cut(ROWS, dtype, dense_width=mean.shape[COLUMNS])
            least = min(LEAST_ROWS, part.shape[ROWS] // 16)
            result = part.map(kernel, Cut(ROWS, dtype, least) if direct else cut)
            # A cell that is not finite shows in the result, which is the smaller array.
            finite = xp.isfinite(xp.sum(result[..., : self.checked]))
            if (result.shape[-1] == 0 or fails(finite)) and 0 not in part.shape:
                column_sizes(part, holes=holes)
        return result


def matrix(fit: Fit, function: Callable[[Model], Array]) -> Array:
    """A d×d function of the model, computed in the widest float."""
    backend, model = fit.backend, fit.model
    require_square_fits(fit.width)
    with plain_arithmetic(backend):
        return cast(function(model.astype(backend.wide)), model.mean.dtype)


def _filling(model: Model, holes: bool) -> Callable[[Array], Array]:
    return with_holes(
        lambda X: namespace(X).astype(X, X.dtype, copy=True), model, Seen.filled
    )


def _projecting(model: Model, holes: bool) -> Callable[[Array], Array]:
    if not holes:
        return model.project
    fill = _filling(model, holes)
    return lambda X: model.project(fill(X) - model.mean[..., None, :])


def _scoring(model: Model, holes: bool) -> Callable[[Array], Array]:
    complete = likelihood.Gaussian(model).log_density
    return with_holes(complete, model, Seen.log_density) if holes else complete


def _t2(model: Model, holes: bool) -> Callable[[Array], Array]:
    complete = partial(likelihood.hotelling_t2, model)
    return (
        with_holes(complete, model, lambda s: s.distances().t2) if holes else complete
    )


def _q(model: Model, holes: bool) -> Callable[[Array], Array]:
    def of_seen(seen: Seen) -> Array:
        return seen.distances().q * seen.unit * seen.unit

    complete = partial(likelihood.q_residuals, model)
    return with_holes(complete, model, of_seen) if holes else complete


def against_limits(fit: Fit, X: Any, alpha: float, *, pvalues: bool = False) -> Any:
    """The columns of `outliers.against_limits`."""
    prepare = partial(
        outliers.against_limits, Laws.of(fit.model), checked_level(alpha), pvalues
    )
    return RowMap(prepare, wide=True, checked=2)(fit, X)


transform = RowMap(_projecting, takes_shifted=True)
inverse_transform = RowMap(lambda model, _: model.inverse_transform, takes_scores=True)
impute = RowMap(_filling, fills=True)
log_density = RowMap(_scoring, wide=True)
hotelling_t2 = RowMap(_t2, wide=True)
q_residuals = RowMap(_q, wide=True)
