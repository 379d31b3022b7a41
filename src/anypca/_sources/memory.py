"""Whatever is in memory already: an array, a list, a frame or a sparse matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._platform.backend import backend_of
from .arrays import ArraySource, MappedSource
from .cells import as_array, float_type_on
from .frames import frame_source, is_frame
from .sparse import is_sparse, sparse_source


def in_memory(given: Any, *, holes: bool = False) -> ArraySource:
    """Cells are checked later, by the pass that reads them."""
    if is_sparse(given):
        return sparse_source(given)
    if is_frame(given):
        return frame_source(given, holes=holes)
    array = as_array(given, "X", holes=holes)
    backend = backend_of(array)
    kind = MappedSource if isinstance(given, np.memmap) else ArraySource
    return kind(array, float_type_on(backend, array.dtype, "X"), backend)
