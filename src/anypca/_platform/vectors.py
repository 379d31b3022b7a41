"""Carrying many small arrays between a device and the host, in one copy.

A fit works mostly on vectors, with a value for each column or component. numpy takes under a
microsecond for such an operation. torch takes several, a GPU launches a kernel, and CuPy and JAX
first compile one. So the device holds the matrices, and the host the vectors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from .backend import NUMPY, Backend, backend_of, is_tensor
from .host import to_host
from .namespaces import NUMPY_TYPES
from .standard import Array
from .tracing import is_one_of_a_batch

T = TypeVar("T")

# At this length numpy takes about as long for an operation as a GPU takes to launch one.
MAX_LENGTH = 2**14


def backend_for_vectors(vector: Any) -> Backend:
    """Choose where to work on this vector and others like it.

    Without float64 they stay, so that each is rounded as the matrices that it meets are.
    """
    backend = backend_of(vector)
    has_slow_calls = backend.is_gpu or backend.uses_jit or is_tensor(vector)
    if not (has_slow_calls and backend.has_float64) or math.prod(vector.shape) > MAX_LENGTH:
        return backend
    return backend if is_one_of_a_batch(vector) else NUMPY


def brought(arrays: Sequence[Any], target: Backend) -> list[Any]:
    """Bring arrays of one float type from a device to the host, or the other way.

    They reach the host as float64. Those that are there already stay as they are, and so does anything that is no array.
    """
    if target is NUMPY:
        away = [x for x in arrays if hasattr(x, "ndim") and not isinstance(x, NUMPY_TYPES)]
    else:
        away = [x for x in arrays if type(x) is np.ndarray]
    if not away:
        return list(arrays)
    copies = dict(zip(map(id, away), _copied(away, target), strict=True))
    return [copies.get(id(x), x) for x in arrays]


def record_brought(record: T, target: Backend) -> T:
    """Do the same for the fields of a named tuple, which may hold others."""
    return _rebuilt(record, iter(brought(_fields(record), target)))  # type: ignore[no-any-return]


def _fields(record: Any) -> list[Any]:
    return [x for own in record for x in (_fields(own) if isinstance(own, tuple) else [own])]


def _rebuilt(record: Any, fields: Iterator[Any]) -> Any:
    return record._make(
        [_rebuilt(x, fields) if isinstance(x, tuple) else next(fields) for x in record]
    )


def _copied(arrays: list[Any], target: Backend) -> list[Array]:
    device = backend_of(arrays[0]) if target is NUMPY else target
    xp: Any = device.xp
    # Each copy waits for a GPU, so there they are joined. JAX would have to compile that.
    joins = device.is_gpu and device.is_mutable and len(arrays) > 1
    parts = arrays
    if joins:
        concat = xp.concat if target is NUMPY else np.concat
        parts = [concat([x.reshape(-1) for x in arrays])]
    if target is NUMPY:
        copies: list[Any] = [to_host(x).astype(float, copy=False) for x in parts]
    else:
        parts = parts if device.has_float64 else [x.astype(np.float32) for x in parts]
        copies = [xp.asarray(x, device=device.device) for x in parts]
    if not joins:
        return copies
    stops = accumulate([math.prod(x.shape) for x in arrays], initial=0)
    start = next(stops)
    return [copies[0][start : (start := next(stops))].reshape(x.shape) for x in arrays]
