"""Thin products on numpy, in panels that OpenBLAS multiplies where they lie.

BLAS first copies each operand into a layout of its own, which for a thin product takes as long as
the arithmetic. OpenBLAS skips that for small products. So the long axis is cut into panels, which
go through one call as a stack. Any other BLAS loses little by it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .threads import is_single_threaded

SMALL_PRODUCT = 10**6  # This is OpenBLAS's limit, in multiplications.
THIN = 32
LONGEST_SUM = 512  # A large product adds no more terms in a row, and the error bounds rely on it.


def product(left: Any, right: Any) -> Any:
    """Return `left @ right`."""
    # A small product gets no threads from BLAS, so this pays only on threads of our own.
    is_numpy = type(left) is type(right) is np.ndarray
    if not (is_single_threaded() and is_numpy and left.ndim == right.ndim > 1):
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
