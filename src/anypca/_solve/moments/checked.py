"""Moments from float32 products that serve every later use, as a stream's must.

A fit checks only the variances that it reports. A stream's rows are gone by then, and
its moments may yet be merged, decayed, scaled or solved for more components. So while a
batch is in hand, the bound B on its rounding error is held to

    B ≤ 8e-5 S + (1.5 ε)² diag(S)

in every direction, where S is the batch's own scatter. Sums with positive weights and
any scaling of the columns keep that true. The second term is for nulls, and is far
below the storage rounding that decides what is one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..._platform.backend import backend_of, cast, namespace
from ..._platform.host import move
from ..._platform.linalg import is_positive_definite
from ..._platform.standard import Array
from ..._platform.tracing import known_true
from ..arithmetic import diagonal, indicator, safe_divide
from ..precision import ALLOWED_SHARE, DITHERED_SHARE, FLOAT32_EPSILON, PRODUCT_ERROR
from ..products import symmetric_product
from ..source import Source
from .directions import Directions
from .from_sums import in_range, is_near, moments_from_sums
from .magnitudes import column_magnitudes
from .moments import Moments, WeightSums
from .passes import rough_mean
from .request import MomentsRequest
from .sampling import RowSample
from .scatter import Sums, plain_sums
from .split import SplitSums, low_rank_split_sums, rebuilt

# The inequality is divided by the share of S that it allows.
NULL_FLOOR = (1.5 * FLOAT32_EPSILON) ** 2 / ALLOWED_SHARE
PER_SENSITIVITY = PRODUCT_ERROR / ALLOWED_SHARE


def checked_moments(
    slab: Source, request: MomentsRequest, directions: Directions
) -> Moments | None:
    """Measure float32 rows with float32 products. If those do not serve, return None.

    The rows are multiplied on their own device. The rest is done on the device of the
    directions, which must have float64.
    """
    slab, wide = slab.without_ignored_rows(), backend_of(directions.deviations)
    weight_sums = slab.weight_sums()
    if weight_sums.rows < slab.shape[-1]:
        return None
    widened = partial(move, backend=wide, dtype=wide.widest_float)
    sums, low_rank_bound = _sums(slab, request, weight_sums, directions, widened)
    moments, _ = moments_from_sums(sums, slab, weight_sums, None, request)

    sound = in_range(moments.magnitudes(), request.largest)
    if not known_true(sound):  # Only a column of zeros may have no size.
        sound = sound | (widened(column_magnitudes(slab)) == 0)
    if not known_true(sound & is_near(moments, sums.origin)):
        return None

    squares, sensitivity = moments.squares, moments.rounding_sensitivity
    # A constant column with no error passes, though its row of the scatter is 0.
    slack = NULL_FLOOR * squares + indicator(squares + sensitivity == 0)
    margin = wide.identity(moments.width) * (slack - PER_SENSITIVITY * sensitivity)
    assert moments.scatter is not None
    margin += moments.scatter
    if low_rank_bound is not None:
        left, right = low_rank_bound
        margin -= symmetric_product(left, right * (PER_SENSITIVITY / weight_sums.rows))
    if not is_positive_definite(margin):
        return None
    return moments._replace(rounding_sensitivity=0 * squares)


def _sums(
    slab: Source,
    request: MomentsRequest,
    weight_sums: WeightSums,
    directions: Directions,
    widened: Callable[[Array], Array],
) -> tuple[Sums, tuple[Array, Array] | None]:
    """Read the rows, and return their sums in float64.

    After a split the sensitivity is no longer diagonal. Its other part, aᵀb + bᵀa, is
    returned as the pair a, b.
    """
    backend, sample, hint = slab.backend, slab.sample(), request.hint(slab)
    origin = rough_mean(sample, weight_sums, None, slab.dtype)
    if directions.leading.shape[-1] == 0:
        plain = plain_sums(slab, hint, weight_sums, origin, None, scatter=True, dithers=True)
        return Sums._make(x if x is None else widened(x) for x in plain), None

    deviations, leading = (move(x, backend, backend.widest_float) for x in directions[:2])
    rows = safe_divide(cast(sample.shifted(origin), deviations.dtype), deviations)
    axes = directions.weak if directions.weak.shape[-1] else None
    split = low_rank_split_sums(
        slab, hint, weight_sums, origin, RowSample(rows, deviations, leading), axes
    )
    # Products with T are dithered, but without float64 T times itself is not.
    return _with_weak_scores(
        SplitSums._make(map(widened, split)),
        directions,
        weight_sums.rows,
        DITHERED_SHARE if backend.has_float64 else 1.0,
    )


def _with_weak_scores(
    split: SplitSums, directions: Directions, rows: int, share: float
) -> tuple[Sums, tuple[Array, Array]]:
    """Rebuild the sums, taking them along the weak directions from those scores.

    Each column of scores then has this `share` of its own squares as its sensitivity.
    """
    origin, first, second, sensitivity = rebuilt(split, rows)
    assert sensitivity is not None
    weak, weak_back, thin, back = directions.weak, directions.weak_back, split.thin, split.back
    # The thin matrix has a column of ones, the dither, and the leading and the weak scores.
    of_back, of_weak = slice(1, 1 + back.shape[0]), slice(1 + back.shape[0], None)
    of_leading = slice(2, of_back.stop)
    if weak.shape[-1]:
        first = first + (thin[:1, of_weak] - first @ weak) @ weak_back
        image = split.cross[of_weak, :] + thin[of_weak, of_back] @ back
        change = _change(directions, weak.mT @ second, image, thin[of_weak, of_weak])
        second += symmetric_product(weak_back, change)

    xp, of_scores = namespace(thin), share * diagonal(thin).mT
    leading = back[1:, :] - back[1:, :] @ weak @ weak_back  # The first row is the dither's.
    inner = backend_of(thin).identity(weak.shape[-1]) * of_scores[of_weak, :]
    change = _change(directions, weak.mT * sensitivity, inner @ weak_back, inner)
    left = xp.concat([leading, weak_back], axis=0)
    right = xp.concat([leading * of_scores[of_leading, :] / 2, change], axis=0)
    return Sums(origin, first, second, sensitivity), (left, right)


def _change(directions: Directions, old: Array, new: Array, inner: Array) -> Array:
    """Return the Δ that gives a symmetric M other values along the weak directions.

    With W for `weak`, `old` is WᵀM. In M + weak_backᵀ Δ + Δᵀ weak_back, it becomes
    `new` across the other directions, and WᵀMW becomes `inner`.
    """
    weak, difference = directions.weak, new - old
    within = (inner - old @ weak) / 2 - difference @ weak
    return difference + within @ directions.weak_back
