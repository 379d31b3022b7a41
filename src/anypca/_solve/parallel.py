"""Horn's parallel analysis: the variances that independent columns reach by chance."""

from __future__ import annotations

import math

from .._platform.backend import backend_of
from .._platform.host import chi, gaussian, linalg
from .._platform.standard import Array
from .arithmetic import ones_where, sum_down

PERCENTILE = 0.95
LARGEST_ORDER = 5000  # of the matrices, since at least 20 of them are solved

# Larger matrices vary less from draw to draw, so fewer draws do.
FEWEST_DRAWS, MOST_DRAWS, OPERATIONS = 20, 400, 1e10
CELLS_AT_ONCE = 2**21


def chance_variances(variances: Array, freedom: int, scaled: bool, seed: int) -> Array:
    """For Gaussian columns of these variances (1, d), largest first."""
    xp, d = backend_of(variances).xp, variances.shape[-1]
    order = min(freedom, d)
    draws = int(min(max(OPERATIONS / (d * order**2), FEWEST_DRAWS), MOST_DRAWS))
    group = max(CELLS_AT_ONCE // (order * d), 1)
    matrices = (
        _drawn(min(group, draws - start), variances, freedom, scaled, (seed, start))
        for start in range(0, draws, group)
    )
    values = xp.concat([linalg.eigvalsh(each) for each in matrices], axis=0)
    ranked = xp.sort(xp.sort(values, axis=1), axis=0)
    return xp.flip(ranked[math.ceil(PERCENTILE * (draws + 1)) - 1, :])


def are_clearly_unequal(variances: Array, freedom: int) -> bool:
    """Whether the largest is over twice the lower quartile, beyond sampling error."""
    xp = backend_of(variances).xp
    d = int(float(xp.sum(ones_where(variances > 0))))
    ranked = xp.sort(variances[0, :], axis=0)[-d:]
    # The largest of d Gaussians is about √(2 log d) deviations out, and the logarithm
    # of a variance has the deviation √(2 / freedom). Three more cover the quartile.
    by_chance = math.exp((math.sqrt(2 * math.log(d)) + 3) * math.sqrt(2 / freedom))
    return bool(ranked[-1] > 2 * by_chance * ranked[(d - 1) // 4])


def _drawn(
    count: int, variances: Array, freedom: int, scaled: bool, seed: tuple[int, int]
) -> Array:
    """Covariances of such columns, or their Gram matrices if those are smaller."""
    backend, d = backend_of(variances), variances.shape[-1]

    def sized(cells: Array, own: Array) -> Array:
        squares = sum_down(cells * cells) if scaled else float(freedom)
        return cells * backend.xp.sqrt(own / squares)

    if d <= freedom:  # Bartlett's triangle has the products of any number of rows.
        above = ones_where(backend.positions(d) < backend.positions(d).mT)
        lengths = chi(backend, [[[freedom - i for i in range(d)]]] * count, (*seed, 1))
        cells = gaussian(backend, (count, d, d), (*seed, 2)) * above
        cells = sized(cells + lengths * backend.identity(d), variances)
        return cells.mT @ cells
    grams, step = (
        backend.full((count, freedom, freedom), 0.0),
        max(CELLS_AT_ONCE // freedom, 1),
    )
    for start in range(0, d, step):
        own = variances[:, start : min(start + step, d)]
        cells = gaussian(backend, (count, freedom, own.shape[-1]), (*seed, start))
        cells = sized(cells, own)
        grams += cells @ cells.mT
    return grams
