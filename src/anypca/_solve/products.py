"""Matrix products that keep float32's digits, however a device adds and rounds.

The error of a float32 sum grows with its length, and TF32 rounds the operands too. The
solver's error bounds are for IEEE operands and sums of at most 512 terms in a row,
which is how a CPU's BLAS works. The products here hold every other device to that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add

from .._platform import panels
from .._platform.backend import backend_of, cast, is_array, namespace, widen
from .._platform.device import FLOAT32_BITS, TF32_BITS, operand_bits
from .._platform.standard import Array, DType
from .._platform.tracing import stop_gradient
from .arithmetic import column_sums

# Sums over rows run over at most LONG_RUN of them, and those partial sums are added in
# float64. BLAS cuts such a run into parts of at most SHORT_RUN, unless the result is
# thin: some libraries were measured to add up to 4,096 terms in a row for one
# vector, and up to 1,024 for fewer than THIN.
LONG_RUN, SHORT_RUN, THIN = 4096, 512, 64

# Where the library has no syrk, a symmetric product wider than this is split in two.
PANEL = 256

# Runs are multiplied as one stack. A GPU's blocks are large, so there the partial sums
# are held to this many values.
VALUES_AT_ONCE = 2**26

# A later slice has whole numbers up to 2⁷, so 2¹⁰ of their products add up to at most
# 2²⁴, and float32 holds every whole number up to there.
SLICE_BITS, SLICED_RUN = 8, 1024


def matmul(left: Array, right: Array) -> Array:
    """Return `left @ right`, as accurately as a CPU would."""
    # A sparse block is no array, and its rounding is measured.
    if not (is_array(left) and is_array(right)):
        return left @ right
    if left.dtype != (backend := backend_of(left)).xp.float32:
        return panels.product(left, right)  # type: ignore[no-any-return]
    # A GPU's kernel may keep one accumulator for a whole sum.
    longest = SHORT_RUN if backend.is_gpu else left.shape[-1]
    if operand_bits(backend) == FLOAT32_BITS:
        return matmul_in_runs(left, right, longest)
    # TF32 leaves each high part as it is, and what it drops of a low part is below the
    # last digit of the whole.
    left_high, right_high = _high_part(left), _high_part(right)
    low = (left - left_high) @ right + left_high @ (right - right_high)
    return matmul_in_runs(left_high, right_high, longest) + low


def _high_part(x: Array) -> Array:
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
    sums = (
        cast(x[..., 0, :, :], dtype)
        if x.shape[-3] == 1
        else namespace(x).sum(x, axis=-3, dtype=dtype)
        for x in stacks
    )
    return reduce(add, sums)


def runs_of(x: Array, longest: int, size: int) -> Iterator[Array]:
    """Cut rows into stacks (..., runs, height, width). A run makes `size` values."""
    height = x.shape[-2]
    at_once = max(VALUES_AT_ONCE // max(size, 1), 1) if backend_of(x).is_gpu else height
    least = max(math.ceil(height / longest), 1)
    # Equal runs leave no remainder, which would take a product of its own.
    count = next((i for i in range(least, 2 * least) if height % i == 0), None)
    run, start = longest if count is None else height // count, 0
    while True:
        run = min(run, height - start)
        count = min(at_once, (height - start) // run) if run else 1
        stop = start + count * run
        yield namespace(x).reshape(x[..., start:stop, :], (*x.shape[:-2], count, run, x.shape[-1]))
        if (start := stop) == height:
            return


def product_over_rows(left: Array, right: Array, longest: int = LONG_RUN) -> Array:
    """Return `left.mT @ right`, summed in short runs of rows to limit rounding.

    If it takes more than one run, the result is in the widest float.
    """
    xp, widths = namespace(left), (left.shape[-1], right.shape[-1])
    if min(widths) < THIN and not (right is left and panels.suits_strips(left)):
        longest = SHORT_RUN
    if left.shape[-2] <= (longest if left.dtype == xp.float32 else LONG_RUN):
        return _product(left, right)
    backend, size = backend_of(left), math.prod((*left.shape[:-2], *widths))
    if backend.is_gpu and left.dtype == xp.float32:  # `matmul` cuts each run again.
        size *= math.ceil(longest / SHORT_RUN)
    # BLAS notices that a product is symmetric only if both sides are one buffer.
    runs = zip(runs_of(left, longest, size), runs_of(right, longest, size), strict=True)
    products = (_product(a, a if right is left else b) for a, b in runs)
    return _total(products, backend.widest_float)


def _product(left: Array, right: Array) -> Array:
    """Return `left.mT @ right`, at about half the cost if both are the same array."""
    if right is left and panels.suits_strips(left):
        return panels.square(left)  # type: ignore[no-any-return]
    width = left.shape[-1]
    backend = backend_of(left)
    if right is not left or width <= PANEL or backend.has_syrk or backend.is_gpu:
        return matmul(left.mT, right)
    # Multiply the upper block triangle only.
    first, second = left[..., : width // 2], left[..., width // 2 :]
    xp, corner = namespace(left), matmul(first.mT, second)
    top = xp.concat([_product(first, first), corner], axis=-1)
    bottom = xp.concat([corner.mT, _product(second, second)], axis=-1)
    return xp.concat([top, bottom], axis=-2)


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


def _square_of_runs(rest: Array) -> tuple[Array, Array]:
    xp, slices = namespace(rest), []
    # Adding and subtracting 1.5 × 2²³ units rounds to a whole number of them. With this unit a
    # column of the first slice is at most 2¹¹ long, which TF32 keeps whole.
    exponent = xp.floor(xp.log2(column_sums(rest * rest)) / 2)
    shift = 1.5 * 2.0 ** (exponent + (FLOAT32_BITS - TF32_BITS))
    for count in (1, 2, 3):
        slices.append((rest + shift) - shift)
        if count < 3:
            rest, shift = rest - slices[-1], shift / 2**SLICE_BITS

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
