"""Factorisations, by the library's own `linalg` or else on the host."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from .backend import Backend, backend_of, namespace, torch_is_before
from .dtypes import is_complex
from .host import move, to_host
from .standard import Array, Linalg
from .tracing import is_in_graph, is_one_of_a_batch, known_true

# cuSOLVER's solvers for stacks take a workspace for each matrix: 2¹⁶ values however
# small it is, as reported for torch, and a few times its size. A GPU is given as many
# at a time as fit in this many bytes.
STACK_SOLVERS = ("eigh", "eigvalsh", "svd")
WORKSPACE_BYTES, LEAST_WORKSPACE, WORKSPACE_COPIES = 2**29, 2**16, 4

# Before 2.12, torch on CUDA loops over a stack above the first order, and is reported
# to take 1 ms for each matrix of order 33 and 4.5 ms at 128. LAPACK takes 0.1 and 1.2
# ms. The two would meet beyond the second order.
LOOPED_ORDERS = range(33, 257)

# The standard has no triangular solve. scipy has one too, but its own BLAS's threads would
# compete with numpy's.
TRIANGULAR_SOLVERS = {"cupy": "cupyx.scipy.linalg", "jax": "jax.scipy.linalg"}

CHOLESKY_ROWS = 48  # From 32 to 64 it makes little difference.


class _Linalg:
    """Calls the library's own `linalg`, or numpy's where the device lacks one."""

    def __getattr__(self, name: str) -> Any:
        function = vars(self)[name] = partial(_factorised, name)
        return function


linalg: Linalg = _Linalg()


def cholesky_solved(matrix: Any, *sides: Any) -> list[Array]:
    """Return `inv(L) @ x` for each of the sides, where L is the matrix's lower Cholesky factor.

    This does not wait for a GPU to say whether there is a factor. If not, the results are wrong.
    """
    backend = backend_of(matrix)
    if backend.library == "torch":
        with suppress(NotImplementedError):
            own = sys.modules["torch"].linalg
            return list(
                map(partial(own.solve_triangular, own.cholesky_ex(matrix)[0], upper=False), sides)
            )
    is_cupy = backend.library == "cupy"
    try:
        with sys.modules["cupyx"].errstate(linalg="ignore") if is_cupy else nullcontext():
            lower = linalg.cholesky(matrix)
    except ValueError:
        return [x * math.nan for x in sides]
    if module := TRIANGULAR_SOLVERS.get(backend.library):
        return [import_module(module).solve_triangular(lower, x, lower=True) for x in sides]
    inverse = _inverse_of_lower(lower)
    return [inverse @ x for x in sides]


def _inverse_of_lower(lower: Array) -> Array:
    """An upper triangle is inverted with no pivoting, and so in any units."""
    return linalg.inv(lower.mT).mT


def loops_over_stacks(backend: Backend) -> bool:
    """Tell whether `eigh` on this GPU takes a stack above order 32 one matrix at a time."""
    return backend.library == "torch" and torch_is_before("2.12")


def is_positive_definite(matrix: Array) -> bool:
    """Tell whether a matrix has a Cholesky factor. It may be overwritten.

    A few rows of the factor are found at a time, so that nearly all the work is in
    products. That is two to three times as fast as numpy's or torch's own `cholesky`.
    """
    order = matrix.shape[-1]
    step = CHOLESKY_ROWS if backend_of(matrix).is_mutable else order
    for start in range(0, order, step):
        own, done = slice(start, min(start + step, order)), matrix[:start, start:]
        rows = matrix[own, start:] - done[:, :step].mT @ done
        try:
            lower = linalg.cholesky(rows[:, :step])
        except ValueError:
            return False
        if own.stop < order:
            matrix[own, start:] = _inverse_of_lower(lower) @ rows
    return known_true(lower[-1, -1] > 0)  # Some libraries give NaN, and do not raise.


def _factorised(name: str, *matrices: Array) -> Any:
    """Call the `linalg` function of this name, with the workarounds for each device."""
    first = matrices[0]
    backend, count = backend_of(first), math.prod(first.shape[:-2])
    # `linalg` is an optional extension of the standard.
    own = getattr(getattr(backend.xp, "linalg", None), name, None)
    if own is None or (backend.is_gpu and _is_better_on_host(name, first, backend)):
        return _on_host(name, *matrices)
    if count > 1 and backend.is_gpu and name in STACK_SOLVERS:
        values = LEAST_WORKSPACE + WORKSPACE_COPIES * math.prod(first.shape[-2:])
        most = max(WORKSPACE_BYTES // (values * backend.itemsize(first.dtype)), 1)
        if count > most:
            return _in_chunks(name, first, most)
    try:
        return own(*matrices)
    except NotImplementedError:
        return _on_host(name, *matrices)
    except Exception as error:
        # Each library has its own class of this name.
        if "LinAlgError" not in type(error).__name__:
            raise
        # In float32, `eigh` can give up on many equal eigenvalues.
        if name in STACK_SOLVERS and not backend.has_float64:
            return _on_host(name, *matrices)
        raise _failure(backend.library, name, first, error) from error


def _failure(library: str, name: str, matrix: Array, error: Exception) -> ValueError:
    return ValueError(
        f"{library}'s {name} did not converge or failed on a matrix of shape "
        f"{tuple(matrix.shape)} ({error}). Try float64 data, scale=True or another "
        "library."
    )


def _is_better_on_host(name: str, matrix: Array, backend: Backend) -> bool:
    if backend.library != "torch" or (matrix.ndim == 2 and backend.device.type != "mps"):
        return False
    has_values = not (is_in_graph(matrix) or is_one_of_a_batch(matrix))
    solves = name in STACK_SOLVERS and has_values
    if backend.device.type == "mps":
        # Its `qr` of a thin matrix would allocate the whole d×d factor. Its `eigh`,
        # where it has one, is in float32, which leaves Krylov too few digits.
        return solves or name == "qr"
    long = math.prod(matrix.shape[:-2]) > 1 and matrix.shape[-1] in LOOPED_ORDERS
    return solves and long and backend.device.type == "cuda" and loops_over_stacks(backend)


def _on_host(name: str, *matrices: Array) -> Any:
    try:
        result = getattr(np.linalg, name)(*(to_host(m) * np.float64(1) for m in matrices))
    except np.linalg.LinAlgError as error:
        raise _failure("numpy", name, matrices[0], error) from error
    backend, dtype = backend_of(matrices[0]), matrices[0].dtype
    real = backend.widest_float if is_complex(matrices[0]) else dtype

    def back(x: Any) -> Array:
        if x.dtype.kind == "c":
            return backend.xp.asarray(x, dtype=dtype, device=backend.device)
        return move(x, backend, real)

    return tuple(map(back, result)) if isinstance(result, tuple) else back(result)


def _in_chunks(name: str, stack: Array, most: int) -> Any:
    """Factorise a long stack, at most this many matrices at a time."""
    xp, (*leading, rows, columns) = namespace(stack), stack.shape
    flat = xp.reshape(stack, (count := math.prod(leading), rows, columns))
    results = [
        _factorised(name, flat[start : min(start + most, count), ...])
        for start in range(0, count, most)
    ]

    def joined(chunks: Sequence[Array]) -> Array:
        return xp.reshape(xp.concat(chunks, axis=0), (*leading, *chunks[0].shape[1:]))

    if isinstance(results[0], tuple):
        return tuple(map(joined, zip(*results, strict=True)))
    return joined(results)
