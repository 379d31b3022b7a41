"""Work on the host: copies and random numbers."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .backend import NUMPY, Backend, backend_of, cast, instance_of, is_tensor, namespace
from .jit import jittable
from .namespaces import NUMPY_TYPES
from .standard import Array, DType, Shape
from .tracing import is_in_graph, read_scalar, tracing_error

DLPACK_CPU = 1


def to_host(x: Any) -> NDArray[Any]:
    """Copy an array of any library to numpy."""
    if type(x) is np.ndarray:
        return x
    if is_tensor(x):
        x = x.detach().cpu().resolve_conj()
        return np.asarray(x.float() if x.is_floating_point() and x.itemsize < 4 else x)
    if instance_of(x, "jax.core", "Tracer"):
        raise tracing_error("Copying to the host")
    if instance_of(x, "cupy", "ndarray"):
        return np.asarray(x.get())
    if isinstance(x, NUMPY_TYPES) or instance_of(x, "jax", "Array"):
        return np.asarray(x)
    if not hasattr(x, "__dlpack__"):
        return np.asarray(x)
    # Some libraries cannot be asked for a device, so ask only where there is a need.
    on_host = x.__dlpack_device__()[0] == DLPACK_CPU
    return np.from_dlpack(x, device=None if on_host else "cpu")


def read_scalars(row: Array) -> list[float]:
    """Read a row (1, m) in one host synchronisation. While tracing, return []."""
    if is_in_graph(row) or not (backend_of(row).is_gpu or backend_of(row).uses_jit):
        found = (read_scalar(row[0, i], None) for i in range(row.shape[-1]))
        return [x for x in found if x is not None]
    return [float(x) for x in to_host(row)[0]]


def move(x: Any, backend: Backend, dtype: DType) -> Array:
    """Bring an array from any library and device to this one, as float32 or float64."""
    if backend_of(x).same_device(backend):
        return cast(x, dtype)
    values = np.array(to_host(x), dtype=f"f{backend.itemsize(dtype)}", order="C")
    return from_host(values, backend)


def from_host(values: Any, backend: Backend) -> Array:
    """Copy a numpy array of floats to a device. A CPU may share its memory."""
    if backend.uses_jit:  # JAX's `asarray` would compile a program for each shape.
        return sys.modules["jax"].device_put(values, backend.device)  # type: ignore[no-any-return]
    dtype = backend.xp.float32 if values.itemsize == 4 else backend.xp.float64
    return backend.xp.asarray(values, dtype=dtype, device=backend.device)


def host_float64(x: Array) -> Array:
    return move(x, NUMPY, NUMPY.widest_float)


def random_normal(backend: Backend, shape: Shape, seed: int | tuple[int, ...]) -> Array:
    """Draw normal deviates on the host, so that every backend gets the same ones."""
    draws = np.random.default_rng(seed).standard_normal(shape)
    return move(draws, backend, backend.widest_float)


def random_block(backend: Backend, shape: tuple[int, int], seed: int) -> Array:
    """Return uncorrelated numbers of variance 1, in less time than drawing them all would take.

    They are the fractional parts of a product of two large random numbers, one for each row and one
    for each column. float32 has too few digits for that.
    """
    if not backend.has_float64:
        return random_normal(backend, shape, seed)
    draws = np.random.default_rng(seed).uniform(2**19, 2**20, sum(shape))
    return _fractions(from_host(draws, backend), shape[0])


@jittable
def _fractions(draws: Array, height: int) -> Array:
    products = draws[:height][:, None] * draws[height:]
    products -= namespace(draws).round(products)
    return products * math.sqrt(12)


def random_basis(backend: Backend, shape: Shape, seed: int) -> tuple[Array, Array]:
    """Draw normal deviates, and return their factors Q and L, where L @ Q is the draw.

    Q has orthonormal rows. This is a Cholesky QR, which is accurate where there are far
    fewer rows than columns. On the host it costs a GPU no synchronisation.
    """
    draws = np.random.default_rng(seed).standard_normal(shape)
    lower = np.linalg.cholesky(draws @ draws.T)
    rows = np.linalg.inv(lower) @ draws
    return move(rows, backend, backend.widest_float), move(lower, backend, backend.widest_float)


def random_chi(backend: Backend, dofs: list[Any], seed: tuple[int, ...]) -> Array:
    """Draw from χ distributions with these degrees of freedom."""
    squares = np.random.default_rng(seed).chisquare(np.array(dofs, float))
    return move(np.sqrt(squares), backend, backend.widest_float)


def add_at(shape: Shape, indices: Array, values: Array) -> Array:
    """Start from zeros of this shape, and add each value at its flat index."""
    backend, size = backend_of(values), math.prod(shape)
    flat = [backend.xp.reshape(x, (-1,)) for x in (indices, values)]
    if is_tensor(values):  # torch's `bincount` has no deterministic form on CUDA.
        zeros: Any = backend.full((size,), 0.0, values.dtype)
        sums = zeros.index_add_(0, *flat)
    elif count := getattr(backend.xp, "bincount", None):
        # The standard has no `bincount`, but most libraries do.
        sums = count(flat[0], weights=flat[1], minlength=size)
    else:
        sums = np.bincount(to_host(flat[0]), to_host(flat[1]), size)
    return backend.xp.reshape(move(sums, backend, values.dtype), shape)
