"""Starting Krylov from a sample's components, for very small k on tall data.

About four steps with a block of 8 then take the place of the whole covariance matrix.
A sample can miss a direction, so half of the block stays random.
"""

from __future__ import annotations

from ..._platform.backend import widen
from ..._platform.host import random_normal
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..._platform.tracing import known_true
from ..arithmetic import column_maxima, column_sums, row_maxima, safe_divide, safe_sqrt
from ..settings import Settings
from ..source import Source
from .eigenpairs import eigh

BLOCK, FROM_SAMPLE, MAX_STEPS = 8, 4, 7
SAMPLE_ROWS, POWER_STEPS = 2000, 4

# A pass with such a block costs as much as 100 columns of the covariance matrix, and
# there are five or six passes in all. The sample should cost less than one of them.
MIN_COLUMNS, MIN_ROWS = 640, 10 * SAMPLE_ROWS

# The last wanted variance must be this many times the block's last, or convergence
# takes more than four steps.
MIN_GAP = 2.5


def applies(source: Source, settings: Settings) -> bool:
    """Tell whether a warm start can be cheaper than the covariance matrix."""
    backend, (*stack, n, d), k = source.backend, source.shape, settings.n_components
    if stack or not (MIN_COLUMNS <= d <= n and n >= MIN_ROWS):
        return False
    few = isinstance(k, int) and 0 < k <= FROM_SAMPLE
    dense_slab = source.has_sample and source.density is None
    on_cpu = not (backend.is_gpu or backend.uses_jit)
    return few and dense_slab and on_cpu and settings.svd_solver in ("auto", "krylov")


def axes_of_sample(
    source: Source, settings: Settings, sqrt_feature_weights: Array | None
) -> Array | None:
    """Find a sample's leading components, as rows, by subspace iteration.

    Returns None if the sample's spectrum shows that Krylov would be slow.
    """
    backend, d, k = source.backend, source.shape[-1], settings.n_components
    xp, sample = backend.xp, source.sample(SAMPLE_ROWS)
    rows = sample.dense(source.dtype)
    if settings.center:
        rows = rows - column_sums(rows) / rows.shape[0]
    if sample.weights is not None:
        rows = rows * xp.astype(
            safe_sqrt(safe_divide(sample.weights, column_maxima(sample.weights))), rows.dtype
        )
    factors = widen(column_maxima(xp.abs(rows)))
    factors = (
        safe_sqrt(widen(column_sums(rows * rows)))
        if settings.scale
        else row_maxima(factors) + 0 * factors
    )
    if not known_true(xp.isfinite(factors)):
        return None
    factors = safe_divide(
        factors**0
        if sqrt_feature_weights is None
        else safe_divide(sqrt_feature_weights, row_maxima(sqrt_feature_weights)),
        factors,
    )

    axes = random_normal(backend, (d, 2 * BLOCK), settings.seed + 2)
    for _ in range(POWER_STEPS):
        basis, _ = linalg.qr(axes)
        scores = rows @ xp.astype(basis * factors.mT, rows.dtype)
        axes = widen(rows.mT @ scores) * factors.mT
    if not known_true(xp.isfinite(axes)):
        return None
    values, rotation = eigh(basis.mT @ axes)
    assert isinstance(k, int)
    if not known_true(values[k - 1, :] > MIN_GAP * values[BLOCK - 1, :]):
        return None
    return rotation[:FROM_SAMPLE, :] @ axes.mT
