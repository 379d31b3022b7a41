"""A thin second pass, for the few eigenpairs that float32 products left inaccurate.

The rows are projected on just those vectors, which is much cheaper than the whole
matrix. That gives their variances (Rayleigh-Ritz), and their coupling to the other
pairs, which shows whether this is enough. The scores are small, so float32 keeps their
digits, and it is tried first.
"""

from __future__ import annotations

from dataclasses import replace

from ..._platform.backend import backend_of, namespace
from ..._platform.standard import Array
from ..._platform.tracing import known_true, read_scalar
from ..arithmetic import diagonal, row_sums, safe_divide, safe_sqrt
from ..operators.base import Operator
from ..operators.covariance import Covariance
from ..precision import FLOAT32_EPSILON, PRODUCT_ERROR, allowed_error
from ..rank import is_reported
from ..settings import Settings
from .accuracy import are_accurate
from .contract import SolverResult
from .dense import refine, zero_null_variances
from .eigenpairs import Eigenpairs, eigh

# A pass for some pairs takes 4 operations for each pair, and a full pass 1 for each
# column. So it pays only up to this share of the pairs.
MAX_REMEASURED_SHARE = 1 / 5

# The coupling to a variance this many times larger is removed by second-order
# perturbation theory. What remains comes from that variance's own relative error.
FAR_APART, ERROR_OF_OTHERS = 100.0, 1e-4

# A first-order turn by this angle leaves vectors orthogonal to a tenth of the promise.
MAX_TURN = 1e-3

# Each float32 addition errs by 0.21 ε of its sum, as a root mean square. So 512 in a
# row add this share of the partial sums' variance to that of a score.
SCORE_NOISE = 512 * (0.21 * FLOAT32_EPSILON) ** 2
# A variance that is not null must be this many times that bound. Its σ then errs by at
# most a thirtieth of the promise.
ABOVE_NOISE = 100.0


def remeasure_weak_pairs(
    operator: Operator, result: SolverResult, settings: Settings
) -> SolverResult | None:
    """Repair the inaccurate pairs. If a thin pass cannot, return None."""
    moments, (values, vectors) = operator.data.moments, result.pairs
    keeps_moments = settings.keeps_moments(moments.weight_sums.most_rows, moments.width)
    explicit = isinstance(operator, Covariance) and operator.explicit
    if keeps_moments or not explicit or values.ndim > 2:
        return None
    assert isinstance(operator, Covariance)
    xp = namespace(values)
    flags = are_accurate(operator, result.pairs, settings)
    accurate, discarded_are_accurate = flags[:-1, 0], flags[-1:, :]
    # Columns in tiny units pass the test of rounding, and may still be too faint for `eigh`.
    refine_below, backend = operator.precision.refine_below, backend_of(values)
    is_possible = backend.index_column(operator.order) < operator.data.rank
    is_faint = is_possible & is_reported(values, settings) & (values < refine_below * values[:1, :])
    accurate = accurate & ~is_faint[:, 0]
    count = int(read_scalar(xp.count_nonzero(~accurate), 0))
    if not (
        0 < count <= MAX_REMEASURED_SHARE * operator.order and known_true(discarded_are_accurate)
    ):
        return None
    order = xp.argsort(xp.astype(accurate, xp.int8), axis=0, stable=True)
    weak, others = (
        Eigenpairs(xp.take(values, each, axis=0), xp.take(vectors, each, axis=0))
        for each in (order[:count], order[count:])
    )

    for dtype in (xp.float32, xp.float64):
        image, inner = operator.projected(weak.vectors, dtype)
        coupling = image @ others.vectors.mT
        angles, tell_enough = _angles(operator, weak, others, coupling, values[:1, :])
        if not tell_enough:
            return None
        second_order = angles @ coupling.mT
        new_values, rotation = eigh(inner - (second_order + second_order.mT) / 2)
        # Turning both sets makes the others span the rows, if the weak ones are null.
        turned = weak.vectors - angles @ others.vectors
        new = Eigenpairs(xp.clip(new_values, min=0.0), rotation @ turned)
        sensitivity = (rotation * rotation) @ diagonal(inner).mT
        if dtype == xp.float64 or _float32_served(operator, new, sensitivity, values[:1, :]):
            break
    others = others._replace(vectors=others.vectors + angles.mT @ weak.vectors)
    pairs = zero_null_variances(
        operator, others.followed_by(new).sorted(), operator.precision.floor
    )
    # The weak pairs may themselves lie too far apart for one `eigh`.
    is_resolved = (pairs.values > refine_below * new.values[:1, :]) | (pairs.values == 0)
    result = replace(result, pairs=pairs)
    return result if known_true(is_resolved) else refine(operator, result, settings)


def _angles(
    operator: Operator, weak: Eigenpairs, others: Eigenpairs, coupling: Array, largest: Array
) -> tuple[Array, bool]:
    """Return how far each weak vector leans toward the far larger ones, and if that is all.

    The rounding of a float32 pass shows as more coupling, and so is checked too.
    """
    xp = namespace(coupling)
    gaps = xp.abs(others.values.mT - weak.values)
    far = others.values.mT > FAR_APART * xp.abs(weak.values)
    angles = safe_divide(coupling, gaps)
    shifts = xp.where(gaps > xp.abs(coupling), coupling * angles, xp.abs(coupling))
    neglected = row_sums(xp.where(far, ERROR_OF_OTHERS * shifts, shifts))

    sizes = xp.clip(weak.values, min=0.0)
    allowed = (allowed_error(sizes, largest) + operator.rounding_along(weak.vectors)) / 4
    residuals = safe_sqrt(row_sums(coupling * coupling))
    turns = xp.where(far, angles, 0.0)
    slight = row_sums(turns * turns) < MAX_TURN**2
    close = residuals <= 5e-5 * sizes + 5e-7 * largest
    return turns, known_true((neglected <= allowed) & close & slight)


def _float32_served(
    operator: Operator, pairs: Eigenpairs, sensitivity: Array, largest: Array
) -> bool:
    """Tell whether each variance is clearly null, or clear of this pass's rounding."""
    (values, vectors), xp = pairs, namespace(largest)
    products = PRODUCT_ERROR * sensitivity
    # No part of a score varies more than this, or than the first component.
    partial_sums = (xp.abs(vectors) @ xp.sqrt(operator.diagonal()).mT) ** 2
    scores = SCORE_NOISE * xp.minimum(partial_sums, largest)
    # The scores' noise only adds variance, so it cannot make a null of what is none.
    null = values + products <= operator.rounding_along(vectors)
    clear = (products <= allowed_error(values, largest) / 2) & (values > ABOVE_NOISE * scores)
    return known_true(null | clear)
