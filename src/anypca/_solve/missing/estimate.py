"""From rows with holes to components."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..._platform.backend import cast, namespace, widen
from ..._platform.standard import Array
from ..arithmetic import divide, sum_across, sum_down
from ..pairs import Pairs, Tail, eigh
from ..route import LARGEST_ORDER
from ..settings import Settings
from ..solve import solve
from ..source import Block, Source, total
from ..spectrum import Spectrum, signed
from ..standardise import Standardised, standardise
from ..weights import Mass
from .factors import Factors, fit_factors
from .full import expected_moments
from .observed import Observed

SPARE_FACTORS, SPARE_AXES = 2, 8
NARROW = 64  # columns, up to which the whole covariance costs no more than factors


def of_filled(settings: Settings, n: int, d: int) -> Settings:
    """For the plain fit of the filled rows, with room for their axes to turn."""
    k = settings.n_components
    count = min(k + SPARE_AXES, n, d) if isinstance(k, int) else k
    return replace(settings, n_components=count, scale=False, missing="raise")


def estimate(
    source: Source,
    observed: Observed,
    settings: Settings,
    roots: Array | None,
    holding: Callable[[Array], Source],
) -> tuple[Standardised, Spectrum]:
    """`holding` makes a source of other cells, with the same weights."""
    k, n, d = settings.n_components, observed.mass.rows, source.shape[-1]
    p = min(k + SPARE_FACTORS, n, d) + 1 if isinstance(k, int) else d
    rows_suffice = settings.has_rows_for_any_count(n, d)
    if not isinstance(k, int) or (rows_suffice and (d <= NARROW or p * p > 4 * d)):
        moments = expected_moments(source, observed)
        if isinstance(k, str):  # A covariance has only the rows that hold both cells.
            pairs = max(observed.rows * observed.share_seen**2, d + 1.0) - 1
            fewer = moments._replace(mass=Mass(n, 1.0, pairs, pairs))
            count = solve(fewer, settings, roots)[1].axes.shape[-2]
            settings = replace(settings, n_components=count)
        return solve(moments, settings, roots)
    if d * p * p > LARGEST_ORDER**2:
        raise ValueError(
            f'missing="impute" holds d·(k + 3)² numbers, and d = {d:,} with k = {k:,} '
            f"is past the limit of {LARGEST_ORDER:,}². Ask for fewer components."
        )

    factors, complete = fit_factors(source, observed, p - 1, settings.seed)
    moments = observed.moments(source, complete.mean, complete.squares)
    data = standardise(moments, settings, roots)
    gain = observed.spread * data.factor  # from EM's columns to those of A
    offset = ((observed.mean - data.mean) - data.mean_low) * data.factor

    def filled(block: Block) -> Array:
        cells, seen, _ = observed.read(block)
        guesses = factors.scores(cells, seen)[0][:, :, 0] @ factors.loadings.mT
        return cast((cells + (1 - seen) * guesses) * gain + offset, source.dtype)

    rows = holding(source.map_parts(lambda part: part.map(filled, factors.cut())))
    plain, spectrum = solve(rows, of_filled(settings, n, d))
    del rows
    # That fit has applied the divisor's correction, which `factor` holds too.
    unit = plain.working_unit**2 / (1 + 1 / data.freedom)
    axes = widen(spectrum.axes)
    among, left = _left_in_holes(source, observed, factors, gain, axes)
    own = complete.own_variance * gain * gain
    identity = source.backend.identity(axes.shape[0])
    values, rotation = eigh(
        among + axes * own @ axes.mT + spectrum.variances * unit * identity
    )

    variances = plain.variances * unit + left + own
    tail = _grown(spectrum.tail, sum_across(variances) - sum_down(values))
    kept = Pairs(values, rotation @ axes).leading(k)
    return data._replace(variances=variances), Spectrum(
        kept.values,
        signed(kept.vectors, values),
        Tail.of(values[k:, :], tail),
        spectrum.solver,
    )


def _left_in_holes(
    source: Source, observed: Observed, factors: Factors, gain: Array, axes: Array
) -> tuple[Array, Array]:
    """The covariance that uncertain scores leave, among the axes and by column."""
    xp, (d, p), count = namespace(axes), factors.loadings.shape, axes.shape[0]
    loadings = factors.loadings * gain.mT
    along = xp.reshape(axes.mT[:, :, None] * loadings[:, None, :], (d, -1))

    def sums(block: Block) -> list[Array]:
        cells, seen, weights = observed.read(block)
        holes, covariances = (
            1 - seen,
            factors.scores(cells, seen)[1] * weights[:, :, None],
        )
        reach = xp.reshape(holes @ along, (-1, count, p))
        by_column = holes.mT @ xp.reshape(covariances, (-1, p * p))
        return [xp.sum(reach @ covariances @ reach.mT, axis=0), by_column]

    among, by_column = total(source, sums, factors.cut())
    left = (
        loadings[:, None, :] @ xp.reshape(by_column, (d, p, p)) @ loadings[:, :, None]
    )
    return among / observed.rows, left[:, :, 0].mT / observed.rows


def _grown(tail: Tail, total: Array) -> Tail:
    """A tail of the same shape with another total."""
    total = namespace(total).clip(total, min=0.0)
    return Tail(tail.variances * divide(total, tail.total), tail.counts, total)
