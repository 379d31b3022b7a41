"""Trips through the host: moving small arrays, and what a device cannot compute."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .backend import (
    NUMPY,
    Backend,
    backend_of,
    cast,
    instance_of,
    is_tensor,
    namespace,
)
from .namespaces import NUMPY_TYPES
from .standard import Array, DType, Linalg, Shape
from .tracing import is_recorded, untraceable, value

DLPACK_CPU = 1

# cuSOLVER's solvers for stacks fail on long ones, and their workspace grows with the
# length, so a GPU is given at most this many matrices at a time.
LONGEST_STACK, STACK_SOLVERS = 2**14, ("eigh", "eigvalsh", "svd")


def to_host(x: Any) -> NDArray[Any]:
    if instance_of(x, "jax.core", "Tracer"):
        raise untraceable("Copying to the host")
    if is_tensor(x):
        x = x.detach().cpu()
        return np.asarray(x.float() if x.is_floating_point() and x.itemsize < 4 else x)
    if instance_of(x, "cupy", "ndarray"):
        return np.asarray(x.get())
    if isinstance(x, NUMPY_TYPES) or instance_of(x, "jax", "Array"):
        return np.asarray(x)
    if not hasattr(x, "__dlpack__"):
        return np.asarray(x)
    # Some libraries cannot be asked for a device, so ask only where there is a need.
    on_host = x.__dlpack_device__()[0] == DLPACK_CPU
    return np.from_dlpack(x, device=None if on_host else "cpu")


def values(row: Array) -> list[float]:
    """A few numbers (1, m), in one look at the device. None of them while tracing."""
    if is_recorded(row) or not (
        backend_of(row).accelerated or backend_of(row).compiles
    ):
        found = (value(row[0, i], None) for i in range(row.shape[-1]))
        return [x for x in found if x is not None]
    return [float(x) for x in to_host(row)[0]]


def move(x: Any, backend: Backend, dtype: DType) -> Array:
    """An array as float32 or float64 on the backend, from any library and device."""
    if backend_of(x).same_place(backend):
        return cast(x, dtype)
    values = np.array(to_host(x), dtype=f"f{backend.itemsize(dtype)}", order="C")
    return backend.xp.asarray(values, dtype=dtype, device=backend.device)


def host_float64(x: Array) -> Array:
    return move(x, NUMPY, NUMPY.wide)


def gaussian(backend: Backend, shape: Shape, seed: int | tuple[int, ...]) -> Array:
    """Normal deviates, drawn on the host so that every backend gets the same ones."""
    draws = np.random.default_rng(seed).standard_normal(shape)
    return move(draws, backend, backend.wide)


def random_basis(backend: Backend, shape: Shape, seed: int) -> tuple[Array, Array]:
    """Orthonormal rows Q and a triangle L, such that L @ Q holds normal deviates.

    It is a Cholesky QR, which is accurate for far fewer rows than columns. On the host
    it costs a GPU no synchronisation.
    """
    draws = np.random.default_rng(seed).standard_normal(shape)
    lower = np.linalg.cholesky(draws @ draws.T)
    rows = np.linalg.inv(lower) @ draws
    return move(rows, backend, backend.wide), move(lower, backend, backend.wide)


def chi(backend: Backend, freedoms: list[Any], seed: tuple[int, ...]) -> Array:
    """The lengths of Gaussian vectors of these sizes."""
    squares = np.random.default_rng(seed).chisquare(np.array(freedoms, float))
    return move(np.sqrt(squares), backend, backend.wide)


def add_at(shape: Shape, indices: Array, values: Array) -> Array:
    """Zeros of this shape, with each value added at its index into the flat array."""
    backend, size = backend_of(values), math.prod(shape)
    flat = [backend.xp.reshape(x, (-1,)) for x in (indices, values)]
    if is_tensor(values):  # Its `bincount` has no deterministic form on CUDA.
        zeros: Any = backend.full((size,), 0.0, values.dtype)
        sums = zeros.index_add_(0, *flat)
    elif count := getattr(backend.xp, "bincount", None):  # not in the standard
        sums = count(flat[0], weights=flat[1], minlength=size)
    else:
        sums = np.bincount(to_host(flat[0]), to_host(flat[1]), size)
    return backend.xp.reshape(move(sums, backend, values.dtype), shape)


class _Linalg:
    """The library's own `linalg`, or numpy's where the device cannot do the job."""

    def __getattr__(self, name: str) -> Any:
        return partial(_factorised, name)


linalg: Linalg = _Linalg()


def _factorised(name: str, *matrices: Array) -> Any:
    first = matrices[0]
    long = name in STACK_SOLVERS and math.prod(first.shape[:-2]) > LONGEST_STACK
    if long and backend_of(first).accelerated:
        return _in_chunks(name, first)
    # The whole extension is an optional part of the standard.
    own = getattr(getattr(namespace(first), "linalg", None), name, None)
    # Apple's GPUs would allocate the whole d×d factor of a thin matrix.
    if own is None or (
        name == "qr" and str(backend_of(first).device).startswith("mps")
    ):
        return _on_host(name, *matrices)
    try:
        return own(*matrices)
    except NotImplementedError:  # as `eigh` on Apple's GPUs
        return _on_host(name, *matrices)
    except Exception as error:
        if "LinAlgError" not in type(error).__name__:  # each library has its own
            raise
        raise ValueError(
            f"{backend_of(first).library}'s {name} did not converge or failed on a "
            f"matrix of shape {tuple(first.shape)} ({error}). Try float64 data, "
            "scale=True or another library."
        ) from error


def _on_host(name: str, *matrices: Array) -> Any:
    result = getattr(np.linalg, name)(*(to_host(m).astype(float) for m in matrices))
    back = partial(move, backend=backend_of(matrices[0]), dtype=matrices[0].dtype)
    return tuple(map(back, result)) if isinstance(result, tuple) else back(result)


def _in_chunks(name: str, stack: Array) -> Any:
    xp, (*leading, rows, columns) = namespace(stack), stack.shape
    flat = xp.reshape(stack, (count := math.prod(leading), rows, columns))
    results = [
        _factorised(name, flat[start : min(start + LONGEST_STACK, count), ...])
        for start in range(0, count, LONGEST_STACK)
    ]

    def joined(chunks: Sequence[Array]) -> Array:
        return xp.reshape(xp.concat(chunks, axis=0), (*leading, *chunks[0].shape[1:]))

    if isinstance(results[0], tuple):
        return tuple(map(joined, zip(*results, strict=True)))
    return joined(results)
