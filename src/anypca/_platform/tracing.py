"""Reading values from arrays that may be traced, and stopping gradients.

On a GPU, each read is a host synchronisation. Under `jit` or `vmap` there is no value
to read. `known_true` and `known_false` then both return False, so the caller takes the
path that is safe whatever the value is.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .backend import Backend, cast, instance_of, is_tensor, namespace
from .jit import jittable
from .namespaces import NUMPY_TYPES
from .standard import Array

T = TypeVar("T")


def stop_gradient(x: T) -> T:
    if x is None or type(x) is np.ndarray:
        return x
    if is_tensor(x):
        x = x.detach()  # type: ignore[attr-defined]
    elif instance_of(x, "jax.core", "Tracer"):
        x = sys.modules["jax"].lax.stop_gradient(x)
    return x


def is_in_graph(x: Any) -> bool:
    """Tell whether autograd or JAX records the operations on x."""
    if type(x) is np.ndarray:
        return False
    if is_tensor(x):
        return bool(x.requires_grad and sys.modules["torch"].is_grad_enabled())
    return instance_of(x, "jax.core", "Tracer")


def outside_any_trace(backend: Backend, x: Any = None) -> AbstractContextManager[None]:
    """Compute at once, even when called from a traced function, unless x is traced."""
    context: AbstractContextManager[None] = nullcontext()
    if backend.library == "jax" and not is_in_graph(x):
        context = sys.modules["jax"].ensure_compile_time_eval()
    return context


def tracing_error(purpose: str) -> TypeError:
    return TypeError(
        f"{purpose} depends on the data's values, which jit and vmap hide while "
        "tracing. Do this step outside the traced function. transform, and fit with "
        "an int n_components, can be traced."
    )


def read_scalar(scalar: Array, if_traced: T) -> float | T:
    """Return the value of a 0-d array, or `if_traced` under `jit` or `vmap`."""
    if isinstance(scalar, np.generic):
        return float(scalar)
    try:
        return float(stop_gradient(scalar))
    except (TypeError, RuntimeError) as error:
        concretised = instance_of(error, "jax.errors", "ConcretizationTypeError")
        if concretised or "vmap" in str(error):  # torch has no class for this error.
            return if_traced
        raise


def require_scalar(scalar: Array, purpose: str) -> float:
    if (found := read_scalar(scalar, None)) is None:
        raise tracing_error(purpose)
    return found


def python_float(x: Array) -> float:
    """Return a 0-d array's value. Under `jax.grad` raise, or it would seem constant."""
    if instance_of(x, "jax.core", "Tracer"):
        raise tracing_error("A Python float")
    return require_scalar(x, "A Python float")


PassCount: TypeAlias = "int | Array"


def count_passed(*conditions: Array) -> PassCount:
    """Count the leading conditions that hold everywhere, without leaving the device.

    Several checks can then be read in one host synchronisation, with `read_count`.
    """
    # On small numpy arrays, a Python loop is several times quicker.
    if isinstance(conditions[0], NUMPY_TYPES):
        for held, each in enumerate(conditions):
            if np.count_nonzero(each) < each.size:
                return held
        return len(conditions)
    return _counted(*conditions)


@jittable
def _counted(*conditions: Array) -> Array:
    xp = namespace(conditions[0])
    count: Array = cast(xp.all(conditions[-1]), xp.int8)
    for condition in conditions[-2::-1]:
        count = xp.where(xp.all(condition), count + 1, 0)
    return count


def read_count(count: PassCount, if_traced: int) -> int:
    """Return the result of `count_passed` as an int."""
    return count if isinstance(count, int) else int(read_scalar(count, if_traced))


def known_true(condition: Any, if_traced: bool = False) -> bool:
    """Tell whether the condition is known to hold everywhere."""
    if isinstance(condition, NUMPY_TYPES):
        return bool(np.count_nonzero(condition) == condition.size)
    return read_count(count_passed(condition), if_traced) == 1


def known_false(condition: Array) -> bool:
    """Tell whether the condition is known to be false somewhere."""
    return not known_true(condition, if_traced=True)


def is_one_of_a_batch(x: Any) -> bool:
    """Tell whether x may be one row of a batch that `vmap` maps over."""
    if type(x) is np.ndarray:
        return False
    if is_tensor(x):
        return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(x))
    return instance_of(x, "jax.core", "Tracer")
