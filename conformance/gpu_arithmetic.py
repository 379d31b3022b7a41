"""Float32 matrix products and `eigh` at the worst that a GPU gives, computed with numpy."""

import numpy as np

# A tensor core adds this many exact products at a time, and then truncates.
TERMS_AT_ONCE = 8
VALUES_IN_CACHE = 2**17


def tf32(x):
    """Round away the last 13 bits of a float32."""
    rounded = (x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(x), rounded.view(np.float32), x)


def product(left, right, on_tensor_cores=False):
    """`left @ right`, where each entry is added up in one accumulator, in order."""
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    m, n = left.shape[-2], right.shape[-1]
    count = int(np.prod(stack))
    left, right = (
        np.broadcast_to(x, stack + x.shape[-2:]).reshape(count, *x.shape[-2:])
        for x in (left, right)
    )
    result = np.zeros((count, m, n), np.float32)
    rows = max(VALUES_IN_CACHE // max(n, 1), 1)
    matrices = max(rows // max(m, 1), 1)
    add_up = _truncating if on_tensor_cores else _rounding
    with np.errstate(all="ignore"):
        for i in range(0, count, matrices):
            for j in range(0, m, rows):
                some = np.s_[i : i + matrices, j : j + rows]
                add_up(result[some], left[some], right[some[0]])
    return result.reshape(*stack, m, n)


def _rounding(total, left, right):
    left, right = np.ascontiguousarray(left.mT), np.ascontiguousarray(right)
    if total.shape[1:] == (1, 1):  # einsum would share a single sum among several accumulators.
        right = np.repeat(right, 2, axis=-1)
    total[...] = np.einsum("ski,skj->sij", left, right)[..., : total.shape[-1]]


def _truncating(total, left, right):
    left, right = (tf32(x).astype(float) for x in (left, right))
    wide = np.zeros(total.shape)
    for k in range(0, left.shape[-1], TERMS_AT_ONCE):
        wide += left[:, :, k : k + TERMS_AT_ONCE] @ right[:, k : k + TERMS_AT_ONCE]
        wide.view(np.int64)[...] &= -(2**29)  # This keeps the 24 bits of a float32.
    total[...] = wide


def spoil_eigenvectors(values, vectors):
    """Make the vectors of eigenvalues near 0 lose their orthogonality, in place, as cuSOLVER may.

    On an H100 that happened to a cluster of them beside larger ones, and to all of a tiny matrix's.
    """
    largest = abs(values).max(axis=-1, keepdims=True, initial=1)
    near_zero = abs(values) < 16 * np.finfo(values.dtype).eps * largest
    in_cluster = near_zero[..., 1:] & near_zero[..., :-1]
    vectors[..., 1:] += vectors[..., :-1] * in_cluster[..., None, :]
