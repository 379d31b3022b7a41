"""Choosing the directions that a stream's float32 products should treat apart.

A float32 product errs in every direction by a few ε of the columns' variance. Splitting
off the leading directions lowers that level, and a direction that is still too weak for
it gets products of its own. The choice affects only the time, since each batch is
checked.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._platform.backend import backend_of, cast, widen
from ..._platform.host import read_scalars
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..arithmetic import diagonal, indicator, safe_divide
from ..eigensolvers.eigenpairs import eigh
from ..methods import SPLIT_COUNTS, directions_to_split
from ..power_law import measured_power_law
from ..precision import ALLOWED_SHARE, FLOAT32_EPSILON, REPEATED_ERROR, SCATTERED_ERROR
from ..settings import Settings
from ..source import Source
from .moments import Moments
from .passes import rough_mean
from .sampling import leading_directions

# These are measured costs, in columns of the large product: of the split's passes over
# a block, and of each leading and each weak direction.
SPLIT_COST, LEADING_COST, WEAK_COST = 180, 6, 6
MARGIN = 1.5  # A needless direction costs little, and a failed check two passes.


class Directions(NamedTuple):
    """Eigenvectors of the rows' correlation matrix, from both ends of its spectrum."""

    deviations: Array  # (1, d)
    leading: Array  # These are orthonormal columns, (d, s). With none, there is no split.
    # Rows times this give their scores on the weak directions, (d, w). It holds float32
    # values, so that the scores are on exactly these axes.
    weak: Array
    weak_back: Array  # (w, d), with `weak_back @ weak` the identity.


def choose_directions(estimate: Moments, rows: int, most_columns: float) -> Directions | None:
    """Pick the cheapest directions for batches of this many rows.

    Returns None if they would add more than `most_columns` to the cost of the product.
    """
    if estimate.scatter is None or estimate.unit is not None:
        return None
    backend, d = backend_of(estimate.mean), estimate.width
    xp, deviations = backend.xp, backend.xp.sqrt(diagonal(estimate.scatter))
    correlations = safe_divide(safe_divide(estimate.scatter, deviations), deviations.mT)
    # A constant column has no rounding error, so it must not count as weak.
    correlations += backend.identity(d) * indicator(~(deviations > 0))
    values, vectors = eigh(correlations)
    if not (found := read_scalars(values.mT)):  # They are traced.
        return None

    # A batch's smallest variance falls short of the whole's (Marchenko and Pastur).
    shortfall = (1 - math.sqrt(d / rows)) ** 2
    cost, s, w = _cheapest(found, shortfall)
    if cost > most_columns:
        return None
    weak = widen(cast(safe_divide(vectors[d - w :, :], deviations).mT, xp.float32))
    back = weak.mT * deviations**2
    back = linalg.solve(back @ weak, back) if w else back
    # The copy lets go of the other vectors.
    return Directions(deviations, vectors[:s, :].mT * 1, weak, back)


def guess_directions(batch: Source, most_columns: float) -> Directions | None:
    """Split off a sample's strongest directions, if its spectrum calls for that and no more."""
    backend, (n, d), sample, fewest = batch.backend, batch.shape, batch.sample(), SPLIT_COUNTS[0]
    spectrum = measured_power_law(batch, Settings(None, scale=True))
    count = spectrum and directions_to_split(spectrum, None, n)
    if count not in (0, fewest) or most_columns < SPLIT_COST + LEADING_COST * fewest:
        return None
    origin = rough_mean(sample, batch.weight_sums(), None, batch.dtype)
    rows = leading_directions(sample.shifted(origin), fewest)
    deviations, none = rows.lengths / rows.rows.shape[0] ** 0.5, backend.full((d, 0), 0.0)
    return Directions(deviations, rows.axes, none, none.mT)


def _cheapest(values: list[float], shortfall: float) -> tuple[float, int, int]:
    """Return the least cost, and the numbers of leading and weak directions for it."""
    d = len(values)

    def count_weak(leading: int, multiple: float) -> int:
        error = MARGIN * multiple * FLOAT32_EPSILON * sum(values[leading:]) / d
        least = error / (ALLOWED_SHARE * shortfall)
        return sum(value < least for value in values[leading:])

    if count_weak(0, SCATTERED_ERROR + REPEATED_ERROR) == 0:
        return 0, 0, 0
    counts = {min(count, d // 2) for count in SPLIT_COUNTS}
    options = [(s, count_weak(s, SCATTERED_ERROR)) for s in counts]
    return min((SPLIT_COST + LEADING_COST * s + WEAK_COST * w, s, w) for s, w in options)
