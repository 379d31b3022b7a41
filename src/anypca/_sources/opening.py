"""Choosing the source for an input, and flattening it to a matrix or a stack.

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
from .._platform.dtypes import float_type
from .._platform.tracing import is_in_graph
from . import files, unsupported
from .arrays import ArraySource
from .base import AxisRoles, BaseSource
from .frames import frame_source
from .memory import in_memory
from .slabs import MAX_COPIED_WHOLE, IndexedSource, SideBySide
from .values import is_dask, rearranged


def as_source(
    given: Any, *, masks_allowed: bool = False, vector_lengths: tuple[int | None, ...] = ()
) -> BaseSource:
    """Return a source of the input's own shape.

    Masked values, if allowed, become NaN.
    """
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
        and given.size > MAX_COPIED_WHOLE
        and np.ma.is_masked(given)
    ):
        return IndexedSource(
            given, float_type(given.dtype, "X"), NUMPY, masks_allowed=masks_allowed
        )
    return in_memory(given, masks_allowed=masks_allowed)


def _is_sharded_by_rows(given: Any) -> bool:
    if not instance_of(given, "jax", "Array") or is_in_graph(given):
        return False
    if not given.is_fully_addressable:
        raise unsupported.SEVERAL_HOSTS.error()
    own = given.sharding.shard_shape(given.shape)
    return len(own) > 1 and own[0] < given.shape[0] and own[1:] == given.shape[1:]


def side_by_side(arrays: Sequence[Any], leading: int) -> BaseSource:
    """Join arrays that share their leading axes, flattening all others into one."""
    floats: list[Any] = [float_type(array.dtype, "X") for array in arrays]
    joined: Any = SideBySide(arrays, leading)
    epsilons: Any = np.repeat([[*map(NUMPY.epsilon, floats)]], joined.widths, axis=1)
    dtype = np.result_type(*floats)
    if any(map(is_dask, arrays)):
        shapes = [(*joined.shape[:-1], width) for width in joined.widths]
        flat = [x.reshape(shape).astype(dtype) for x, shape in zip(arrays, shapes, strict=True)]
        source = as_source(sys.modules["dask.array"].concatenate(flat, axis=-1))
    elif math.prod(joined.shape) <= MAX_COPIED_WHOLE:
        source = as_source(joined[(slice(None),) * (leading + 1)].astype(dtype))
    else:
        source = IndexedSource(joined, dtype, NUMPY)
    return replace(source, stored_epsilons=epsilons)


def flattened(source: BaseSource, axes: AxisRoles) -> BaseSource:
    """Reshape a source to (..., n, d), without a whole copy of a large array."""
    if axes == AxisRoles.in_order(len(axes.stack), 1, 1):
        return source
    if not source.has_whole_columns and source.ranks is None and axes.samples[:1] != (0,):
        # The sharded axis is not the one that counts rows, so the array is read as a
        # whole.
        source = in_memory(source.replicated(source.storage))
    epsilons, turned = source.stored_epsilons, axes.features != (len(source.shape) - 1,)
    if isinstance(source, ArraySource) and _would_be_copied(source, axes):
        source = IndexedSource(source.storage, source.dtype, source.backend)
    flat = source.flattened(axes)
    # A transposed frame has values of every type in each feature.
    if epsilons is not None and turned:
        coarsest = float(flat.backend.xp.max(epsilons))
        epsilons = flat.backend.full((1, flat.shape[-1]), coarsest)
    flat.stored_epsilons = epsilons
    return flat


def _would_be_copied(source: ArraySource, axes: AxisRoles) -> bool:
    """Tell whether flattening would make a large copy that can be avoided."""
    small = math.prod(source.shape) <= MAX_COPIED_WHOLE or source.density is not None
    if small or is_in_graph(source.storage):
        return False
    moved = rearranged(source.storage, axes.order)
    return not (axes.flat_shape(source.shape) == moved.shape or is_contiguous(moved))


def with_all_ranks(source: BaseSource) -> BaseSource:
    """If these are one rank's rows, return a source of the rows of all ranks."""
    if source.ranks is None:
        return source
    from .ranks import across_ranks

    return across_ranks(source)
