"""From rows with missing values to components."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from typing import NamedTuple

from ..._platform.backend import cast, namespace, widen
from ..._platform.standard import Array
from ..._solve.arithmetic import (
    column_maxima,
    column_sums,
    diagonal,
    row_sums,
    safe_divide,
    safe_sqrt,
)
from ..._solve.eigensolvers.eigenpairs import Eigenpairs, eigh
from ..._solve.eigensolvers.tail import Tail
from ..._solve.moments.moments import WeightSums
from ..._solve.moments.standardise import Standardised, standardise
from ..._solve.settings import Settings
from ..._solve.size_limits import MAX_ORDER
from ..._solve.solve import solve
from ..._solve.source import COLUMNS, ROWS, Block, BlockHint, Source, sum_over_blocks
from ..._solve.spectrum import Spectrum, fix_signs
from . import full, has_rows_for_any_count
from .factors import FLOOR, Factors, Posterior, fit_factors
from .full import expected_moments
from .observed import ObservedColumns

SPARE_FACTORS, SPARE_AXES = 2, 8
# Up to this many columns, and this many missing values in a row, the whole covariance
# is cheap to estimate.
NARROW, FEW_MISSING = 64, 12
# A variance within this factor of the floor that EM puts under it is null.
ABOVE_FLOOR = 100


def settings_for_filled_data(settings: Settings) -> Settings:
    """Adapt the settings to the filled rows, which need be no more exact than EM is."""
    of_the_solver = Settings(**{x.name: getattr(settings, x.name) for x in fields(Settings)})
    return replace(
        of_the_solver,
        scale=False,
        tol=max(settings.tol, full.TOLERANCE),
        n_oversamples=max(settings.n_oversamples, 2 * SPARE_AXES),
    )


def estimate(
    source: Source,
    columns: ObservedColumns,
    settings: Settings,
    sqrt_feature_weights: Array | None,
    view: Callable[[Callable[[Source, int], Array]], Source],
) -> tuple[Standardised, Spectrum, float]:
    """Estimate the standardisation and the spectrum of the complete data.

    Where it is cheap or needed, EM estimates the whole covariance. Otherwise it fits a
    factor model, which fills the rows for an ordinary `solve`, and the conditional
    covariance of the filled values is added afterwards.

    `view` makes a source whose values a function computes from each slab of this one.
    The last result is the fraction of values that the tail was estimated from.
    """
    k, n, d = settings.n_components, columns.weight_sums.rows, source.shape[-1]
    p = min(k + SPARE_FACTORS, n, d) + 1 if isinstance(k, int) else d
    rows_suffice = has_rows_for_any_count(n, d)
    missing_per_row = d * (1 - columns.observed_fraction)
    cheap = (d <= NARROW and missing_per_row <= FEW_MISSING) or p > max(missing_per_row, 2 * d**0.5)
    if not isinstance(k, int) or (rows_suffice and cheap):
        moments = expected_moments(source, columns)
        # Rules such as "mle" depend on n. Each covariance rests only on the rows in
        # which both of its columns are observed, so they are given that smaller number.
        if isinstance(k, str):
            pairs = float(columns.weight_sums.kish_size) * columns.observed_fraction**2
            pairs = max(pairs, d + 1.0) - 1
            fewer = moments._replace(weight_sums=WeightSums(n, 1.0, pairs, pairs))
            count = solve(fewer, settings, sqrt_feature_weights).spectrum.axes.shape[-2]
            settings = replace(settings, n_components=count)
        data, spectrum = solve(moments, settings, sqrt_feature_weights).on_device()
        return data, _without_floor(data, spectrum, full.FLOOR), 1.0
    if d * p * p > MAX_ORDER**2:
        raise ValueError(
            f'missing="impute" holds d·(k + 3)² numbers, and d = {d:,} with k = {k:,} '
            f"is past the limit of {MAX_ORDER:,}². Ask for fewer components."
        )

    factors = fit_factors(source, columns, p - 1, k, settings.seed)
    posterior, complete = factors.posterior(), factors.completed
    moments = columns.moments(source, complete.mean, complete.squares)
    data = standardise(moments, settings, sqrt_feature_weights)
    # This converts the columns of EM to those of A.
    gain = columns.spread * data.factor
    offset = ((columns.mean - data.mean) - data.mean_low) * data.factor

    filler = _Filler(columns, posterior, factors.loadings, gain, offset, None)
    if source.has_whole_columns and (d > n or settings.svd_solver == "gram_eigh"):
        filler = filler._replace(all_scores=source.map(filler.scores, posterior.hint()))
    # The spare axes let the kept ones rotate when the conditional covariance is added.
    # They need not have converged.
    filled = solve(view(filler.fill), settings_for_filled_data(settings), spare=SPARE_AXES)
    plain, spectrum = filled.on_device()
    # That fit has applied Bessel's correction, which `factor` holds too.
    unit = plain.working_unit**2 / (1 + 1 / data.dof)
    axes = widen(spectrum.axes)
    among, left = _conditional_covariance(source, columns, factors, gain, axes)
    own = complete.own_variance * gain * gain
    identity = source.backend.identity(axes.shape[0])
    uncertain = among + axes * own @ axes.mT
    values, rotation = eigh(uncertain + spectrum.variances * unit * identity)

    data = data._replace(variances=plain.variances * unit + left + own)
    beyond = row_sums(left + own) - row_sums(diagonal(uncertain))
    rest = spectrum.tail.total * unit + safe_sqrt(beyond) ** 2 + column_sums(values[k:, :])
    tail = Tail.of(spectrum.variances[k:, :], spectrum.tail)
    observed_fraction = columns.observed_fraction
    tail = Tail(tail.variances * unit, tail.counts, rest * float(k < d))
    # The outlier limits need the tail as the complete sample would have had it.
    # Imputation shrinks the noise variances by the observed fraction; undo that.
    if factors.has_spare_factor():
        tail = tail._replace(variances=tail.variances / observed_fraction)
    else:
        tail = _undo_shrinkage(tail, values[k:, :], observed_fraction)
        observed_fraction = 1.0
    kept = Eigenpairs(values, rotation @ axes).leading(k)
    found = Spectrum(kept.values, fix_signs(values, kept.vectors)[0], tail, spectrum.solver, 0.0)
    return data, _without_floor(data, found, FLOOR), observed_fraction


class _Filler(NamedTuple):
    """Gives the standardised data, with conditional means in place of NaN."""

    columns: ObservedColumns
    posterior: Posterior
    loadings: Array
    gain: Array
    offset: Array
    # The Gram route reads blocks of columns, from which no scores can be computed, so
    # it needs those of all rows in advance.
    all_scores: Array | None

    def scores(self, block: Block) -> Array:
        values, observed, _ = self.columns.read(block)
        return self.posterior.scores(values, observed)[0][:, :, 0]

    def fill(self, slab: Source, axis: int) -> Array:
        def filled(block: Block) -> Array:
            values, observed, _ = self.columns.read(block)
            scores = self.all_scores
            if axis == ROWS or scores is None:
                scores = self.posterior.scores(values, observed)[0][:, :, 0]
            values = values + (1 - observed) * (scores @ block.own_columns(self.loadings.mT))
            return cast(
                values * block.own_columns(self.gain) + block.own_columns(self.offset), slab.dtype
            )

        by_columns = BlockHint(COLUMNS, self.gain.dtype, dense_width=slab.shape[ROWS])
        return slab.map(filled, self.posterior.hint() if axis == ROWS else by_columns)


def _undo_shrinkage(tail: Tail, spare: Array, observed_fraction: float) -> Tail:
    """Restore the tail where it holds structure that no factor took up.

    Imputation shrinks such covariances by the observed fraction, once for each value of
    a pair. The deviations from the tail's mean are scaled back up, and its sum is kept.
    """
    xp, taken = namespace(spare), spare[:SPARE_FACTORS, :]
    if (count := taken.shape[0]) == 0:
        return tail
    others, counts = tail.variances[count:, :], tail.counts[count:, :]
    total = safe_sqrt(tail.total - column_sums(taken)) ** 2
    level, mean = (safe_divide(x, column_sums(counts)) for x in (total, counts.mT @ others))
    others = xp.minimum(
        safe_sqrt(level + (others - mean) / observed_fraction**2) ** 2, taken[-1:, :]
    )
    others = others * safe_divide(total, counts.mT @ others)
    return tail._replace(variances=xp.concat([taken, others], axis=0))


def _without_floor(data: Standardised, spectrum: Spectrum, floor: float) -> Spectrum:
    """Zero the variances that come only from EM's floor, or from rounding."""
    xp, squares = namespace(spectrum.axes), widen(spectrum.axes) ** 2
    least = ABOVE_FLOOR * floor * data.variances + data.rounding**2
    found = xp.concat([spectrum.variances, spectrum.tail.total], axis=0)
    floors = xp.concat([squares, xp.abs(1 - column_sums(squares))], axis=0) @ least.mT
    kept = xp.where(found > floors, found, 0.0)
    # The nulls are usually far below their floors, and the rows as near the span.
    used = xp.clip(column_maxima(safe_divide(found - kept, floors)), min=1 / ABOVE_FLOOR)
    return spectrum._replace(
        variances=kept[:-1, :],
        tail=spectrum.tail._replace(total=kept[-1:, :]),
        null_share=spectrum.null_share + xp.sqrt(used * ABOVE_FLOOR * floor),
    )


def _conditional_covariance(
    source: Source, columns: ObservedColumns, factors: Factors, gain: Array, axes: Array
) -> tuple[Array, Array]:
    """Average the covariance that uncertain scores give the missing values.

    Returns its projection on the axes, and its diagonal.
    """
    xp, (d, p), count = namespace(axes), factors.loadings.shape, axes.shape[0]
    loadings, posterior = factors.loadings * gain.mT, factors.posterior()
    along = xp.reshape(axes.mT[:, :, None] * loadings[:, None, :], (d, -1))

    def sums(block: Block) -> list[Array]:
        values, observed, weights = columns.read(block)
        covariances = posterior.scores(values, observed)[1] * weights[:, :, None]
        del values  # It is as large as the mask below.
        missing = 1 - observed
        reach = xp.reshape(missing @ along, (-1, count, p))
        by_column = missing.mT @ xp.reshape(covariances, (-1, p * p))
        return [xp.sum(reach @ covariances @ reach.mT, axis=0), by_column]

    among, by_column = sum_over_blocks(source, sums, posterior.hint())
    left = loadings[:, None, :] @ xp.reshape(by_column, (d, p, p)) @ loadings[:, :, None]
    return among / columns.rows, left[:, :, 0].mT / columns.rows
