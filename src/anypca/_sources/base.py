"""What all kinds of input share beyond the solver's `Source`: axes, weights and ranks."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar

from .._platform.backend import Backend
from .._platform.standard import Array, DType, Shape
from .._solve.source import COLUMNS, Source
from .._solve.weights import weights_column
from .values import as_array, computed

S = TypeVar("S", bound="BaseSource")

# This stands for a length that only reading the data can tell.
UNKNOWN_LENGTH = sys.maxsize


class AxisRoles(NamedTuple):
    """The role of each axis of an input.

    Each group is in the order of its flattening.
    """

    stack: tuple[int, ...]
    samples: tuple[int, ...]
    features: tuple[int, ...]

    @classmethod
    def in_order(cls, stack: int, samples: int, features: int) -> AxisRoles:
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
class BaseSource(Source):
    """Adds to the solver's `Source` what the layers above it need."""

    # For each column of a frame, this is None, or the length of the vectors that it holds.
    vector_lengths: tuple[int | None, ...] = ()
    # If these rows are one rank's share of a DTensor, this is the `Ranks`.
    ranks: Any = None

    @property
    def has_whole_columns(self) -> bool:
        return self.ranks is None

    def replicated(self, x: Array) -> Array:
        """Return an array in a form that works with the slabs of every device."""
        return x

    def flattened(self, axes: AxisRoles) -> BaseSource:
        """Reshape to (..., n, d). This must come before any weights or view."""
        raise NotImplementedError

    def weighted(self, given: Any) -> Self:
        """Attach a user's `sample_weight`, after checking it."""
        return replace(self, weights=checked_weights(given, self.shape, self.backend))

    def with_row_count(self) -> Self:
        """Make the number of rows and their weights known, which may take a read."""
        return self

    def with_whole_stack(self) -> BaseSource:
        """Make each slab hold all the matrices of a stack."""
        return self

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


def checked_weights(given: Any, shape: Shape, backend: Backend) -> Array | None:
    """Check a user's weights, in any form, and make them a column on the data's device."""
    if given is None:
        return None
    return weights_column(as_array(computed(given), "sample_weight"), shape, backend)
