"""Carrying many small arrays between a device and the host, in one copy.

A fit works mostly on vectors, with a value for each column or component. numpy takes under a
microsecond for such an operation. torch takes several, a GPU launches a kernel, and CuPy and JAX
first compile one. So the device holds the matrices, and the host the vectors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import numpy as np

from .backend import NUMPY, Backend, backend_of, cast
from .host import from_host, to_host
from .namespaces import NUMPY_TYPES
from .tracing import is_one_of_a_batch

T = TypeVar("T")

# At this length numpy takes about as long for an operation as a GPU takes to launch one.
MAX_LENGTH = 2**14


def backend_for_vectors(vector: Any) -> Backend:
    """Choose where to work on this vector and others like it.

    Without float64 they stay, so that each is rounded as the matrices that it meets are.
    """
    backend = backend_of(vector)
    has_slow_calls = backend.is_gpu or backend.uses_jit or backend.library == "torch"
    if not (has_slow_calls and backend.has_float64) or math.prod(vector.shape) > MAX_LENGTH:
        return backend
    return backend if is_one_of_a_batch(vector) else NUMPY


def brought(arrays: list[Any], target: Backend) -> list[Any]:
    """Bring float arrays from a device to the host, where they become float64, or the other way.

    What is there already stays as it is, as does what is no array.
    """
    places = []
    for place, x in enumerate(arrays):
        if hasattr(x, "ndim") and isinstance(x, NUMPY_TYPES) != (target is NUMPY):
            places.append(place)
    if not places:
        return arrays
    away, arrays = list(map(arrays.__getitem__, places)), arrays.copy()
    device = backend_of(away[0]) if target is NUMPY else target
    # Each copy waits for a GPU, so there they are joined. JAX would have to compile that.
    if not (device.is_gpu and device.is_mutable and len(away) > 1):
        for place in places:
            arrays[place] = _copied(arrays[place], target)
        return arrays

    concat: Any = device.xp.concat if target is NUMPY else np.concat
    joined = narrow = _copied(concat(list(map(methodcaller("ravel"), away))), target)
    if target is not NUMPY and np.float32 in map(attrgetter("dtype"), away):
        narrow = cast(joined, target.xp.float32)
    stop = 0
    for place, x in zip(places, away, strict=True):
        start, stop = stop, stop + math.prod(x.shape)
        own = narrow if x.itemsize == 4 else joined
        arrays[place] = own[start] if x.ndim == 0 else own[start:stop]
        if x.ndim > 1:
            arrays[place] = arrays[place].reshape(x.shape)
    return arrays


def as_factor(x: Any, target: Backend) -> Any:
    """Prepare a host's array to multiply those of a device. One number needs no copy."""
    if x.size == 1 and not target.uses_jit:  # JAX would compile anew for each number.
        return x.item()
    return x if target is NUMPY else _copied(x, target)


def _copied(x: Any, target: Backend) -> Any:
    if target is NUMPY:
        return to_host(x).astype(float, copy=False)
    return from_host(x if target.has_float64 else x.astype(np.float32), target)


def record_brought(record: T, target: Backend) -> T:
    """Do the same for the fields of a named tuple, which may hold others."""
    fields = _fields(record)
    moved = brought(fields, target)
    return record if moved is fields else _rebuilt(record, iter(moved))


def _fields(record: Any) -> list[Any]:
    fields = []
    for x in record:
        fields += _fields(x) if isinstance(x, tuple) else [x]
    return fields


def _rebuilt(record: Any, fields: Iterator[Any]) -> Any:
    own = []
    for x in record:
        own.append(_rebuilt(x, fields) if isinstance(x, tuple) else next(fields))
    return record._make(own)
