"""Thin products on numpy, in panels that OpenBLAS multiplies where they lie.

BLAS first copies each operand into a layout of its own, which for a thin product takes as long as
the arithmetic. OpenBLAS skips that for small products. So the long axis is cut into panels, which
go through one call as a stack. Any other BLAS loses little by it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .threads import has_small_kernels, is_single_threaded

SMALL_PRODUCT = 10**6  # This is OpenBLAS's limit, in multiplications.
THIN = 32
LONGEST_SUM = 512  # A large product adds no more terms in a row, and the error bounds rely on it.
# A square is taken in runs of so many rows, and up to these widths for floats of 4 and 8 bytes.
RUN, WIDEST = 128, {4: 128, 8: 240}
WIDEST_BESIDE_THREADS = 100  # Beyond this, BLAS's own threads would help syrk.


def product(left: Any, right: Any) -> Any:
    """Return `left @ right`."""
    # A small product gets no threads from BLAS, so this pays only on threads of our own.
    is_numpy = type(left) is type(right) is np.ndarray
    if not is_numpy or (left.size + right.size) * THIN <= SMALL_PRODUCT:
        return left @ right
    if not (is_single_threaded() and left.ndim == right.ndim > 1):
        return left @ right
    (m, inner), n = left.shape[-2:], right.shape[-1]
    if not 1 < min(m, n) <= THIN or m * inner * n <= SMALL_PRODUCT:
        return left @ right
    if n > m:
        return product(right.mT, left.mT).mT
    cuts_sums = inner > min(m, LONGEST_SUM)
    step = SMALL_PRODUCT // (n * (m if cuts_sums else inner)) // 16 * 16
    if step < 32 or left.shape[:-2] != right.shape[:-2]:
        return left @ right
    stack, right = left.shape[:-2], np.ascontiguousarray(right)
    if cuts_sums:
        step = min(step, LONGEST_SUM)
        stop = inner // step * step
        panels = left[..., :stop].reshape(*stack, m, -1, step).swapaxes(-2, -3)
        total = (panels @ right[..., :stop, :].reshape(*stack, -1, step, n)).sum(axis=-3)
        return total + left[..., stop:] @ right[..., stop:, :] if stop < inner else total
    result, stop = np.empty((*stack, m, n), np.result_type(left, right)), m // step * step
    panels, out = (x[..., :stop, :].reshape(*stack, -1, step, x.shape[-1]) for x in (left, result))
    np.matmul(panels, right[..., None, :, :], out=out)
    np.matmul(left[..., stop:, :], right, out=result[..., stop:, :])
    return result


def suits_strips(rows: Any) -> bool:
    """Tell whether `square` is the quicker way. It loses a fifth without those kernels."""
    if type(rows) is not np.ndarray or rows.shape[-2] < 2 * RUN:
        return False
    widest = WIDEST[rows.itemsize] if is_single_threaded() else WIDEST_BESIDE_THREADS
    return THIN < rows.shape[-1] <= widest and has_small_kernels()


def square(rows: Any) -> Any:
    """Return `rows.mT @ rows` from strips of its upper triangle, up to twice as fast as syrk."""
    *stack, height, d = rows.shape
    stop, result = height // RUN * RUN, np.empty((*stack, d, d), rows.dtype)
    runs = rows[..., :stop, :].reshape(*stack, -1, RUN, d)
    for start in range(0, d, THIN):
        # One more column keeps numpy from passing the last strip, which is square, to syrk.
        strip, rest = slice(start, start + THIN), slice(max(start - 1, 0), d)
        sums = (runs[..., strip].mT @ runs[..., rest]).sum(axis=-3)
        result[..., strip, rest], result[..., rest, strip] = sums, sums.mT
    return result + rows[..., stop:, :].mT @ rows[..., stop:, :] if stop < height else result
