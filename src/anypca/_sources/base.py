"""What all sources share: a type, the rows' weights, and errors that name a column."""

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

from .._platform.backend import NUMPY, Backend
from .._platform.host import host_float64, to_host
from .._platform.standard import Array, DType, Shape
from .._platform.tracing import fails, needed_value, stop_gradient
from .._solve.source import COLUMNS, ROWS, Block, Cut, Source, T
from .._solve.weights import Mass
from .weights import checked_weights

S = TypeVar("S", bound="BaseSource")

UNKNOWN = sys.maxsize  # stands for a length that only a read can tell


class Axes(NamedTuple):
    """The role of each axis of an input. Each group is in the order of flattening."""

    stack: tuple[int, ...]
    samples: tuple[int, ...]
    features: tuple[int, ...]

    @classmethod
    def in_order(cls, stack: int, samples: int, features: int) -> Axes:
        """For an input that has so many of each, one group after the other."""
        axes = tuple(range(stack + samples + features))
        return cls(axes[:stack], axes[stack:][:samples], axes[stack + samples :])

    @property
    def order(self) -> tuple[int, ...]:
        return self.stack + self.samples + self.features

    def flat_shape(self, shape: Shape) -> Shape:
        """(..., n, d), for an input of this shape."""
        stack, samples, features = ([shape[axis] for axis in group] for group in self)
        return (*stack, math.prod(samples), math.prod(features))


@dataclass(eq=False)
class BaseSource(ABC):
    """A `Source`, with what the layers above the solver need too."""

    cells: Any  # whatever holds the numbers
    dtype: DType
    backend: Backend
    stored_epsilons: Array | None = None  # where columns differ from `dtype`
    weights: Array | None = None  # (..., n, 1), in the widest float
    describe: Callable[[int], str] = "column {}".format
    first_column: int = 0  # of a part, within the whole
    # Of each column of a frame: None for numbers, or the length of its vectors.
    vector_lengths: tuple[int | None, ...] = ()
    ranks: Any = None  # the process group, if these are one rank's rows of more

    @property
    def shape(self) -> Shape:
        return tuple(self.cells.shape)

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
    def gives_columns(self) -> bool:
        return self.ranks is None

    def mass(self) -> Mass:
        return Mass.of(self.weights, self.shape[ROWS])

    def beside_parts(self, x: Array) -> Array:
        """An array in a form that can be used with each part."""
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
        """With shape (..., n, d). It comes before any weights or view."""
        raise NotImplementedError

    def weighted(self, given: Any) -> Self:
        """With a user's `sample_weight`."""
        return replace(self, weights=checked_weights(given, self.shape, self.backend))

    def counted(self) -> Self:
        """With its number of rows and their weights at hand, which may take a read."""
        return self

    def without_ignored_rows(self) -> BaseSource:
        return self

    def stacked(self) -> Self:
        """With all matrices of a stack in each part."""
        return self

    def member(self, index: int) -> Self:
        """One entry along the first axis of a stack."""
        return replace(
            self, cells=self.cells[index, ...], weights=self._weights_of(index)
        )

    def _weights_of(self, member: int) -> Array | None:
        shared = self.weights is None or self.weights.ndim < len(self.shape)
        return (
            self.weights
            if shared or self.weights is None
            else self.weights[member, ...]
        )

    def detached(self) -> Self:
        """Outside any graph of gradients."""
        cells, weights = stop_gradient(self.cells), stop_gradient(self.weights)
        unchanged = cells is self.cells and weights is self.weights
        return self if unchanged else replace(self, cells=cells, weights=weights)

    def on_host(self) -> Self:
        """An array from a device without float64, in numpy."""
        weights = None if self.weights is None else host_float64(self.weights)
        dtype = np.dtype(f"f{self.backend.itemsize(self.dtype)}")
        cells = to_host(self.cells)
        return replace(self, cells=cells, dtype=dtype, backend=NUMPY, weights=weights)

    # Errors

    def first_flagged(self, flags: Array) -> str:
        """Describe the first column of (..., 1, d) flags that has one set."""
        xp = self.backend.xp
        flagged = xp.any(xp.reshape(flags, (-1, self.shape[COLUMNS])), axis=0)
        first = int(needed_value(xp.argmax(xp.astype(flagged, xp.int8)), "An error"))
        return self.describe(self.first_column + first)

    def require_finite(self, sizes: Array, remedy: str) -> None:
        finite = self.backend.xp.isfinite(sizes)
        if fails(finite):
            raise ValueError(
                f"X contains NaN or infinity in {self.first_flagged(~finite)}, and PCA "
                f"needs finite numbers. {remedy}"
            )

    # Reading

    def passes(self, cut: Cut) -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def has_sample(self) -> bool:
        return False

    def sample(self, count: int = 0) -> Block:
        raise NotImplementedError("Only a part in memory has a sample.")

    @abstractmethod
    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T: ...

    @abstractmethod
    def map_parts(self, function: Callable[[Source], Array]) -> Array: ...

    def fold(
        self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        return self.fold_parts(lambda part: part.fold(kernel, merge, cut), merge, cut)

    def map(self, kernel: Callable[[Block], Array], cut: Cut) -> Array:
        pieces = self.fold_parts(
            lambda part: [part.map(kernel, cut)], list.__add__, cut
        )
        return self.backend.xp.concat(pieces, axis=cut.axis)

    def whole(self) -> Array:
        """All the values of a dense source, as one array."""
        return self.map_parts(attrgetter("cells"))

    @property
    def columns(self) -> Columns:
        return Columns(self.dtype, self.stored_epsilons, self.describe)


class Columns(NamedTuple):
    """What a source knows of its columns, in a form that can be sent to a worker."""

    dtype: DType
    epsilons: Array | None
    describe: Callable[[int], str]

    def put_on(self, part: S, first_column: int) -> S:
        """Tell a newly read part of them."""
        part.dtype, epsilons, part.describe = self
        own = slice(first_column, first_column + part.shape[COLUMNS])
        part.stored_epsilons = None if epsilons is None else epsilons[:, own]
        part.first_column = first_column
        return part


def spans(length: int, step: int) -> list[slice]:
    starts = range(0, max(length, 1), step)
    return [slice(start, min(start + step, length)) for start in starts]
