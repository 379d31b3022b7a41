"""What the solver needs from any input: a way to run a function over its blocks.

A *source* is the whole input. It is read in *slabs*, each of which fits in memory, and
a slab is processed in *blocks*, each of which suits the cache or the GPU. An array in
memory is a single slab.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

from .._platform.backend import HOST, Backend, backend_of, cast, namespace, widen
from .._platform.buffers import subtract_row
from .._platform.context import gathered
from .._platform.host import host_float64, move, to_host
from .._platform.standard import Array, DType, Shape
from .._platform.tracing import known_false, require_scalar, stop_gradient
from .arithmetic import column_maxima, column_sums
from .moments.moments import WeightSums
from .products import product_over_rows

T = TypeVar("T")
ROWS, COLUMNS = -2, -1

# With fewer values than this, a fit's time goes to calls and not to arithmetic.
FEW_VALUES = 2**16
SPARSE_VALUE = 4.0  # Reading a stored value, with its index, takes as long as so many dense ones.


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
            scaled = subtract_row(scaled, self.own_columns(origin), overwrite=True)
            return cast(scaled, origin.dtype)
        values = self.values
        # A GPU widens as it subtracts, which saves it two passes.
        if values.dtype != origin.dtype or self.weights is not None:
            backend = backend_of(origin)
            as_stored = backend.is_gpu and values.dtype == backend.xp.float32
            if not as_stored or self.weights is not None:
                values = self.dense(values.dtype if as_stored else origin.dtype)
        origin = origin if origin.shape[-1] == values.shape[-1] else self.own_columns(origin)
        return subtract_row(values, origin, overwrite=values is not self.values)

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
        """Sum each column's squares. It may overwrite `shifted`."""
        shifted *= shifted  # With a second block, the allocator would map fresh pages each time.
        return product_over_rows(ones, shifted)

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
    forms_matrix: bool = False  # The function multiplies its block by that block's transpose.
    is_wide: bool = False  # The function is mostly one product, which BLAS threads well.


@dataclass(eq=False, repr=False)
class Source(ABC):
    """Rows in any kind of storage. It decides on block sizes, threads and clusters.

    A new kind defines `fold_slabs` and `map_slabs`. A *kernel* is a function of one block or slab.
    Kernels and merges must pickle, since they may run on a cluster, and a merge may write into its
    first argument.
    """

    storage: Any  # This is whatever holds the numbers: an array, a file or another source.
    dtype: DType  # The values are treated as this float type.
    backend: Backend
    # If columns were stored in other types than `dtype`, this has each one's ε.
    stored_epsilons: Array | None = None
    weights: Array | None = None  # They are (..., n, 1), in the widest float.
    describe: Callable[[int], str] = "column {}".format
    first_column: int = 0  # A slab of columns starts here in the whole input.

    @property
    def shape(self) -> Shape:
        return tuple(self.storage.shape)

    @property
    def density(self) -> float | None:
        """The share of values that are stored, or None for dense data."""
        return None

    @property
    def read_once(self) -> bool:
        """Whether a fit of tall data from this source must take a single pass."""
        return False

    @property
    def in_memory(self) -> bool:
        """Whether a pass costs nothing but its arithmetic."""
        return False

    @property
    def values_read(self) -> float:
        """How many values a pass must fetch or compute, before any is selected."""
        stored = 1.0 if self.density is None else SPARSE_VALUE * self.density
        return 0.0 if self.in_memory else stored * math.prod(self.shape)

    @property
    def has_whole_columns(self) -> bool:
        """Whether a block can hold whole columns, as the Gram route needs."""
        return True

    @property
    def has_sample(self) -> bool:
        """Whether `sample` works, which it does for a slab."""
        return False

    def epsilons(self, backend: Backend | None = None) -> Array:
        """Return the machine epsilon of each column's storage type, (1, d), here or elsewhere."""
        backend = backend or self.backend
        if self.stored_epsilons is not None:
            return move(self.stored_epsilons, backend, backend.widest_float)
        return backend.full((1, self.shape[COLUMNS]), self.backend.epsilon(self.dtype))

    def weight_sums(self) -> WeightSums:
        return WeightSums.of(self.weights, self.shape[ROWS])

    # The same numbers in another form

    def without_ignored_rows(self) -> Source:
        """Leave out the rows of weight 0, if that saves time. No sum changes."""
        return self

    def member(self, index: Any) -> Self:
        """Select one entry along the first axis of a stack, or for an array in memory a slice."""
        return replace(self, storage=self.storage[index, ...], weights=self._weights_of(index))

    def _weights_of(self, member: int | slice) -> Array | None:
        shared = self.weights is None or self.weights.ndim < len(self.shape)
        return self.weights if shared or self.weights is None else self.weights[member, ...]

    def detached(self) -> Self:
        """Detach the values and the weights from any graph of gradients."""
        storage, weights = stop_gradient(self.storage), stop_gradient(self.weights)
        storage = gathered(storage) if self.backend.uses_jit and self.has_whole_columns else storage
        unchanged = storage is self.storage and weights is self.weights
        return self if unchanged else replace(self, storage=storage, weights=weights)

    def on_host(self) -> Self:
        """Copy the rows to the host, for a device without float64."""
        weights = None if self.weights is None else host_float64(self.weights)
        storage = to_host(self.storage) if self.density is None else self.storage.on_host()
        dtype = HOST.xp.float32 if self.backend.itemsize(self.dtype) == 4 else HOST.widest_float
        return replace(self, storage=storage, dtype=dtype, backend=HOST, weights=weights)

    # Errors

    def first_flagged(self, flags: Array) -> str:
        """Name the first column that has a flag set, among flags (..., 1, d)."""
        xp = self.backend.xp
        flagged = xp.any(xp.reshape(flags, (-1, self.shape[COLUMNS])), axis=0)
        first = int(require_scalar(xp.argmax(xp.astype(flagged, xp.int8)), "An error"))
        return self.describe(self.first_column + first)

    def require_finite(self, sizes: Array, remedy: str) -> None:
        """Raise an error that names the first column whose size is not finite."""
        finite = self.backend.xp.isfinite(sizes)
        if known_false(finite):
            raise ValueError(
                f"X contains NaN or infinity in {self.first_flagged(~finite)}, and PCA "
                f"needs finite numbers. {remedy}"
            )

    # Reading

    def sample(self, count: int = 0) -> Block:
        """Return about `count` evenly spaced rows, or by default 2√n."""
        raise NotImplementedError("Only a part in memory has a sample.")

    def may_use_threads(self) -> bool:
        """Tell whether `repeated_passes` could have anything to set up."""
        return math.prod(self.shape) > FEW_VALUES

    def repeated_passes(self, hint: BlockHint) -> AbstractContextManager[object]:
        """Set up the threads for several folds, with only small products in between."""
        return nullcontext()

    @abstractmethod
    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T:
        """Apply the kernel to each slab, and merge the results."""

    @abstractmethod
    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        """Apply a function to each slab of rows, and concatenate, lazily if able."""

    def fold(self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], hint: BlockHint) -> T:
        """Apply the kernel to each block, and merge the results."""
        return self.fold_slabs(lambda slab: slab.fold(kernel, merge, hint), merge, hint)

    def map(self, kernel: Callable[[Block], Array], hint: BlockHint) -> Array:
        """Apply the kernel to each block, and concatenate along the hint's axis."""
        pieces = self.fold_slabs(lambda slab: [slab.map(kernel, hint)], list.__add__, hint)
        return self.backend.xp.concat(pieces, axis=hint.axis)


def sum_over_blocks(
    source: Source, kernel: Callable[[Block], list[Array]], hint: BlockHint
) -> list[Array]:
    """Sum each of the kernel's arrays over all blocks, in the widest float."""
    return list(map(widen, source.fold(kernel, add_in_place, hint)))


def add_in_place(totals: list[Array], terms: list[Array]) -> list[Array]:
    for index, term in enumerate(terms):
        totals[index] = widen(totals[index])
        totals[index] += term
    return totals


def sample_step(n: int, count: int = 0) -> int:
    """Return the distance between about `count` evenly spaced rows, or by default 2√n."""
    return max(1, n // count if count else math.isqrt(n) // 2)


def spans(length: int, step: int) -> list[slice]:
    """Cut a length into slices of `step` entries.

    A length of 0 gives one empty slice.
    """
    starts = range(0, max(length, 1), step)
    return [slice(start, min(start + step, length)) for start in starts]
