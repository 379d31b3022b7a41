"""Taking an input apart, into a source of flat rows and its row and column labels."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._platform.arrays import is_plain_tensor
from .._platform.releases import too_old
from .._platform.standard import Array, Shape
from .._platform.tracing import is_one_of_a_batch
from .._solve.checks import require_two_axes, require_width
from .._solve.source import COLUMNS, ROWS, BlockHint, Source
from .._sources import unsupported
from .._sources.base import UNKNOWN_LENGTH, AxisRoles, BaseSource
from .._sources.frames import is_column, listed
from .._sources.memory import in_memory
from .._sources.opening import as_source, flattened, side_by_side
from .._sources.values import Indices, computed, is_dask, rearranged
from .._sources.view import mapped
from . import frames
from .features import Features, labels_of_last_axis, scatter_into
from .grid import (
    COMPONENT,
    Dims,
    Grid,
    Variable,
    coordinates_along,
    is_data_array,
    is_dataset,
    is_xarray,
    variables_of,
)
from .names import Names
from .samples import Placement, Samples, is_dtensor


class Input(NamedTuple):
    """An input, taken apart."""

    source: BaseSource  # It is (..., n, d), with no weights and no feature skipped.
    # These are the input's own, which may have labels that the fit lacks.
    features: Features
    samples: Samples

    def weighted(self, given: Any) -> BaseSource:
        return self.samples.weighted(self.source, given)

    def feature_names(self, fitted: Features) -> Any:
        """Return names for a table's columns: this input's own, or else the fit's."""
        if len(fitted.shape) > 1:
            return None
        return (self.features if self.features.axis_names() else fitted).all_names()


def read_for_fit(
    X: Any, sample_axes: tuple[Any, ...] | None, batched: bool, masks_allowed: bool
) -> Input:
    """Read an input that defines a model's features."""
    if sample_axes is None and (type(X) is np.ndarray or is_plain_tensor(X)) and X.ndim > 1:
        source: BaseSource = in_memory(X)  # A plain array has no labels to take off.
        return Input(source, Features(source.shape[COLUMNS:]), Samples(source.shape[:COLUMNS]))
    if sample_axes is not None and isinstance(sample_axes[0], str):
        return _by_name(X, _first_grid(X, sample_axes, batched), masks_allowed)
    if is_dataset(X):
        raise unsupported.DATASET_WITHOUT_NAMES.error()
    source = _opened(X, masks_allowed)
    if 0 in source.vector_lengths and source.shape[ROWS]:
        raise ValueError("A column of vectors in X has only nulls or empty vectors. Drop it.")
    axes = None if sample_axes is None else _first_axes(sample_axes, source.shape, batched)
    return _by_position(X, source, axes)


def read_for_model(X: Any, fitted: Features, batched: bool, masks_allowed: bool) -> Input:
    """Read an input, and check that it has the fitted features."""
    # A plain array has no labels, and this shortcut matters for single rows.
    is_plain = type(X) is np.ndarray or (is_plain_tensor(X) and X.ndim > 1)
    if is_plain and fitted.sample_axes is None:
        source: BaseSource = in_memory(X)
        require_two_axes(shape := source.shape)
        require_width(shape, fitted.width)
        return Input(source, fitted, Samples(shape[:COLUMNS]))
    if is_xarray(X):
        if fitted.by_name and fitted.grid is not None:
            return _by_name(X, fitted.grid.found_in(X), masks_allowed)
        if is_dataset(X):
            raise TypeError("X is a Dataset, and the fit saw a single array.")
    source = _opened(X, masks_allowed)
    # Where all vectors are null, only the fit can tell their length.
    if source.vector_lengths.count(0) == 1:
        lacking = max(fitted.width - source.shape[COLUMNS], 0)
        lengths = tuple(lacking if x == 0 else x for x in source.vector_lengths)
        source = as_source(X, vector_lengths=lengths)
    axes = None if fitted.sample_axes is None else _later_axes(fitted, source.shape, batched)
    found = _by_position(X, source, axes)
    own, theirs = fitted.names, found.features.names
    may_be_transposed = axes is None and source.shape[-2:-1] == fitted.shape != source.shape[-1:]
    # Otherwise the names say more of a mismatch than the width does.
    if may_be_transposed and own and theirs and set(own.keys).isdisjoint(theirs.keys):
        require_width(source.shape, fitted.width)
    fitted.require_same_labels(found.features)
    if axes is None:
        require_width(source.shape, fitted.width)
    elif found.features.shape != fitted.shape:
        pairs = zip(axes.features, found.features.shape, fitted.shape, strict=True)
        axis, length, expected = next(each for each in pairs if each[1] != each[2])
        raise ValueError(
            f"Axis {axis} of X has length {length}, and PCA is expecting {expected}: X "
            f"has shape {source.shape}, and the features {fitted.shape}."
        )
    return found


def _opened(X: Any, masks_allowed: bool) -> BaseSource:
    bare = X.data if is_data_array(X) else X.to_local() if is_dtensor(X) else X
    return as_source(bare, masks_allowed=masks_allowed)


def _by_position(X: Any, source: BaseSource, axes: AxisRoles | None) -> Input:
    """Read by axis numbers.

    With no `axes`, the last holds the features, unflattened.
    """
    source = source if axes is None else source.with_row_count()
    shape = source.shape
    if axes is None and len(shape) == 1 and is_one_of_a_batch(X):
        axes = AxisRoles.in_order(0, 0, 1)
    if axes is None:
        require_two_axes(shape)
    roles = axes or AxisRoles.in_order(0, len(shape) - 1, 1)
    flat = flattened(source, axes) if axes else source
    rows = roles.stack + roles.samples
    features = Features(tuple(shape[axis] for axis in roles.features), axes and axes.samples)
    samples = Samples(tuple(shape[axis] for axis in rows), axes)

    names = _labels_of_items(X)
    if names and roles.features == (len(shape) - 1,):
        features = replace(features, names=names)
    if is_data_array(X):
        dims, own = (tuple(X.dims[i] for i in group) for group in (rows, roles.features))
        features = replace(features, grid=Grid.of(X, (Variable.of(X, own),)))
        samples = samples._replace(dims=dims, coordinates=coordinates_along(X, dims))
    elif is_dtensor(X):
        placement = Placement.of(X)
        if placement.ranks is not None and roles.samples[:1] != (0,):
            raise unsupported.PLACEMENT.error()
        flat.ranks, samples = placement.ranks, samples._replace(placement=placement)
    elif library := frames.library_of(X):
        labels = [frames.index_of(X), frames.columns_of(X, source)]
        names = (
            features.names
            if (given := computed(labels[roles.features[0]])) is None
            else Names(given)
        )
        features = replace(features, names=names, library=library)
        samples = samples._replace(library=library, frame_index=labels[rows[0]] if rows else None)
    return Input(flat, features, samples)


def _labels_of_items(X: Any) -> Names | None:
    """Return the labels that the Series, frames or DataArrays in a list share, or else raise."""
    holds_objects = getattr(X, "ndim", 0) == 1 and str(X.dtype) == "object" and not is_dask(X)
    if not (isinstance(X, list | tuple) or holds_objects):
        return None
    first = None
    for place, item in enumerate(X):
        if type(item) not in (list, np.ndarray, float) and (own := labels_of_last_axis(item)):
            first = first or own
            if not first.are_same(own):
                raise ValueError(
                    f"Item {place} of X has other labels than the first, or has them in another "
                    "order. Make one table of them, as pandas.DataFrame does, which matches labels."
                )
    return first if first and first.keys != tuple(range(len(first.keys))) else None


def _by_name(X: Any, grid: Grid, masks_allowed: bool) -> Input:
    """Read xarray input by its dimensions' names, in whatever order they come."""
    arrays, first = grid.matching_arrays(X, "X"), grid.variables[0]
    others = grid.stack + first.features
    dims = grid.stack + tuple(dim for dim in first.dims if dim not in others)
    if COMPONENT in dims + grid.features:
        raise ValueError(f"X has a dimension {COMPONENT!r}, as scores do. Rename it.")
    for variable in grid.variables:
        if set(dims + variable.features) != set(variable.dims):
            raise ValueError(
                f"The variable {variable.name!r} of X has dimensions {variable.dims}, "
                f"and the rows lie along {dims}. Drop it, or make it a coordinate."
            )
    stored = [
        x.variable.transpose(*dims, *each.features).data
        for x, each in zip(arrays, grid.variables, strict=True)
    ]
    count, stack = len(dims), len(grid.stack)
    if grid.is_dataset:
        source, positions = side_by_side(stored, count), range(stack, count)
    else:
        source = as_source(stored[0], masks_allowed=masks_allowed)
        positions = X.get_axis_num(dims[stack:])
    axes = AxisRoles.in_order(stack, count - stack, len(grid.shape))
    features = Features(grid.shape, tuple(positions), grid=grid, by_name=True)
    samples = Samples(
        tuple(X.sizes[dim] for dim in dims),
        axes,
        dims=dims,
        coordinates=coordinates_along(X, dims, scalars=True),
        by_name=True,
        all_coordinates=X.coords,
    )
    return Input(flattened(source, axes), features, samples)


def _first_grid(X: Any, samples: Dims, batched: bool) -> Grid:
    """Check named `sample_axes` against X. The other dimensions are features."""
    if not is_xarray(X):
        raise TypeError(
            f"sample_axes names {samples[0]!r}, and only a DataArray or Dataset "
            f"has named dimensions; got {type(X).__name__}. Give axis numbers."
        )
    if not (arrays := variables_of(X)):
        raise ValueError("X is a Dataset without variables.")
    for name, array in arrays.items():
        which = f"its variable {name!r}" if is_dataset(X) else "X"
        if lacking := [dim for dim in samples if dim not in array.dims]:
            raise ValueError(
                f"sample_axes names {lacking[0]!r}, and {which} has only {array.dims}."
            )
        if array.dtype.kind not in "biufcO" and is_dataset(X):
            raise TypeError(f"PCA needs numbers, and {which} holds {array.dtype}. Drop it.")
    first = next(iter(arrays.values()))
    if batched and first.dims[0] in samples and first.ndim > 2:
        raise _no_stack(samples, "X.transpose with the stack's dimensions first")
    if is_dataset(X):
        stack = first.dims[: min(first.get_axis_num(samples))] if batched else ()
    else:
        axes = _first_axes(X.get_axis_num(samples), X.shape, batched)
        stack = first.dims[: len(axes.stack)]
    return Grid.of_features(X, samples, stack)


def _first_axes(given: tuple[int, ...], shape: Shape, batched: bool) -> AxisRoles:
    """Check numbered `sample_axes` against a shape, and give each axis its role."""
    count = len(shape)
    for axis in given:
        if not -count <= axis < count:
            raise ValueError(f"sample_axes has axis {axis}, and X has shape {shape}.")
    samples = sorted(axis % count for axis in given)
    for axis in samples:
        if samples.count(axis) > 1:
            raise ValueError(f"sample_axes names axis {axis} more than once.")
    axes = _axes_around(tuple(samples), count, batched)
    if not axes.features:
        raise ValueError(f"sample_axes={given} leaves no feature axis in X, of shape {shape}.")
    if batched and not axes.stack and count > 2:
        other, moved = axes.features[0], tuple(x + (x < axes.features[0]) for x in samples)
        raise _no_stack(given, f"moveaxis(X, {other}, 0) with sample_axes={moved}")
    return axes


def _no_stack(samples: tuple[Any, ...], example: str) -> ValueError:
    return ValueError(
        "batched=True fits one model for each index of the axes before the first sample axis, and "
        f"sample_axes={samples} leaves none there. Move the stack's axes to the front, as in "
        f"{example}, or drop batched for one joint model."
    )


def _axes_around(samples: tuple[int, ...], count: int, batched: bool) -> AxisRoles:
    stack = tuple(range(samples[0] if batched else 0))
    features = tuple(axis for axis in range(count) if axis not in stack + samples)
    return AxisRoles(stack, samples, features)


def _later_axes(fitted: Features, shape: Shape, batched: bool) -> AxisRoles:
    """Give each axis of a new input its role.

    If the features came last in the fit, any number of leading axes may count rows.
    """
    samples, features = fitted.sample_axes or (0,), len(fitted.shape)
    stack = samples[0] if batched else 0
    count = stack + len(samples) + features
    axes = _axes_around(samples, count, batched)
    if axes.order == tuple(range(count)) and len(shape) >= stack + features:
        return AxisRoles.in_order(stack, len(shape) - stack - features, features)
    if len(shape) != count:
        raise ValueError(f"X has shape {shape}, and the fit's layout needs {count} axes.")
    return axes


def read_extra_variables(given: Any, samples: Samples, name: str) -> tuple[Array, Features]:
    """Read other variables for the same rows, as a dense matrix and its labels."""
    if is_dataset(given):
        raise TypeError(f"{name} is a Dataset. Pass one of its variables at a time.")
    samples.require_all_here()
    given = given.full_tensor() if is_dtensor(given) else given
    given = computed(samples.align(given, name))
    if is_column(given) and hasattr(given, "to_frame"):
        given = given.to_frame()
    source = as_source(computed(given.data) if is_data_array(given) else given)
    count = len(samples.shape)
    rows = zip(source.shape, samples.shape, strict=False)
    if (
        source.density is not None
        or len(source.shape) < count
        or any(a != b != UNKNOWN_LENGTH for a, b in rows)
    ):
        raise ValueError(
            f"{name} has shape {source.shape}; it must be dense, with leading axes "
            f"{samples.shape} as the rows of X have."
        )
    features = Features(source.shape[count:])
    if is_data_array(given) and samples.by_name:
        if not hasattr(given, "drop_attrs"):
            raise too_old("xarray")
        grid = Grid.of_features(given.rename(None).drop_attrs(deep=False), samples.dims)
        features = replace(features, grid=grid, by_name=True)
    elif (library := frames.library_of(given)) and (
        names := frames.columns_of(given, source)
    ) is not None:
        features = replace(features, names=Names(names), library=library)
    return rearranged(
        source.whole(), None, (math.prod(source.shape[:count]), features.width)
    ), features


def read_scores(
    given: Any, fitted: Features, names: Sequence[str], batched: bool, masks_allowed: bool
) -> Input:
    """Read scores for `inverse_transform`, matching any labels with these `names`."""
    by_name = fitted.by_name and is_data_array(given)
    if is_data_array(given) and (by_name or COMPONENT in given.coords):
        if COMPONENT not in (*given.dims, *given.coords):
            raise ValueError(f"Scores need a dimension {COMPONENT!r}; got {given.dims}.")
        stack = fitted.grid.stack if by_name and fitted.grid else ()
        given = given if COMPONENT in given.dims else given.expand_dims(COMPONENT)
        given = given.transpose(*stack, ..., COMPONENT)
    source = _opened(given, masks_allowed)
    shape, axes = source.shape, None
    if fitted.sample_axes is not None and shape:
        layout = (
            _later_axes(fitted, (*shape[:COLUMNS], *fitted.shape), batched) if not by_name else None
        )
        count = len(layout.stack) if layout else len(stack)
        axes = AxisRoles.in_order(count, len(shape) - 1 - count, 1)
    source, found, samples = _by_position(given, source, axes)
    if by_name and fitted.grid is not None:
        fitted.grid.require_same(Grid.of(given, (), stack), "the scores")
        samples = samples._replace(
            by_name=True, coordinates=coordinates_along(given, samples.dims, scalars=True)
        )
    elif axes is not None:
        samples = samples._replace(axes=layout)

    numbered = found.grid is not None and found.grid.features == (COMPONENT,)
    labels = found.axis_names()
    places = None if labels is None else _places(labels.keys, names, numbered)
    if places is None:
        require_width(shape, len(names), "components")
    elif list(places) != list(range(len(names))):
        among_all = partial(_among_all, places, len(names))
        source = mapped(source, among_all, width=len(names), stored_epsilons=None)
    return Input(source, fitted, samples)


def _places(labels: Sequence[Any], names: Sequence[str], numbered: bool) -> Indices | None:
    """Find the component that each label stands for, or None for foreign labels."""
    stem = re.escape(names[0].removesuffix("0")) if names else "pca"
    ours = [
        (numbered and not isinstance(x, str)) or bool(re.fullmatch(rf"{stem}\d+", str(x)))
        for x in labels
    ]
    if not any(ours):
        _require_counting_up(labels)
        return None
    known: dict[Any, int] = {name: i for i, name in enumerate(names)}
    known |= {i: i for i in range(len(names))} if numbered else {}
    if unknown := [repr(label) for label in labels if label not in known]:
        raise ValueError(
            f"The scores have {listed(unknown)}, and this PCA has only "
            f"{len(names)} components, counted from 0. Drop the others."
        )
    if len(set(labels)) < len(labels):
        raise ValueError("The scores have a component more than once.")
    return np.array([known[label] for label in labels])


def _require_counting_up(labels: Sequence[Any]) -> None:
    """Check that labels such as PC1, PC2 are in order, since they go by position."""
    found = [re.fullmatch(r"(.*?)(\d+)", str(label)) for label in labels]
    parts = [(match[1], int(match[2]) - i) for i, match in enumerate(found) if match]
    numbered = len(parts) == len(found) and len({stem for stem, _ in parts}) == 1
    if numbered and len(set(parts)) > 1:
        raise ValueError(
            "The scores' columns are in another order, or have a gap: "
            f"{listed(list(map(repr, labels)))}. Put the first component first."
        )


def _among_all(places: Indices, count: int, slab: Source, axis: int) -> Array:
    hint = BlockHint(ROWS, slab.dtype, dense_width=count)
    return slab.map(lambda block: scatter_into(block.dense(slab.dtype), places, count, 0.0), hint)
