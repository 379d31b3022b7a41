"""How a model's features are laid out and labelled, which the solver never sees."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import Backend, backend_of
from .._platform.host import move, to_host
from .._platform.standard import Array, Shape
from .._platform.tracing import is_recorded
from .._solve.source import COLUMNS
from .cells import as_array, computed, float_type_on
from .frames import plain_names, require_same_names
from .gathered import Axes, Indices, columns_of
from .grid import Grid, is_labelled
from .table import Names


@dataclass(frozen=True, eq=False)
class Layout:
    shape: Shape  # of the features
    sample_axes: Axes | None = None  # of the fitted array, if they were named
    names: Names | None = None
    frames: str = "pandas"  # the library that the names came from
    grid: Grid | None = None
    weights: NDArray[np.float64] | None = None  # (d,)
    empty: NDArray[np.bool_] | None = None  # (d,): wholly NaN, under missing="skip"

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def features_last(self) -> bool:
        axes = self.sample_axes or ()
        return axes == tuple(range(len(axes)))

    @property
    def kept(self) -> Indices | None:
        """The features that the model holds, unless it holds all."""
        return None if self.weights is None and self.empty is None else self._kept

    @cached_property
    def _kept(self) -> Indices | None:
        flags = np.ones(self.width, bool) if self.weights is None else self.weights > 0
        flags = flags if self.empty is None else flags & ~self.empty
        return None if flags.all() else np.flatnonzero(flags)

    @cached_property
    def _places(self) -> Indices:
        """Of each feature among the kept. Just past them, for a skipped one."""
        assert self.kept is not None
        places = np.full(self.width, len(self.kept))
        places[self.kept] = np.arange(len(self.kept))
        return places

    def compressed(self, x: Array, axis: int = COLUMNS) -> Array:
        return x if self.kept is None else columns_of(x, self.kept, axis)

    def expanded(self, x: Array, fill: float, axis: int = COLUMNS) -> Array:
        """Put the skipped features back into an axis, counted from the end."""
        if self.kept is None:
            return x
        backend, shape = backend_of(x), list(x.shape)
        shape[axis] = 1
        padded = backend.xp.concat(
            [x, backend.full((*shape,), fill, x.dtype)], axis=axis
        )
        return columns_of(padded, self._places, axis)

    def roots_on(self, backend: Backend) -> Array | None:
        """Of the kept features' weights, as a row."""
        if self.weights is None:
            return None
        weights = self.weights[self.kept].reshape(1, -1)
        return move(np.sqrt(weights), backend, backend.wide)

    def name(self, index: int) -> str:
        """Of a feature, by its flat position among all."""
        position = tuple(map(int, np.unravel_index(index, self.shape)))
        if self.grid is not None:
            return self.grid.describe(position)
        if self.names is not None:
            return str(self.names[index])
        return f"x{index}" if len(position) == 1 else f"x{list(position)}"

    def describe(self, column: int) -> str:
        """For an error, from a position among the kept features."""
        index = column if self.kept is None else int(self.kept[column])
        if self.grid is None and len(self.shape) == 1:
            return f"column {index if self.names is None else repr(self.names[index])}"
        return f"feature {self.name(index)}"

    def with_weights(self, given: Any) -> Layout:
        if given is None:
            return self if self.weights is None else replace(self, weights=None)
        weights = self.weights_from(given)
        if not np.all(valid := np.isfinite(weights) & (weights >= 0)):
            raise ValueError(
                "feature_weight has a negative, NaN or infinite value at "
                f"{self.name(int(np.argmin(valid)))}; each must be a finite number of "
                "at least 0."
            )
        if not weights.any():
            raise ValueError("Every feature_weight is zero, which skips all features.")
        same = self.weights is not None and np.array_equal(weights, self.weights)
        return self if same else replace(self, weights=weights)

    def weights_from(self, given: Any) -> NDArray[np.float64]:
        if is_labelled(given) and self.grid is not None:
            given = self.grid.spread(given, self.shape, "feature_weight")
        if (
            self.names is not None
            and hasattr(given, "index")
            and hasattr(given, "iloc")
        ):
            require_same_names(
                plain_names(given.index), self.names, "feature_weight's labels"
            )
        if is_recorded(given):
            raise TypeError(
                "feature_weight is a constant: it cannot be traced or take a gradient. "
                "Pass a numpy array, or a detached tensor."
            )
        weights = as_array(computed(given), "feature_weight")
        float_type_on(backend_of(weights), weights.dtype, "feature_weight")
        try:
            return np.broadcast_to(to_host(weights), self.shape).astype(float).ravel()
        except ValueError:
            raise ValueError(
                f"feature_weight has shape {tuple(weights.shape)}, which does not "
                f"broadcast to the features' shape {self.shape}."
            ) from None

    def require_features(self, shape: Shape, axes: Axes) -> None:
        """Of an input, whose feature axes are these."""
        for axis, length in zip(axes, self.shape, strict=True):
            if shape[axis] != length:
                raise ValueError(
                    f"Axis {axis} of X has length {shape[axis]}, and PCA is expecting "
                    f"{length}: X has shape {shape}, and the features {self.shape}."
                )

    def joined(self, other: Layout, purpose: str = "merge") -> Layout:
        """The layout of two models together, which must agree."""
        require_same_names(other.names, self.names)
        if self.width != other.width:
            raise ValueError(
                f"{purpose} needs models of equal width: the second has {other.width} "
                f"features, and the first is expecting {self.width}."
            )
        dims = [each.grid.features for each in (self, other) if each.grid]
        if self.shape != other.shape or len(set(dims)) > 1:
            found = dims if self.shape == other.shape else [self.shape, other.shape]
            raise ValueError(
                f"{purpose} needs equal features; got {found[0]} and {found[1]}."
            )
        if self.grid and other.grid:
            self.grid.require_coordinates(other.grid.coordinates, "the other model")
        for name, what in [
            ("weights", "feature_weight"),
            ("empty", "skipped features"),
        ]:
            ours, theirs = getattr(self, name), getattr(other, name)
            if not np.array_equal(ours, theirs):
                first = int(np.argmax(ours != theirs))
                raise ValueError(
                    f"{purpose} needs equal {what}; they differ at {self.name(first)}."
                )
        labelled = self.names or (
            self.grid and (self.grid.coordinates or not other.grid)
        )
        return self if labelled else other
