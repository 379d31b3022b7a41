"""For very few components of tall data, starting Krylov from a sample's own.

Four passes with a block of 8 then do the work of the whole covariance matrix. A sample
can miss a direction, so half of the block stays random.
"""

from __future__ import annotations

from .._platform.backend import widen
from .._platform.host import gaussian, linalg
from .._platform.standard import Array
from .._platform.tracing import surely
from .arithmetic import divide, max_across, max_down, root, sum_down
from .pairs import eigh
from .settings import Settings
from .source import Source

BLOCK, FROM_SAMPLE, MOST_STEPS = 8, 4, 7
SAMPLE_ROWS, POWER_STEPS = 2000, 4

# A pass with such a block costs as much as 100 columns of the covariance matrix, and
# there are five or six. The sample should cost less than one.
LEAST_COLUMNS, LEAST_ROWS = 640, 10 * SAMPLE_ROWS

# Of the last wanted variance over the block's last. With less, four steps are too few.
LEAST_GAP = 2.5


def applies(source: Source, settings: Settings) -> bool:
    backend, (*stack, n, d), k = source.backend, source.shape, settings.n_components
    if stack or not (LEAST_COLUMNS <= d <= n and n >= LEAST_ROWS):
        return False
    few = isinstance(k, int) and 0 < k <= FROM_SAMPLE
    dense_part = source.has_sample and source.density is None
    on_cpu = not (backend.accelerated or backend.compiles)
    return few and dense_part and on_cpu and settings.svd_solver in ("auto", "krylov")


def axes_of_sample(
    source: Source, settings: Settings, roots: Array | None
) -> Array | None:
    """As rows. None if the sample shows that Krylov would be slow."""
    backend, d, k = source.backend, source.shape[-1], settings.n_components
    xp, sample = backend.xp, source.sample(SAMPLE_ROWS)
    rows = sample.dense(source.dtype)
    if settings.center:
        rows = rows - sum_down(rows) / rows.shape[0]
    if sample.weights is not None:
        rows = rows * xp.astype(
            root(divide(sample.weights, max_down(sample.weights))), rows.dtype
        )
    factors = widen(max_down(xp.abs(rows)))
    factors = (
        root(widen(sum_down(rows * rows)))
        if settings.scale
        else max_across(factors) + 0 * factors
    )
    if not surely(xp.isfinite(factors)):
        return None
    factors = divide(
        factors**0 if roots is None else divide(roots, max_across(roots)), factors
    )

    axes = gaussian(backend, (d, 2 * BLOCK), settings.seed + 2)
    for _ in range(POWER_STEPS):
        basis, _ = linalg.qr(axes)
        scores = rows @ xp.astype(basis * factors.mT, rows.dtype)
        axes = widen(rows.mT @ scores) * factors.mT
    if not surely(xp.isfinite(axes)):
        return None
    values, rotation = eigh(basis.mT @ axes)
    assert isinstance(k, int)
    if not surely(values[k - 1, :] > LEAST_GAP * values[BLOCK - 1, :]):
        return None
    return rotation[:FROM_SAMPLE, :] @ axes.mT
