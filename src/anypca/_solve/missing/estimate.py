"""From rows with holes to components."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..._platform.backend import cast, namespace, widen
from ..._platform.standard import Array
from ..arithmetic import diagonal, divide, root, sum_across, sum_down
from ..pairs import Pairs, Tail, eigh
from ..route import LARGEST_ORDER
from ..settings import Settings
from ..solve import solve
from ..source import COLUMNS, ROWS, Block, Cut, Source, total
from ..spectrum import Spectrum, signed
from ..standardise import Standardised, standardise
from ..weights import Mass
from . import full
from .factors import FLOOR, Factors, Posterior, fit_factors
from .full import expected_moments
from .observed import Observed

SPARE_FACTORS, SPARE_AXES = 2, 8
# Up to so many columns and holes in a row, the whole covariance costs little.
NARROW, FEW_HOLES = 64, 12
# A variance within this factor of EM's floors is null.
ABOVE_FLOOR = 100


def of_filled(settings: Settings) -> Settings:
    """For the plain fit of the filled rows, which need be no more exact than EM."""
    return replace(
        settings,
        scale=False,
        missing="raise",
        tol=max(settings.tol, full.TOLERANCE),
        n_oversamples=max(settings.n_oversamples, 2 * SPARE_AXES),
    )


def estimate(
    source: Source,
    observed: Observed,
    settings: Settings,
    roots: Array | None,
    view: Callable[[Callable[[Source, int], Array]], Source],
) -> tuple[Standardised, Spectrum, float]:
    """`view` makes a source whose values a function computes from each part of this.

    The last result is the share of cells from which the tail is known.
    """
    k, n, d = settings.n_components, observed.mass.rows, source.shape[-1]
    p = min(k + SPARE_FACTORS, n, d) + 1 if isinstance(k, int) else d
    rows_suffice = settings.has_rows_for_any_count(n, d)
    holes = d * (1 - observed.share_seen)
    cheap = (d <= NARROW and holes <= FEW_HOLES) or p > max(holes, 2 * d**0.5)
    if not isinstance(k, int) or (rows_suffice and cheap):
        moments = expected_moments(source, observed)
        if isinstance(k, str):  # A covariance has only the rows that hold both cells.
            pairs = max(observed.rows * observed.share_seen**2, d + 1.0) - 1
            fewer = moments._replace(mass=Mass(n, 1.0, pairs, pairs))
            count = solve(fewer, settings, roots)[1].axes.shape[-2]
            settings = replace(settings, n_components=count)
        data, spectrum = solve(moments, settings, roots)
        return data, _without_floor(data, spectrum, full.FLOOR), 1.0
    if d * p * p > LARGEST_ORDER**2:
        raise ValueError(
            f'missing="impute" holds d·(k + 3)² numbers, and d = {d:,} with k = {k:,} '
            f"is past the limit of {LARGEST_ORDER:,}². Ask for fewer components."
        )

    factors = fit_factors(source, observed, p - 1, k, settings.seed)
    posterior, complete = factors.posterior(), factors.completed
    moments = observed.moments(source, complete.mean, complete.squares)
    data = standardise(moments, settings, roots)
    gain = observed.spread * data.factor  # from EM's columns to those of A
    offset = ((observed.mean - data.mean) - data.mean_low) * data.factor

    filler = _Filler(observed, posterior, factors.loadings, gain, offset, None)
    if source.gives_columns and (d > n or settings.svd_solver == "gram_eigh"):
        filler = filler._replace(all_scores=source.map(filler.scores, posterior.cut()))
    # The spare axes give the others room to turn, and need not have converged.
    plain, spectrum = solve(view(filler.fill), of_filled(settings), spare=SPARE_AXES)
    # That fit has applied the divisor's correction, which `factor` holds too.
    unit = plain.working_unit**2 / (1 + 1 / data.freedom)
    axes = widen(spectrum.axes)
    among, left = _left_in_holes(source, observed, factors, gain, axes)
    own = complete.own_variance * gain * gain
    identity = source.backend.identity(axes.shape[0])
    uncertain = among + axes * own @ axes.mT
    values, rotation = eigh(uncertain + spectrum.variances * unit * identity)

    data = data._replace(variances=plain.variances * unit + left + own)
    beyond = sum_across(left + own) - sum_across(diagonal(uncertain))
    rest = spectrum.tail.total * unit + root(beyond) ** 2 + sum_down(values[k:, :])
    tail, seen = Tail.of(spectrum.variances[k:, :], spectrum.tail), observed.share_seen
    tail = Tail(tail.variances * unit, tail.counts, rest * float(k < d))
    # The outlier limits need the tail as the complete sample would have had it.
    if factors.have_room():  # Only noise is left, and filling thinned it once.
        tail = tail._replace(variances=tail.variances / seen)
    else:
        tail, seen = _unthinned(tail, values[k:, :], seen), 1.0
    kept = Pairs(values, rotation @ axes).leading(k)
    found = Spectrum(kept.values, signed(kept.vectors, values), tail, spectrum.solver)
    return data, _without_floor(data, found, FLOOR), seen


class _Filler(NamedTuple):
    """Gives the standardised data with its expected values in place of NaN."""

    observed: Observed
    posterior: Posterior
    loadings: Array
    gain: Array
    offset: Array
    all_scores: Array | None  # The Gram route reads columns, which do not give them.

    def scores(self, block: Block) -> Array:
        cells, seen, _ = self.observed.read(block)
        return self.posterior.scores(cells, seen)[0][:, :, 0]

    def fill(self, part: Source, axis: int) -> Array:
        def filled(block: Block) -> Array:
            cells, seen, _ = self.observed.read(block)
            scores = self.all_scores
            if axis == ROWS or scores is None:
                scores = self.posterior.scores(cells, seen)[0][:, :, 0]
            cells = cells + (1 - seen) * (scores @ block.own(self.loadings.mT))
            return cast(
                cells * block.own(self.gain) + block.own(self.offset), part.dtype
            )

        by_columns = Cut(COLUMNS, self.gain.dtype, dense_width=part.shape[ROWS])
        return part.map(filled, self.posterior.cut() if axis == ROWS else by_columns)


def _unthinned(tail: Tail, spare: Array, seen: float) -> Tail:
    """Structure that no factor took up was thinned for each cell of a pair."""
    xp, taken = namespace(spare), spare[:SPARE_FACTORS, :]
    if (count := taken.shape[0]) == 0:
        return tail
    others, counts = tail.variances[count:, :], tail.counts[count:, :]
    total = root(tail.total - sum_down(taken)) ** 2
    level, mean = (divide(x, sum_down(counts)) for x in (total, counts.mT @ others))
    others = xp.minimum(root(level + (others - mean) / seen**2) ** 2, taken[-1:, :])
    others = others * divide(total, counts.mT @ others)
    return tail._replace(variances=xp.concat([taken, others], axis=0))


def _without_floor(data: Standardised, spectrum: Spectrum, floor: float) -> Spectrum:
    xp, squares = namespace(spectrum.axes), widen(spectrum.axes) ** 2
    least = ABOVE_FLOOR * floor * data.variances + data.rounding**2
    variances = xp.where(
        spectrum.variances > squares @ least.mT, spectrum.variances, 0.0
    )
    total = spectrum.tail.total
    total = xp.where(
        total > sum_across(least * xp.abs(1 - sum_down(squares))), total, 0.0
    )
    return spectrum._replace(
        variances=variances, tail=spectrum.tail._replace(total=total)
    )


def _left_in_holes(
    source: Source, observed: Observed, factors: Factors, gain: Array, axes: Array
) -> tuple[Array, Array]:
    """The covariance that uncertain scores leave, among the axes and by column."""
    xp, (d, p), count = namespace(axes), factors.loadings.shape, axes.shape[0]
    loadings, posterior = factors.loadings * gain.mT, factors.posterior()
    along = xp.reshape(axes.mT[:, :, None] * loadings[:, None, :], (d, -1))

    def sums(block: Block) -> list[Array]:
        cells, seen, weights = observed.read(block)
        holes = 1 - seen
        covariances = posterior.scores(cells, seen)[1] * weights[:, :, None]
        reach = xp.reshape(holes @ along, (-1, count, p))
        by_column = holes.mT @ xp.reshape(covariances, (-1, p * p))
        return [xp.sum(reach @ covariances @ reach.mT, axis=0), by_column]

    among, by_column = total(source, sums, posterior.cut())
    left = (
        loadings[:, None, :] @ xp.reshape(by_column, (d, p, p)) @ loadings[:, :, None]
    )
    return among / observed.rows, left[:, :, 0].mT / observed.rows
