"""What all sources share: cells, names, weights, and errors that name a column."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from .._platform.backend import NUMPY, Backend
from .._platform.host import host_float64, to_host
from .._platform.standard import Array, DType, Shape
from .._platform.tracing import fails, needed_value
from .._solve.source import COLUMNS, ROWS, Block, Cut, Source, T
from .weights import checked_weights

Names = tuple[Any, ...]


@dataclass(eq=False)
class Table(ABC):
    """A `Source`, with what the layers above the solver need too."""

    cells: Any
    dtype: DType
    backend: Backend
    names: Names | None = None
    stored_epsilons: Array | None = None  # where columns differ from `dtype`
    weights: Array | None = None  # (..., n, 1), in the widest float
    first_column: int = 0  # of a part, within the whole
    describe: Callable[[int], str] | None = None  # a column, where names do not
    read_once: ClassVar[bool] = False

    @property
    def shape(self) -> Shape:
        return tuple(self.cells.shape)

    @property
    def density(self) -> float | None:
        return None

    def epsilons(self) -> Array:
        if self.stored_epsilons is not None:
            return self.stored_epsilons
        epsilon = self.backend.epsilon(self.dtype)
        return self.backend.full((1, self.shape[COLUMNS]), epsilon)

    def row_weights(self) -> Array | None:
        return self.weights

    def weighted(self, given: Any) -> Self:
        """With a user's `sample_weight`."""
        return replace(self, weights=checked_weights(given, self.shape, self.backend))

    def on_host(self) -> Self:
        """The same rows of an array in numpy, which has float64."""
        weights = None if self.weights is None else host_float64(self.weights)
        dtype = np.dtype(f"f{self.backend.itemsize(self.dtype)}")
        cells = to_host(self.cells)
        return replace(self, cells=cells, dtype=dtype, backend=NUMPY, weights=weights)

    def label(self, flags: Array) -> str:
        """Name the first column of (..., 1, d) flags that has one set."""
        xp = self.backend.xp
        flagged = xp.any(xp.reshape(flags, (-1, self.shape[COLUMNS])), axis=0)
        first = int(needed_value(xp.argmax(xp.astype(flagged, xp.int8)), "An error"))
        first += self.first_column
        if self.describe is not None:
            return self.describe(first)
        return f"column {first if self.names is None else repr(self.names[first])}"

    def require_finite(self, sizes: Array) -> None:
        finite = self.backend.xp.isfinite(sizes)
        if fails(finite):
            raise ValueError(
                f"X contains NaN or infinity in {self.label(~finite)}, and PCA needs "
                "finite numbers. Drop or fill those cells, or have `fit` estimate the "
                'NaN ones with missing="impute". missing="skip" leaves out only rows '
                "and features that are NaN throughout."
            )

    def passes(self, cut: Cut) -> AbstractContextManager[None]:
        return nullcontext()

    def sample(self) -> Block:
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

    def part(self, cells: Table, axis: int, span: slice) -> Table:
        """Cells that were read from this span, with their names and weights."""
        weights, epsilons = self.weights, self.stored_epsilons
        if axis == ROWS and weights is not None:
            weights = weights[..., span, :]
        if axis == COLUMNS and epsilons is not None:
            epsilons = epsilons[..., span]
        first = span.start if axis == COLUMNS else 0
        shared: tuple[Any, ...] = (
            self.dtype,
            self.backend,
            self.names,
            epsilons,
            weights,
            first,
        )
        shared += (self.describe,)
        return type(cells)(cells.cells, *shared)


def spans(length: int, step: int) -> list[slice]:
    starts = range(0, max(length, 1), step)
    return [slice(start, min(start + step, length)) for start in starts]
