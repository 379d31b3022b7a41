"""What all sources share: a float type, the rows' weights, and errors by column."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from .._platform.backend import NUMPY, Backend, backend_of, namespace
from .._platform.host import host_float64, move, to_host
from .._platform.standard import Array, DType, Shape
from .._platform.tracing import known_false, require_scalar, stop_gradient
from .._solve.moments.moments import WeightSums
from .._solve.source import COLUMNS, ROWS, Block, BlockHint, Source, T
from .values import as_array, computed, float_type_on

S = TypeVar("S", bound="BaseSource")

# This stands for a length that only reading the data can tell.
UNKNOWN_LENGTH = sys.maxsize


class Axes(NamedTuple):
    """The role of each axis of an input.

    Each group is in the order of its flattening.
    """

    stack: tuple[int, ...]
    samples: tuple[int, ...]
    features: tuple[int, ...]

    @classmethod
    def in_order(cls, stack: int, samples: int, features: int) -> Axes:
        """Make the roles for so many axes of each kind, one group after the other."""
        axes = tuple(range(stack + samples + features))
        return cls(axes[:stack], axes[stack:][:samples], axes[stack + samples :])

    @property
    def order(self) -> tuple[int, ...]:
        return self.stack + self.samples + self.features

    def flat_shape(self, shape: Shape) -> Shape:
        """Return (..., n, d) for an input of this shape."""
        stack, samples, features = ([shape[axis] for axis in group] for group in self)
        return (*stack, math.prod(samples), math.prod(features))


@dataclass(eq=False, repr=False)
class BaseSource(ABC):
    """Implements the solver's `Source`, and adds what the layers above it need.

    A new kind of storage defines `fold_slabs` and `map_slabs`.
    """

    # This is whatever holds the numbers: an array, a file or another source.
    storage: Any
    dtype: DType
    backend: Backend
    # If columns were stored in other types than `dtype`, this has each one's ε.
    stored_epsilons: Array | None = None
    weights: Array | None = None  # They are (..., n, 1), in the widest float.
    describe: Callable[[int], str] = "column {}".format
    first_column: int = 0  # A slab of columns starts here in the whole input.
    # For each column of a frame, this is None, or the length of the vectors that it
    # holds.
    vector_lengths: tuple[int | None, ...] = ()
    # If these rows are one rank's share of a DTensor, this is the `Ranks`.
    ranks: Any = None

    @property
    def shape(self) -> Shape:
        return tuple(self.storage.shape)

    @property
    def density(self) -> float | None:
        return None

    @property
    def read_once(self) -> bool:
        return False

    @property
    def in_memory(self) -> bool:
        return False

    @property
    def has_whole_columns(self) -> bool:
        return self.ranks is None

    def weight_sums(self) -> WeightSums:
        return WeightSums.of(self.weights, self.shape[ROWS])

    def replicated(self, x: Array) -> Array:
        """Return an array in a form that works with the slabs of every device."""
        return x

    def epsilons(self) -> Array:
        if self.stored_epsilons is not None:
            return self.stored_epsilons
        epsilon = self.backend.epsilon(self.dtype)
        return self.backend.full((1, self.shape[COLUMNS]), epsilon)

    def row_weights(self) -> Array | None:
        return self.weights

    # The same numbers in another form

    def flattened(self, axes: Axes) -> BaseSource:
        """Reshape to (..., n, d). This must come before any weights or view."""
        raise NotImplementedError

    def weighted(self, given: Any) -> Self:
        """Attach a user's `sample_weight`, after checking it."""
        return replace(self, weights=checked_weights(given, self.shape, self.backend))

    def with_row_count(self) -> Self:
        """Make the number of rows and their weights known, which may take a read."""
        return self

    def without_ignored_rows(self) -> BaseSource:
        return self

    def with_whole_stack(self) -> BaseSource:
        """Make each slab hold all the matrices of a stack."""
        return self

    def member(self, index: int) -> Self:
        """Select one entry along the first axis of a stack."""
        return replace(self, storage=self.storage[index, ...], weights=self._weights_of(index))

    def _weights_of(self, member: int) -> Array | None:
        shared = self.weights is None or self.weights.ndim < len(self.shape)
        return self.weights if shared or self.weights is None else self.weights[member, ...]

    def detached(self) -> Self:
        """Detach the values and the weights from any graph of gradients."""
        storage = stop_gradient(self.storage)
        weights = stop_gradient(self.weights)
        unchanged = storage is self.storage and weights is self.weights
        return self if unchanged else replace(self, storage=storage, weights=weights)

    def on_host(self) -> Self:
        """Copy the rows to numpy, for a device without float64."""
        weights = None if self.weights is None else host_float64(self.weights)
        dtype = np.dtype(f"f{self.backend.itemsize(self.dtype)}")
        storage = to_host(self.storage)
        return replace(self, storage=storage, dtype=dtype, backend=NUMPY, weights=weights)

    # Errors

    def first_flagged(self, flags: Array) -> str:
        """Name the first column that has a flag set, among flags (..., 1, d)."""
        xp = self.backend.xp
        flagged = xp.any(xp.reshape(flags, (-1, self.shape[COLUMNS])), axis=0)
        first = int(require_scalar(xp.argmax(xp.astype(flagged, xp.int8)), "An error"))
        return self.describe(self.first_column + first)

    def require_finite(self, sizes: Array, remedy: str) -> None:
        finite = self.backend.xp.isfinite(sizes)
        if known_false(finite):
            raise ValueError(
                f"X contains NaN or infinity in {self.first_flagged(~finite)}, and PCA "
                f"needs finite numbers. {remedy}"
            )

    # Reading

    def repeated_passes(self, hint: BlockHint) -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def has_sample(self) -> bool:
        return False

    def sample(self, count: int = 0) -> Block:
        raise NotImplementedError("Only a part in memory has a sample.")

    @abstractmethod
    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T: ...

    @abstractmethod
    def map_slabs(self, function: Callable[[Source], Array]) -> Array: ...

    def fold(self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], hint: BlockHint) -> T:
        return self.fold_slabs(lambda slab: slab.fold(kernel, merge, hint), merge, hint)

    def map(self, kernel: Callable[[Block], Array], hint: BlockHint) -> Array:
        pieces = self.fold_slabs(lambda slab: [slab.map(kernel, hint)], list.__add__, hint)
        return self.backend.xp.concat(pieces, axis=hint.axis)

    def whole(self) -> Array:
        """Return all the values of a dense source as one array."""
        return self.map_slabs(attrgetter("storage"))

    @property
    def columns(self) -> Columns:
        return Columns(self.dtype, self.stored_epsilons, self.describe)


class Columns(NamedTuple):
    """What a source knows of its columns, in a form that can be sent to a worker."""

    dtype: DType
    epsilons: Array | None
    describe: Callable[[int], str]

    def put_on(self, slab: S, first_column: int) -> S:
        """Give a newly read slab the types and names of its columns."""
        slab.dtype, epsilons, slab.describe = self
        own = slice(first_column, first_column + slab.shape[COLUMNS])
        slab.stored_epsilons = None if epsilons is None else epsilons[:, own]
        slab.first_column = first_column
        return slab


MAX_TOTAL_WEIGHT = 1e36  # A model holds the sum of the weights, perhaps in float32.


def checked_weights(given: Any, shape: Shape, backend: Backend) -> Array | None:
    """Check weights for data of this shape, and make them a column on its device."""
    if given is None:
        return None
    xp, weights = backend.xp, as_array(computed(given), "sample_weight")
    float_type_on(backend_of(weights), weights.dtype, "sample_weight")
    if tuple(weights.shape) not in ((), shape[ROWS:-1], shape[:-1]):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}; X of shape {shape} "
            f"needs one weight per row, shape {shape[:-1]}."
        )
    weights = move(weights, backend, backend.widest_float)
    if known_false(xp.isfinite(weights) & (weights >= 0)):
        raise ValueError(
            "sample_weight has a negative, NaN or infinite value; each weight must be "
            "a finite number of at least 0."
        )
    weights = weights if weights.ndim else xp.broadcast_to(weights, (shape[ROWS],))
    if known_false(xp.sum(weights / MAX_TOTAL_WEIGHT, axis=-1) < 1):
        raise ValueError(
            f"sample_weight sums to over {MAX_TOTAL_WEIGHT:g}, and weights count as "
            "numbers of rows. Rescale them."
        )
    return weights[..., None]


def require_two_weighted_rows(weights: Array) -> int:
    """Count the rows of positive weight, and raise if there are fewer than two."""
    counts = namespace(weights).count_nonzero(weights, axis=ROWS)
    if known_false(counts > 0):
        raise ValueError(
            "Every sample_weight is zero, or too small for the device's widest float; "
            "at least 2 must be positive."
        )
    weight_sums = WeightSums.of(weights, weights.shape[ROWS])
    dof = backend_of(weights).full((), 0.0) + weight_sums.dof
    if known_false(counts > 1) or known_false(dof > 0):
        raise ValueError(
            "sample_weight puts all its weight on 1 sample, and a variance needs at least 2 rows."
        )
    return weight_sums.rows
