"""The rows of one input: their axes, their labels and, for a DTensor, their ranks.

These are checked against other arguments, such as weights, and put back on results.
"""

from __future__ import annotations

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._platform.backend import backend_of, is_tensor
from .._platform.host import to_host
from .._platform.standard import Shape
from .._sources import unsupported
from .._sources.base import AxisRoles, BaseSource
from .._sources.values import as_array, computed, is_dask, rearranged
from . import frames
from .features import Features
from .grid import COMPONENT, Dims, coordinates_along, data_array, is_data_array
from .names import are_equal_indexes, as_index

if TYPE_CHECKING:
    from .._sources.ranks import Ranks


def is_dtensor(given: object) -> bool:
    # The class is matched by name, since its module has moved between torch releases.
    return type(given).__name__ == "DTensor" and is_tensor(given)


class Placement(NamedTuple):
    """How the rows of a DTensor are spread over the ranks."""

    tensor: Any
    ranks: Ranks | None  # This is None if every rank has all the rows.

    @classmethod
    def of(cls, X: Any) -> Placement:
        from .._sources.ranks import Ranks

        split = [i for i, each in enumerate(X.placements) if not each.is_replicate()]
        if len(split) > 1 or not all(X.placements[i].is_shard(0) for i in split):
            raise unsupported.PLACEMENT.error(f"X has placements {X.placements}.")
        group = X.device_mesh.get_group(split[0]) if split else None
        return cls(X, Ranks(group, X.to_local().device) if split else None)

    def own_part(self, given: Any, name: str) -> Any:
        """Select this rank's entries of an argument that has one for every row."""
        if is_dtensor(given) and given.placements == self.tensor.placements:
            return given.to_local()
        given = given.full_tensor() if is_dtensor(given) else given
        if self.ranks is None:
            return given
        own = self.tensor.to_local().shape[0]
        before, after = self.ranks.before_and_after(own)
        if not getattr(given, "ndim", isinstance(given, list | tuple)):
            return given
        if len(given) != before + own + after:
            raise ValueError(
                f"{name} has {len(given)} entries, and X has {before + own + after} "
                "rows on all ranks. Pass all of them, or a DTensor placed as X is."
            )
        return given[before : before + own]

    def wrap(self, result: Any) -> Any:
        X = self.tensor
        shape = result.shape if self.ranks is None else (X.shape[0], *result.shape[1:])
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        size = sys.modules["torch"].Size(shape)
        return type(X).from_local(
            result.contiguous(), X.device_mesh, X.placements, shape=size, stride=strides
        )


def raising_on_all_ranks(X: Any) -> AbstractContextManager[None]:
    """Raise an error on all of a DTensor's ranks, if it occurs on one."""
    ranks = Placement.of(X).ranks if is_dtensor(X) else None
    return nullcontext() if ranks is None else ranks.raising_on_all_ranks()


REMEDIES = "Reindex it like X to match by label, or pass its bare values to match by position."


class Samples(NamedTuple):
    """The shape and the labels of an input's rows."""

    # This is the shape of the stack and the sample axes, before they were flattened.
    shape: Shape
    axes: AxisRoles | None = None  # This is None if the source kept the input's own shape.
    library: str | None = None  # A frame gives its library and its index.
    frame_index: Any = None
    # xarray gives a name for each entry of `shape`, and the coordinates along those.
    dims: Dims = ()
    coordinates: Any = None
    by_name: bool = False  # Results are xarray objects too.
    # These label results in the data's layout. They are None if the input is scores.
    all_coordinates: Any = None
    placement: Placement | None = None

    @property
    def mesh(self) -> tuple[int, ...] | None:
        """The ranks that have these rows, if they are a DTensor's."""
        if self.placement is None:
            return None
        return tuple(self.placement.tensor.device_mesh.mesh.flatten().tolist())

    def labels(self) -> Any:
        """Return the rows' labels as a pandas index, or None."""
        if not self.dims:
            return None if self.frame_index is None else computed(self.frame_index)
        indexes = [self.coordinates.indexes.get(dim) for dim in self.dims]
        if len(indexes) == 1 or any(index is None for index in indexes):
            return indexes[0] if len(indexes) == 1 else None
        flat = [index.to_flat_index() for index in indexes]
        return import_module("pandas").MultiIndex.from_product(flat, names=self.dims)

    def times(self) -> Any:
        """Return the labels as numpy's local times or numbers, if they are either."""
        if (index := self.labels()) is None:
            return None
        index, pandas = as_index(index), import_module("pandas")
        if isinstance(index, pandas.PeriodIndex):
            index = index.to_timestamp()
        elif index.inferred_type in ("date", "datetime"):
            index = pandas.DatetimeIndex([pandas.Timestamp(x).tz_localize(None) for x in index])
        if isinstance(index, pandas.DatetimeIndex):
            return index.tz_localize(None).to_numpy()
        return np.asarray(index) if index.dtype.kind in "fiu" else None

    # Other arguments

    def align(self, given: Any, name: str) -> Any:
        """Check another argument's row labels.

        A DataArray's rows are moved to the front.
        """
        if is_data_array(given) and self.dims:
            return self._aligned_by_name(given, name)
        if is_data_array(given):
            theirs = given.indexes.get(given.dims[0]) if given.dims else None
        else:
            theirs = frames.index_of(given)
        own = None if theirs is None else self.labels()
        if own is not None and not are_equal_indexes(own, computed(theirs)):
            raise ValueError(
                f"{name} has another index than X, or the same in another order. {REMEDIES}"
            )
        return given

    def _aligned_by_name(self, given: Any, name: str) -> Any:
        sizes = dict(zip(self.dims, self.shape, strict=True))
        if given.dims and not sizes.keys() & set(given.dims):
            raise ValueError(
                f"{name} has dimensions {given.dims}, and the rows of X lie along "
                f"{self.dims}. Rename them, or pass its bare values."
            )
        for dim in sizes.keys() & set(given.dims):
            if given.sizes[dim] != sizes[dim]:
                raise ValueError(
                    f"Dimension {dim!r} of {name} has length {given.sizes[dim]}, and "
                    f"X's has {sizes[dim]}. {REMEDIES}"
                )
        for key, theirs in coordinates_along(given, self.dims).variables.items():
            own = self.coordinates.variables.get(key)
            if own is not None and not own.broadcast_equals(theirs):
                raise ValueError(
                    f"Coordinate {key!r} of {name} is not X's, or is in another order. {REMEDIES}"
                )
        lacking = {dim: size for dim, size in sizes.items() if dim not in given.dims}
        return given.expand_dims(lacking).transpose(*self.dims, ...)

    def weighted(self, source: BaseSource, given: Any) -> BaseSource:
        """Attach `sample_weight`, which has the shape of the sample axes."""
        if given is None:
            return source
        if self.placement is not None:
            given = self.placement.own_part(given, "sample_weight")
        given = self.align(given, "sample_weight")
        if self.axes is None:
            return source.weighted(given.data if is_data_array(given) else given)
        weights = as_array(computed(given), "sample_weight")
        stack = len(self.axes.stack)
        shape, rows = tuple(weights.shape), self.shape[stack:]
        if shape not in ((), rows, self.shape):
            raise ValueError(
                f"sample_weight has shape {shape}, and the sample axes of X have {self.shape}."
            )
        if not backend_of(weights).same_device(source.backend):
            # Reshape them on the host, since their own device is not the current one.
            weights = to_host(weights)
        flat = (*shape[: len(shape) - len(rows)], math.prod(rows)) if shape else ()
        return source.weighted(rearranged(weights, None, flat))

    # Results

    def wrap(self, result: Any) -> Any:
        """Restore the rows' shape and labels on scores, or on a value per row."""
        result = self._unflattened(result)
        if not self.by_name:
            return self._placed(result)
        return data_array(result, (*self.dims, COMPONENT)[: result.ndim], self.coordinates)

    def wrap_as_data(self, result: Any, features: Features) -> Any:
        """Restore the input's whole layout on flat rows of all d features."""
        result = self._unflattened(result)
        if self.by_name and features.grid is not None:
            own = self.coordinates if self.all_coordinates is None else self.all_coordinates
            return features.grid.wrap(result, self.dims, own, like_data=True)
        if self.axes is not None:
            result = rearranged(result, None, (*result.shape[:-1], *features.shape))
            result = rearranged(result, tuple(np.argsort(self.axes.order).tolist()))
        return self._placed(result)

    def _placed(self, result: Any) -> Any:
        return result if self.placement is None else self.placement.wrap(result)

    def require_all_here(self) -> None:
        if self.placement is not None and self.placement.ranks is not None:
            raise unsupported.ALL_ROWS_OF_RANKS.error()

    def _unflattened(self, result: Any) -> Any:
        if self.axes is None or len(self.axes.samples) == 1:
            return result
        return rearranged(result, None, (*self.shape, *result.shape[len(self.axes.stack) + 1 :]))

    def frame(self, library: str, table: Any, columns: Any, *, as_data: bool = False) -> Any:
        """Make a frame of a 2-D result. With `as_data`, it is oriented as the input."""
        values = to_host(as_array(computed(table), "the result"))
        index = self.labels()
        if as_data and self.are_columns:
            rows = range(values.shape[1]) if index is None else index
            return frames.frame(library, values, rows, columns)
        return frames.frame(library, values, columns, index)

    @property
    def are_columns(self) -> bool:
        return self.axes is not None and self.axes.order == (1, 0) and not self.by_name

    def table(self, result: Any, columns: Any, features: Features, *, as_data: bool = False) -> Any:
        """Make a frame if X or the fit was one, and the result is 2-D and not lazy."""
        library = self.library or (features.library if features.names else None)
        if library is None or self.by_name or is_dask(result) or result.ndim != 2:
            return result
        return self.frame(library, result, columns, as_data=as_data)

    def series(self, result: Any, name: str) -> Any:
        """Label one value for each row, also as a Series if the input was a frame."""
        if self.library is None or is_dask(result) or len(self.shape) != 1:
            return self.wrap(result)
        return frames.series(self.library, result, self.labels(), name)
