"""Sources for what is in memory: arrays, lists, frames and sparse matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._platform.arrays import is_plain_tensor
from .._platform.backend import NUMPY, backend_of
from .._platform.context import gathered
from .._platform.dtypes import float_type, float_type_on
from .._platform.sparse import is_sparse
from .arrays import ArraySource, MappedSource
from .frames import frame_source, is_column_of_vectors, is_frame
from .values import as_array


def in_memory(given: Any, *, masks_allowed: bool = False) -> ArraySource:
    """Wrap the input. Its values are checked later, by the pass that reads them."""
    if type(given) is np.ndarray and given.dtype.kind == "f":
        return ArraySource(given, float_type(given.dtype, "X"), NUMPY)
    if is_plain_tensor(given):
        backend = backend_of(given)
        return ArraySource(given, float_type_on(backend, given.dtype, "X"), backend)
    if is_sparse(given):
        from .sparse import sparse_source

        return sparse_source(given)
    if is_frame(given) or is_column_of_vectors(given):
        return frame_source(given)
    array = gathered(as_array(given, "X", masks_allowed=masks_allowed), keeps_rows=True)
    backend = backend_of(array)
    kind = MappedSource if isinstance(given, np.memmap) else ArraySource
    return kind(array, float_type_on(backend, array.dtype, "X"), backend)
