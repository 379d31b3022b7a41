"""The features of a model: their shape, labels and weights, and which are skipped."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import Backend, backend_of, cast
from .._platform.dtypes import float_type_on
from .._platform.host import move, to_host
from .._platform.standard import Array, Shape
from .._platform.tracing import is_in_graph
from .._solve.source import COLUMNS
from .._sources.base import BaseSource
from .._sources.frames import is_frame
from .._sources.values import Indices, as_array, computed, rearranged, take
from .._sources.view import selected
from . import frames
from .grid import COMPONENT, Grid, is_data_array, is_dataset, is_xarray
from .names import Names

# A weight that is below 0 by at most this share of the largest is only rounding. For
# example, the cosine of 90° is -4e-8 in float32.
ROUNDING_OF_WEIGHTS = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """All that is known of a model's features, apart from their statistics."""

    shape: Shape
    # These are axes of the fitted array, and None unless the user gave them.
    sample_axes: tuple[int, ...] | None = None
    names: Names | None = None  # A frame gives these.
    library: str = "pandas"  # Results with names are frames of this library.
    grid: Grid | None = None  # xarray gives this.
    # xarray's dimensions are matched by name, and results are labelled.
    by_name: bool = False
    weights: NDArray[np.float64] | None = None  # This is `feature_weight`, (d,).
    # These features were NaN in every fitted row, (d,).
    empty: NDArray[np.bool_] | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def are_labelled(self) -> bool:
        return self.by_name or self.names is not None

    # Skipped features

    @property
    def kept(self) -> Indices | None:
        """The indices of the features that are not skipped, or None if all are."""
        return None if self.weights is None and self.empty is None else self._kept

    @cached_property
    def _kept(self) -> Indices | None:
        flags = np.ones(self.width, bool) if self.weights is None else self.weights > 0
        flags = flags if self.empty is None else flags & ~self.empty
        return None if flags.all() else np.flatnonzero(flags)

    def kept_of(self, source: BaseSource) -> BaseSource:
        """Drop the skipped features from a source. Its errors name the others."""
        if self.kept is not None:
            source = selected(source, self.kept)
        elif self.sample_axes is None and self.names is None and self.grid is None:
            return source
        return replace(source, describe=self._describe_kept)

    def compressed(self, x: Array, axis: int = COLUMNS) -> Array:
        """Drop the skipped features from an axis, which is counted from the end."""
        return x if self.kept is None else take(x, self.kept, axis)

    def expanded(self, x: Array, fill: float, axis: int = COLUMNS) -> Array:
        """Put the skipped features back into an axis, with the value `fill`."""
        return x if self.kept is None else scatter_into(x, self.kept, self.width, fill, axis)

    # Weights

    def sqrt_weights_on(self, backend: Backend) -> Array | None:
        """Return the square roots of the kept features' weights, as a row."""
        if self.weights is None:
            return None
        weights = self.weights[self.kept].reshape(1, -1)
        return move(np.sqrt(weights), backend, backend.widest_float)

    def with_weights(self, given: Any) -> Features:
        """Attach a user's `feature_weight`, after checking it."""
        if given is None:
            return self if self.weights is None else replace(self, weights=None)
        weights = self._flat_weights(given)
        least = -ROUNDING_OF_WEIGHTS * np.max(weights, initial=0, where=np.isfinite(weights))
        if not np.all(valid := np.isfinite(weights) & (weights >= least)):
            raise ValueError(
                "feature_weight has a negative, NaN or infinite value at "
                f"{self.name(int(np.argmin(valid)))}; each must be a finite number of "
                "at least 0."
            )
        if not (weights := weights.clip(0)).any():
            raise ValueError("Every feature_weight is zero, which skips all features.")
        same = self.weights is not None and np.array_equal(weights, self.weights)
        return self if same else replace(self, weights=weights)

    def _flat_weights(self, given: Any) -> NDArray[np.float64]:
        name, shape = "feature_weight", self.shape
        if is_xarray(given) and self.grid is not None:
            given, shape = self.grid.broadcast(given, name), (self.width,)
        elif is_dataset(given):
            raise TypeError(f"{name} is a Dataset, and X is not.")
        elif (own := self.axis_names()) and (theirs := labels_of_last_axis(given)):
            own.require_same(theirs, f"{name}'s labels")
        if is_in_graph(given):
            raise TypeError(
                f"{name} is a constant: it cannot be traced or take a gradient. Pass a "
                "numpy array, or a detached tensor."
            )
        weights = as_array(computed(given), name)
        float_type_on(backend_of(weights), weights.dtype, name)
        try:
            return np.broadcast_to(to_host(weights), shape).astype(float).ravel()
        except ValueError:
            raise ValueError(
                f"{name} has shape {tuple(weights.shape)}, which does not broadcast "
                f"to the features' shape {self.shape}."
            ) from None

    # Names

    def name(self, index: int) -> str:
        """Name a feature, given its flat position among all features."""
        if self.names is not None:
            return str(self.names.keys[index])
        if self.by_name and self.grid is not None:
            return self.grid.describe(index)
        position = [*map(int, np.unravel_index(index, self.shape))]
        return f"x{index}" if len(position) == 1 else f"x{position}"

    def all_names(self) -> Any:
        """Return the original labels, or else a generated name for each feature."""
        names = self.axis_names()
        return names.original if names else [*map(self.name, range(self.width))]

    def are_vectors_of(self, columns: Any) -> bool:
        """Tell whether the features are the entries of these columns, some of them vectors."""
        if self.names is None or len(columns) == self.width:
            return False
        stems = (re.sub(r"\[\d+\]$", "", str(key)) for key in self.names.keys)
        return list(dict.fromkeys(stems)) == list(map(str, columns))

    def _describe_kept(self, column: int) -> str:
        index = column if self.kept is None else int(self.kept[column])
        if self.by_name or len(self.shape) > 1:
            return f"feature {self.name(index)}"
        return f"column {self.names.keys[index] if self.names else index!r}"

    def axis_names(self) -> Names | None:
        """Return the labels of a frame, a Dataset or a lone feature dimension."""
        if self.names is not None or self.grid is None or len(self.shape) > 1:
            return self.names
        if self.grid.is_dataset:
            return Names([*map(self.grid.describe, range(self.width))])
        dim = self.grid.features[0]
        named = any(each.name == dim for each in self.grid.coordinates)
        return Names(self.grid.labelled().indexes[dim]) if named else None

    # Matching other input

    def require_same_labels(self, other: Features, name: str = "X") -> None:
        """Raise if the labels that both have do not agree."""
        if self.grid is not None and other.grid is not None:
            own, theirs = self.grid.features, other.grid.features
            moved = set(own) & set(other.grid.variables[0].dims) - {
                a for a, b in zip(own, theirs, strict=False) if a == b
            }
            # xarray's default names, such as "dim_1", only count the axes, and X may
            # have more.
            counted = {len(x.variables[0].dims) for x in (self.grid, other.grid)}
            if moved and not (len(counted) > 1 and own[0].startswith("dim_")):
                raise ValueError(
                    f"The features of {name} lie along {theirs}, and the fit's along "
                    f"{own}. Transpose it, or give sample_axes as names."
                )
            self.grid.require_same(other.grid.renamed(dict(zip(theirs, own, strict=False))), name)
        elif (self.names or self.grid) and (other.names or other.grid):
            own_names, their_names = self.axis_names(), other.axis_names()
            if own_names and their_names:
                own_names.require_same(their_names)

    def with_labels_of(self, other: Features) -> Features:
        """Adopt the labels of a batch, if the stream has seen none so far."""
        if self.names is None and other.names is not None:
            return replace(self, names=other.names, library=other.library)
        if other.grid and not (self.grid and (self.grid.coordinates or not other.grid.coordinates)):
            return replace(self, grid=other.grid)
        return self

    def require_labels_of(self, feature_weight: Any, earlier: Features) -> None:
        """Check weights that went by position, now that the features have gained labels."""
        if self.names is not earlier.names or self.grid is not earlier.grid:
            self.require_weights(feature_weight, "Matching by label")

    def joined(self, other: Features, purpose: str = "merge") -> Features:
        """Check that two models have the same features, and combine their labels."""
        if other is self:
            return self
        if self.width != other.width and not (self.names and other.names):
            raise ValueError(
                f"{purpose} needs models of equal width: the second has {other.width} "
                f"features, and the first is expecting {self.width}."
            )
        descriptions = [each._description() for each in (self, other) if each.by_name]
        if len(set(descriptions)) > 1:
            raise ValueError(
                f"{purpose} needs equal features in the same order; got "
                f"{descriptions[0]} and {descriptions[1]}."
            )
        self.require_same_labels(other, "the other model")
        if self.shape != other.shape:
            raise ValueError(f"{purpose} needs equal features; got {self.shape} and {other.shape}.")
        for what, ours, theirs in [
            ("feature_weight", self.weights, other.weights),
            ("skipped features", self.empty, other.empty),
        ]:
            if not np.array_equal(ours, theirs):  # type: ignore[arg-type]
                first = self.name(int(np.argmax(ours != theirs)))
                raise ValueError(f"{purpose} needs equal {what}; they differ at {first}.")
        return self.with_labels_of(other)

    def require_weights(self, given: Any, purpose: str = "merge") -> None:
        """Check the `feature_weight` of a model without rows against these."""
        self.joined(self.with_weights(given), purpose)

    def _description(self) -> str:
        assert self.grid is not None
        variables = [f"{x.name}{list(x.features)}" for x in self.grid.variables]
        return ", ".join(variables if self.grid.is_dataset else self.grid.features)

    # Labelling results

    def label(
        self, values: Any, axis: int | None, components: Sequence[str], heading: str = "feature"
    ) -> Any:
        """Implement `PCA.label`. An axis as long as `components` takes those names."""
        values = as_array(computed(values), "values")
        backend, shape = backend_of(values), tuple(values.shape)
        axis = _feature_axis(shape, self.width, axis)
        if self.kept is not None:
            floats = cast(values, float_type_on(backend, values.dtype, "values"))
            last = axis - len(shape)
            values = self.expanded(self.compressed(floats, last), np.nan, last)

        others = [i for i in range(len(shape)) if i != axis]
        if self.by_name and self.grid is not None:
            stack = self.grid.stack if axis >= len(self.grid.stack) else ()
            dims = [*stack, *(f"dim_{i}" for i in others[len(stack) :])]
            for place in range(len(stack), len(others)):
                if shape[others[place]] == len(components) and COMPONENT not in dims:
                    dims[place] = COMPONENT
            return self.grid.wrap(values, tuple(dims), axis=axis)
        if self.names is None or len(shape) > 2:
            return rearranged(values, None, (*shape[:axis], *self.shape, *shape[axis + 1 :]))

        names, table = self.names.original, np.array(to_host(values), ndmin=2)
        if not others and self.library == "pandas":
            return frames.series(self.library, table[0], names, None)
        count = shape[others[0]] if others else 1
        across = components if others and count == len(components) else range(count)
        if others == [1]:
            return frames.frame(self.library, table, across, names, heading)
        return frames.frame(self.library, table, names, across)


def labels_of_last_axis(given: Any) -> Names | None:
    """Return the labels of an argument that has a value, or a column, per feature."""
    if is_data_array(given):
        labels = given.indexes.get(given.dims[-1]) if given.dims else None
    elif is_frame(given):
        is_arrow = frames.library_of(given) == "pyarrow"
        labels = given.column_names if is_arrow else given.columns
    else:
        labels = frames.index_of(given)
    return None if labels is None else Names(computed(labels))


def scatter_into(x: Array, places: Indices, length: int, fill: float, axis: int = COLUMNS) -> Array:
    """Lengthen an axis, with x's entries at these places and `fill` elsewhere."""
    backend = backend_of(x)
    shape = list(x.shape)
    origins = np.full(length, len(places))
    shape[axis], origins[places] = 1, np.arange(len(places))
    padded = backend.xp.concat([x, backend.full((*shape,), fill, x.dtype)], axis=axis)
    return take(padded, origins, axis)


def _feature_axis(shape: Shape, d: int, axis: int | None) -> int:
    """Find the axis of length d, and raise if that is ambiguous."""
    fitting = [i for i, length in enumerate(shape) if length == d]
    if axis is None and len(fitting) > 1:
        raise ValueError(
            f"values has shape {shape}, with several axes of length d = {d}. Say which "
            "holds the features with axis=."
        )
    chosen = [i for i in fitting if axis in (None, i, i - len(shape))]
    if not chosen:
        which = "no axis" if axis is None else f"no axis {axis}"
        raise ValueError(f"values has shape {shape}, and {which} of length d = {d}.")
    return chosen[0]
