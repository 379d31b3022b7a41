"""What the solver needs from any input: a way to run a function over its blocks.

A *source* is the whole input. It is read in *slabs*, each of which fits in memory, and
a slab is processed in *blocks*, each of which suits the cache or the GPU. An array in
memory is a single slab.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from .._platform.backend import Backend, backend_of, cast, namespace, widen
from .._platform.buffers import subtract_row
from .._platform.standard import Array, DType, Shape
from .arithmetic import column_maxima, column_sums
from .moments.moments import WeightSums
from .products import product_over_rows

T = TypeVar("T")
ROWS, COLUMNS = -2, -1

# With fewer values than this, a fit's time goes to calls and not to arithmetic.
FEW_VALUES = 2**16


class Block(NamedTuple):
    """Some whole rows or some whole columns. Sparse blocks override the methods."""

    values: Any
    weights: Array | None  # The rows' weights are (..., m, 1), in the widest float.
    first_column: int = 0

    def own_columns(self, per_column: Array) -> Array:
        """Select this block's columns from a row that has all of the source's."""
        first, width = self.first_column, self.values.shape[COLUMNS]
        whole = width == per_column.shape[COLUMNS]
        return per_column if whole else per_column[..., first : first + width]

    def first_row(self) -> Block:
        weights = None if self.weights is None else self.weights[..., :1, :]
        return self._replace(values=self.values[..., :1, :], weights=weights)

    def dense(self, dtype: DType) -> Array:
        values = cast(self.values, dtype)
        if self.weights is None:
            return values
        # A row of weight 0 is dropped, whatever it holds.
        return namespace(values).where(self.weights > 0, values, 0.0)

    def shifted(self, origin: Array, unit: Array | None = None) -> Array:
        """Return `values / unit - origin`, in the type of the origin."""
        if unit is not None:
            scaled = self.dense(unit.dtype) / self.own_columns(unit)
            return cast(scaled - self.own_columns(origin), origin.dtype)
        backend = backend_of(origin)
        # A GPU widens as it subtracts, which saves it two passes.
        as_stored = backend.is_gpu and self.values.dtype == backend.xp.float32
        values = self.dense(self.values.dtype if as_stored else origin.dtype)
        return subtract_row(values, self.own_columns(origin), overwrite=values is not self.values)

    def magnitudes(self, dtype: DType, allow_nan: bool = False) -> Array:
        """Return each column's largest magnitude.

        NaN counts as infinite, or 0 if allowed.
        """
        values = self.dense(dtype)
        xp, for_nan = namespace(values), 0.0 if allow_nan else math.inf
        return column_maxima(xp.where(xp.isnan(values), for_nan, xp.abs(values)))

    def missing_counts(self, dtype: DType) -> tuple[Array, Array]:
        """Count the NaN in each row and each column, ignoring rows of weight 0."""
        values = self.dense(dtype)
        xp = namespace(values)
        missing = xp.isnan(values)
        by_row, by_column = (
            xp.count_nonzero(missing, axis=i, keepdims=True) for i in (COLUMNS, ROWS)
        )
        return widen(by_row), widen(by_column)

    def product(self, left: Array, right: Array) -> Array:
        """Return `left.mT @ right`, where either may be a result of `shifted`."""
        return product_over_rows(left, right)

    def column_squares(self, shifted: Array, ones: Array) -> Array:
        return product_over_rows(ones, shifted * shifted)

    def residual_squares(self, shifted: Array, left: Array, right: Array) -> Array:
        """Return the column sums of `(shifted - left @ right) ** 2`."""
        return column_sums((shifted - left @ right) ** 2)


class BlockHint(NamedTuple):
    """How a function would like the data to be cut into blocks. The source decides."""

    axis: int
    dtype: DType  # The function computes in this type.
    # A block needs this many rows or columns for its product to outweigh the cost of
    # adding it to the total.
    min_lines: int = 1
    result_size: int = 0  # Each thread holds a result of this many values.
    # If not 0, the function makes its block dense, with this many values in a line.
    dense_width: int = 0


class Source(Protocol):
    """Rows of any kind of storage. It decides on block sizes, threads and clusters.

    A *kernel* is a function of one block or slab. Kernels and merges must pickle, since
    they may run on a cluster, and a merge may write into its first argument.
    """

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType:
        """The float type that the values are treated as."""

    @property
    def backend(self) -> Backend: ...
    @property
    def read_once(self) -> bool:
        """Whether a fit of tall data from this source must take a single pass."""

    @property
    def in_memory(self) -> bool:
        """Whether a pass costs nothing but its arithmetic."""

    @property
    def density(self) -> float | None:
        """The share of values that are stored, or None for dense data."""

    def epsilons(self) -> Array:
        """Return the machine epsilon of each column's storage type, (1, d)."""

    @property
    def has_whole_columns(self) -> bool:
        """Whether a block can hold whole columns, as the Gram route needs."""

    def row_weights(self) -> Array | None: ...
    def weight_sums(self) -> WeightSums: ...
    def without_ignored_rows(self) -> Source:
        """Leave out the rows of weight 0, if that saves time. No sum changes."""

    @property
    def has_sample(self) -> bool:
        """Whether `sample` works, which it does for a slab."""

    def sample(self, count: int = 0) -> Block:
        """Return about `count` evenly spaced rows, or by default 2√n."""

    def require_finite(self, sizes: Array, remedy: str) -> None:
        """Raise an error that names the first column whose size is not finite."""

    def fold(self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], hint: BlockHint) -> T:
        """Apply the kernel to each block, and merge the results."""

    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T:
        """Apply the kernel to each slab, and merge the results."""

    def map(self, kernel: Callable[[Block], Array], hint: BlockHint) -> Array:
        """Apply the kernel to each block, and concatenate along the hint's axis."""

    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        """Apply a function to each slab of rows, and concatenate, lazily if able."""

    def repeated_passes(self, hint: BlockHint) -> AbstractContextManager[None]:
        """Set up the threads for several folds, with only small products in between."""


def sum_over_blocks(
    source: Source, kernel: Callable[[Block], list[Array]], hint: BlockHint
) -> list[Array]:
    """Sum each of the kernel's arrays over all blocks, in the widest float."""
    return [widen(each) for each in source.fold(kernel, add_in_place, hint)]


def add_in_place(totals: list[Array], terms: list[Array]) -> list[Array]:
    for index, term in enumerate(terms):
        totals[index] = widen(totals[index])
        totals[index] += term
    return totals


def spans(length: int, step: int) -> list[slice]:
    """Cut a length into slices of `step` entries.

    A length of 0 gives one empty slice.
    """
    starts = range(0, max(length, 1), step)
    return [slice(start, min(start + step, length)) for start in starts]
