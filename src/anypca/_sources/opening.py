"""Any unlabelled input becomes a source here, and then a matrix or a stack of them.

The rarer kinds are imported on first use, which keeps `import anypca` quick.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._platform.backend import NUMPY, instance_of
from .._platform.buffers import is_contiguous
from .._platform.tracing import is_recorded
from . import files, unsupported
from .arrays import ArraySource
from .base import Axes, BaseSource
from .frames import frame_source
from .memory import in_memory
from .slabs import COPIED_WHOLE, IndexedSource, SideBySide
from .values import float_type, is_dask, rearranged


def as_source(
    given: Any,
    *,
    masks_allowed: bool = False,
    vector_lengths: tuple[int | None, ...] = (),
) -> BaseSource:
    """A source of any shape. If masks are allowed, masked values are NaN."""
    if type(given) is np.ndarray:
        return in_memory(given)
    if isinstance(given, BaseSource):
        return given
    if is_dask(given):
        from .dask import dask_source

        return dask_source(given, masks_allowed=masks_allowed)
    if _is_sharded_by_rows(given):
        from .shards import shard_source

        return shard_source(given)
    if files.is_array_file(given):
        return files.array_file_source(given, masks_allowed=masks_allowed)
    if files.is_sparse_file(given):
        return files.sparse_file_source(given)
    if files.is_lazy_frame(given):
        return files.lazy_frame_source(given, vector_lengths)
    if vector_lengths:
        return frame_source(given, vector_lengths=vector_lengths)
    if instance_of(given, "anndata", "AnnData"):
        raise unsupported.ANNDATA.error()
    if (
        instance_of(given, "numpy.ma", "MaskedArray")
        and given.size > COPIED_WHOLE
        and np.ma.is_masked(given)
    ):
        return IndexedSource(
            given, float_type(given.dtype, "X"), NUMPY, masks_allowed=masks_allowed
        )
    return in_memory(given, masks_allowed=masks_allowed)


def _is_sharded_by_rows(given: Any) -> bool:
    if not instance_of(given, "jax", "Array") or is_recorded(given):
        return False
    if not given.is_fully_addressable:
        raise unsupported.SEVERAL_HOSTS.error()
    own = given.sharding.shard_shape(given.shape)
    return len(own) > 1 and own[0] < given.shape[0] and own[1:] == given.shape[1:]


def side_by_side(arrays: Sequence[Any], leading: int) -> BaseSource:
    """Arrays that share their leading axes, with all their other axes as one last."""
    floats: list[Any] = [float_type(array.dtype, "X") for array in arrays]
    joined: Any = SideBySide(arrays, leading)
    epsilons: Any = np.repeat([[*map(NUMPY.epsilon, floats)]], joined.widths, axis=1)
    dtype = np.result_type(*floats)
    if any(map(is_dask, arrays)):
        shapes = [(*joined.shape[:-1], width) for width in joined.widths]
        flat = [
            x.reshape(shape).astype(dtype)
            for x, shape in zip(arrays, shapes, strict=True)
        ]
        source = as_source(sys.modules["dask.array"].concatenate(flat, axis=-1))
    elif math.prod(joined.shape) <= COPIED_WHOLE:
        source = as_source(joined[(slice(None),) * (leading + 1)].astype(dtype))
    else:
        source = IndexedSource(joined, dtype, NUMPY)
    return replace(source, stored_epsilons=epsilons)


def flattened(source: BaseSource, axes: Axes) -> BaseSource:
    """With shape (..., n, d), and without a whole copy of a large array."""
    if axes == Axes.in_order(len(axes.stack), 1, 1):
        return source
    if not source.gives_columns and source.ranks is None and axes.samples[:1] != (0,):
        source = in_memory(source.cells)  # Its shards are not of rows after all.
    epsilons, turned = source.stored_epsilons, axes.features != (len(source.shape) - 1,)
    if isinstance(source, ArraySource) and _would_be_copied(source, axes):
        source = IndexedSource(source.cells, source.dtype, source.backend)
    flat = source.flattened(axes)
    if epsilons is not None and turned:  # Each feature now has values of every type.
        coarsest = float(flat.backend.xp.max(epsilons))
        epsilons = flat.backend.full((1, flat.shape[-1]), coarsest)
    flat.stored_epsilons = epsilons
    return flat


def _would_be_copied(source: ArraySource, axes: Axes) -> bool:
    """Whether flattening would make a copy that matters and can be avoided."""
    small = math.prod(source.shape) <= COPIED_WHOLE or source.density is not None
    if small or is_recorded(source.cells):
        return False
    moved = rearranged(source.cells, axes.order)
    return not (axes.flat_shape(source.shape) == moved.shape or is_contiguous(moved))


def with_all_ranks(source: BaseSource) -> BaseSource:
    """For the solver: the rows of all ranks, if these are one rank's."""
    if source.ranks is None:
        return source
    from .ranks import across_ranks

    return across_ranks(source)
