"""Matrix products that keep float32's digits, however a device adds and rounds.

The error of a float32 sum grows with its length, and TF32 rounds the operands too. The
solver's error bounds are for IEEE operands and sums of at most 512 terms in a row,
which is how a CPU's BLAS works. The products here hold every other device to that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from .._platform import panels
from .._platform.backend import HOST, backend_of, cast, namespace, widen
from .._platform.device import FLOAT32_BITS, TF32_BITS, operand_bits
from .._platform.standard import Array, DType
from .._platform.tracing import stop_gradient
from .arithmetic import column_sums

# Sums over rows run over at most LONG_RUN of them, and those partial sums are added in
# float64. BLAS cuts such a run into parts of at most SHORT_RUN, unless the result is
# thin: some libraries were measured to add up to 4,096 terms in a row for one
# vector, and up to 1,024 for fewer than THIN.
LONG_RUN, SHORT_RUN, THIN = 4096, 512, 64

# Where the library has no syrk, a symmetric product is taken in panels of at least this width. With
# p of them, it takes (1 + 1 / p) / 2 of the work. A further panel costs a GPU about 5e9 operations'
# time in launches, so the best p there is near the root of n d² over that.
PANEL, MAX_PANELS, GPU_PANEL_COST = 192, 12, 5e9
# OpenBLAS's threaded syrk overruns its buffer and crashes, on two cores from an order near 15,000.
WIDEST_SYRK = 10_000

# Runs are multiplied as one stack. A GPU's blocks are large, so there the partial sums
# are held to this many values.
VALUES_AT_ONCE, ROWS_PER_PARTIAL_SUM = 2**26, 64

# A later slice has whole numbers up to 2⁷, so 2¹⁰ of their products add up to at most
# 2²⁴, and float32 holds every whole number up to there.
SLICE_BITS, SLICED_RUN = 8, 1024


def matmul(left: Array, right: Array, longest: int = SHORT_RUN) -> Array:
    """Return `left @ right`, as accurately as a CPU would. Scores can afford `longest` runs."""
    # A sparse block is no array, and its rounding is measured.
    if not (hasattr(left, "dtype") and hasattr(right, "dtype")):
        return left @ right
    if left.dtype != (backend := backend_of(left)).xp.float32:
        return panels.product(left, right) if backend is HOST else left @ right
    # A GPU's kernel may keep one accumulator for a whole sum.
    longest = longest if backend.is_gpu else left.shape[-1]
    if operand_bits(backend) == FLOAT32_BITS:
        return matmul_in_runs(left, right, longest)
    # TF32 leaves each high part as it is, and what it drops of a low part is below the
    # last digit of the whole.
    left_high, right_high = high_part(left), high_part(right)
    low = (left - left_high) @ right + left_high @ (right - right_high)
    return matmul_in_runs(left_high, right_high, longest) + low


def high_part(x: Array) -> Array:
    """Round to the bits that TF32 keeps. Adding a number 2¹³ times as large does so."""
    shrink, constant = 2.0 ** (TF32_BITS - FLOAT32_BITS), stop_gradient(x)
    return ((x * shrink + constant) - constant) / shrink


def matmul_in_runs(left: Array, right: Array, longest: int) -> Array:
    """Return `left @ right`, where no accumulator takes more than `longest` terms."""
    if left.shape[-1] <= longest:
        return panels.product(left, right)  # type: ignore[no-any-return]
    size = math.prod(left.shape[:-1]) * right.shape[-1]
    runs = zip(runs_of(left.mT, longest, size), runs_of(right, longest, size), strict=True)
    return _total((a.mT @ b for a, b in runs), left.dtype)


def _total(stacks: Iterable[Array], dtype: DType) -> Array:
    """Add up stacks of partial sums, (..., runs, height, width), in this type."""
    total: Any = None
    for x in stacks:
        is_single = x.shape[-3] == 1
        own = (
            cast(x[..., 0, :, :], dtype) if is_single else namespace(x).sum(x, axis=-3, dtype=dtype)
        )
        total = own if total is None else total + own
    return total  # type: ignore[no-any-return]


def runs_of(x: Array, longest: int, size: int) -> list[Array]:
    """Cut rows into stacks (..., runs, height, width). A run makes `size` values."""
    backend, (*stack, height, width) = backend_of(x), x.shape
    at_once = max(VALUES_AT_ONCE // max(size, 1), 1) if backend.is_gpu else height
    least, run = max(math.ceil(height / longest), 1), longest
    for count in range(least, 2 * least):
        if height % count == 0:  # Equal runs leave no remainder, which takes a product of its own.
            run = height // count
            break
    stacks, start = [], 0
    while True:
        run = min(run, height - start)
        count = min(at_once, (height - start) // run) if run else 1
        stop = start + count * run
        stacks.append(backend.xp.reshape(x[..., start:stop, :], (*stack, count, run, width)))
        if (start := stop) == height:
            return stacks


def product_over_rows(left: Array, right: Array, longest: int = LONG_RUN) -> Array:
    """Return `left.mT @ right`, summed in short runs of rows to limit rounding.

    If it takes more than one run, the result is in the widest float.
    """
    backend, (*stack, height, width) = backend_of(left), left.shape
    if right is left and width >= 2 * PANEL and (count := _panel_count(left)) > 1:
        return _square_in_panels(left, count, longest)
    narrow = left.dtype == backend.xp.float32
    # A GPU adds up a product with one vector in a tree, which in float64 needs no runs.
    if not narrow and (height <= LONG_RUN or (width == 1 and backend.is_gpu)):
        return _product(left, right) if backend is HOST else left.mT @ right
    if backend.is_gpu and not narrow:
        # Many runs keep all of a GPU busy, and these still leave few partial sums to add.
        longest = min(max(ROWS_PER_PARTIAL_SUM * width, SHORT_RUN), longest)
    elif min(width, right.shape[-1]) < THIN:
        longest = longest if right is left and panels.suits_strips(left) else SHORT_RUN
    if height <= longest:
        return _product(left, right)
    size = math.prod((*stack, width, right.shape[-1]))
    if backend.is_gpu and narrow:  # `matmul` cuts each run again.
        size *= math.ceil(longest / SHORT_RUN)
    # BLAS notices that a product is symmetric only if both sides are one buffer.
    lefts = runs_of(left, longest, size)
    rights = lefts if right is left else runs_of(right, longest, size)
    return _total(map(_product, lefts, rights), backend.widest_float)


def _product(left: Any, right: Array) -> Array:
    """Return `left.mT @ right` for one run of rows, or for a stack of runs."""
    if right is left and left.shape[-1] > panels.THIN and panels.suits_strips(left):
        return panels.square(left)  # type: ignore[no-any-return]
    return matmul(left.mT, right)


def _panel_count(rows: Array) -> int:
    backend, d = backend_of(rows), rows.shape[-1]
    if backend.has_syrk:
        return 1 if d <= WIDEST_SYRK else MAX_PANELS
    # Copying a panel's operands costs a GPU about as much as a product with 400 columns.
    count = min(d // (PANEL if backend.multiplies_views else 800), MAX_PANELS)
    if backend.is_gpu:
        return min(count, int(math.sqrt(math.prod(rows.shape) * d / GPU_PANEL_COST)))
    return count


def _square_in_panels(rows: Array, count: int, longest: int) -> Array:
    """Return `rows.mT @ rows` from its upper block triangle."""
    xp, d = namespace(rows), rows.shape[-1]
    width = 64 * math.ceil(d / count / 64)  # Products are quickest in whole tiles.
    edges = [(start, min(start + width, d)) for start in range(0, d, width)]
    strips = (product_over_rows(rows[..., a:b], rows[..., a:], longest) for a, b in edges)
    if xp is HOST.xp:  # Joining the panels would take two more matrices of this great size.
        square = None
        for (a, b), strip in zip(edges, strips, strict=True):
            if square is None:
                square = xp.empty((*rows.shape[:-2], d, d), dtype=strip.dtype, device=HOST.device)
            square[..., a:b, a:], square[..., a:, a:b] = strip, strip.mT
        return square  # type: ignore[return-value]
    upper, whole = list(strips), []
    for i, (a, b) in enumerate(edges):
        mirrored = [upper[j][..., a - j * width : b - j * width].mT for j in range(i)]
        whole.append(xp.concat([*mirrored, upper[i]], axis=-1))
    return xp.concat(whole, axis=-2)


def symmetric_product(a: Array, b: Array) -> Array:
    """Return aᵀb + bᵀa as one product, which is quicker than adding a transpose."""
    xp = namespace(a)
    return xp.concat([a, b], axis=-2).mT @ xp.concat([b, a], axis=-2)


def square_in_slices(rows: Array) -> tuple[Array, Array]:
    """Return `rows.mT @ rows` in float64, from six float32 products that are exact.

    This is Ozaki's scheme. Each column is cut into three slices, which are small whole numbers
    times a power of two. Every partial sum of their products is then a float32, so nothing is
    rounded in any order of summation, or under TF32.

    The slices leave out at most 2ε of a column's root mean square, as storing the values once more
    might. The rows that they do hold are returned too.
    """
    *stack, _, d = rows.shape
    size = math.prod(stack) * d * max(d, SLICED_RUN)
    total, held = None, []
    for runs in runs_of(rows, SLICED_RUN, size):
        square, rounded = _square_of_runs(runs)
        total = square if total is None else total + square
        held.append(namespace(rows).reshape(rounded, (*stack, -1, d)))
    assert total is not None
    return total, held[0] if len(held) == 1 else namespace(rows).concat(held, axis=-2)


def sliced(rest: Array) -> list[Array]:
    """Cut up to `SLICED_RUN` rows into three slices, whose products float32 holds exactly."""
    xp, slices = namespace(rest), []
    # A compiler may fuse the product that made these rows into the sums for only some slices,
    # which then no longer add up. A step in between keeps it from that.
    rest = xp.clip(rest, max=3e38) if backend_of(rest).uses_jit else rest
    # Adding and subtracting 1.5 × 2²³ units rounds to a whole number of them. With this unit a
    # column of the first slice is at most 2¹¹ long, which TF32 keeps whole.
    exponent = xp.floor(xp.log2(column_sums(rest * rest)) / 2)
    shift = 1.5 * 2.0 ** (exponent + (FLOAT32_BITS - TF32_BITS))
    for count in (1, 2, 3):
        slices.append((rest + shift) - shift)
        if count < 3:
            rest, shift = rest - slices[-1], shift / 2**SLICE_BITS
    return slices


def _square_of_runs(runs: Array) -> tuple[Array, Array]:
    xp, slices = namespace(runs), sliced(runs)

    def summed(i: int, j: int) -> Array:
        return _total([slices[i].mT @ slices[j]], xp.float64)

    cross = summed(1, 2) + summed(0, 2) + summed(0, 1)
    square = summed(2, 2) + summed(1, 1) + (cross + cross.mT) + summed(0, 0)
    return square, slices[0] + (slices[1] + slices[2])


def square_in_float64(rows: Array, in_slices: bool) -> Array:
    """Return `rows.mT @ rows` in the widest float, with no float32 rounding."""
    if in_slices and rows.dtype == namespace(rows).float32:
        return square_in_slices(rows)[0]
    wide = widen(rows)
    return product_over_rows(wide, wide)
