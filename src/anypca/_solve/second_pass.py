"""Mending the few eigenpairs that float32 products left without their digits.

Projecting the rows on just those vectors, in float64, is a thin pass where the whole
matrix would be a full one. It gives their variances, and how far they are coupled to
the other pairs, which shows whether that is enough.
"""

from __future__ import annotations

from .._platform.backend import namespace
from .._platform.tracing import surely, value
from .arithmetic import divide, root, sum_across
from .dense import without_rounding
from .judge import have_their_digits
from .operators import Operator
from .pairs import Found, Pairs, eigh
from .precision import allowed_error
from .settings import Settings

# A thin pass takes 4 operations for each vector, and a full one 1 for each column.
MOST_SHARE = 1 / 5

# Coupling to a variance this many times larger is taken out, to second order. What that
# leaves is the error in the larger variance.
FAR_APART, ERROR_OF_OTHERS = 100.0, 1e-4


def remeasured(operator: Operator, found: Found, settings: Settings) -> Found | None:
    """None if it takes a full pass."""
    moments, (values, vectors) = operator.data.moments, found.pairs
    lasts = settings.keeps_moments(moments.mass.rows, moments.width)
    if lasts or moments.scatter is None or found.beyond is not None or values.ndim > 2:
        return None
    xp, flags = namespace(values), have_their_digits(operator, found.pairs, settings)
    sound, discarded_are_sound = flags[:-1, 0], flags[-1:, :]
    count = int(value(xp.count_nonzero(~sound), 0))
    if not (0 < count <= MOST_SHARE * operator.order and surely(discarded_are_sound)):
        return None
    order = xp.argsort(xp.astype(sound, xp.int8), axis=0, stable=True)
    weak, others = (
        Pairs(xp.take(values, each, axis=0), xp.take(vectors, each, axis=0))
        for each in (order[:count], order[count:])
    )

    image, inner = operator.projected(weak.vectors)
    coupling, gaps = image @ others.vectors.mT, xp.abs(others.values.mT - weak.values)
    far = others.values.mT > FAR_APART * xp.abs(weak.values)
    angles = divide(coupling, gaps)
    second_order = xp.where(far, angles, 0.0) @ coupling.mT
    shifts = xp.where(gaps > xp.abs(coupling), coupling * angles, xp.abs(coupling))
    neglected = sum_across(xp.where(far, ERROR_OF_OTHERS * shifts, shifts))

    largest, sizes = values[:1, :], xp.clip(weak.values, min=0.0)
    allowed = allowed_error(sizes, largest) / 4 + operator.rounding(weak.vectors) / 4
    residuals = root(sum_across(coupling * coupling))
    if not surely(
        (neglected <= allowed) & (residuals <= 5e-5 * sizes + 5e-7 * largest)
    ):
        return None
    new_values, rotation = eigh(inner - (second_order + second_order.mT) / 2)
    mended = Pairs(xp.clip(new_values, min=0.0), rotation @ weak.vectors)
    pairs = others.then(mended).sorted()
    return found._replace(
        pairs=without_rounding(operator, pairs, operator.precision.floor)
    )
