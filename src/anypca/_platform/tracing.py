"""Gradients, and looking at values that may be traced.

Each look is one synchronisation on a GPU. While tracing there is nothing to see, so
nothing `surely` holds, and callers take the path that is safe without knowing.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .backend import NUMPY, Backend, cast, instance_of, is_tensor, namespace
from .stages import stage
from .standard import Array

T = TypeVar("T")


def stop_gradient(x: T) -> T:
    if is_tensor(x):
        x = x.detach()  # type: ignore[attr-defined]
    elif instance_of(x, "jax.core", "Tracer"):
        x = sys.modules["jax"].lax.stop_gradient(x)
    return x


def is_recorded(x: Any) -> bool:
    """Whether operations on x go into a graph, which is best kept short."""
    if type(x) is np.ndarray:
        return False
    if is_tensor(x):
        return bool(x.requires_grad and sys.modules["torch"].is_grad_enabled())
    return instance_of(x, "jax.core", "Tracer")


def outside_any_trace(backend: Backend, x: Any = None) -> AbstractContextManager[None]:
    """Compute at once, even when called from a traced function, unless x is traced."""
    context: AbstractContextManager[None] = nullcontext()
    if backend.library == "jax" and not is_recorded(x):
        context = sys.modules["jax"].ensure_compile_time_eval()
    return context


def untraceable(purpose: str) -> TypeError:
    return TypeError(
        f"{purpose} depends on the data's values, which jit and vmap hide while "
        "tracing. Do this step outside the traced function. transform, and fit with "
        "an int n_components, can be traced."
    )


def value(scalar: Array, hidden: T) -> float | T:
    """The value of a 0-d array, or `hidden` under `jit` or `vmap`."""
    try:
        return float(stop_gradient(scalar))
    except (TypeError, RuntimeError) as error:
        concretised = instance_of(error, "jax.errors", "ConcretizationTypeError")
        if concretised or "vmap" in str(error):  # torch has no class for this
            return hidden
        raise


def needed_value(scalar: Array, purpose: str) -> float:
    if (found := value(scalar, None)) is None:
        raise untraceable(purpose)
    return found


def python_float(x: Array) -> float:
    """The value of a 0-d array. Under `jax.grad` it would pass for a constant."""
    if instance_of(x, "jax.core", "Tracer"):
        raise untraceable("A Python float")
    return needed_value(x, "A Python float")


Tally: TypeAlias = "int | Array"


@stage
def tally(*conditions: Array) -> Tally:
    """How many of the conditions hold everywhere before one does not."""
    xp = namespace(conditions[0])
    if xp is NUMPY.xp:  # several times quicker on small arrays
        for held, each in enumerate(conditions):
            if not _holds(each, hidden=0):
                return held
        return len(conditions)
    count: Array = cast(xp.all(conditions[-1]), xp.int8)
    for condition in conditions[-2::-1]:
        count = xp.where(xp.all(condition), count + 1, 0)
    return count


def counted(count: Tally, hidden: int) -> int:
    """Look at a tally."""
    return count if isinstance(count, int) else int(value(count, hidden))


def surely(condition: Array) -> bool:
    """Whether the condition is known to hold everywhere."""
    return _holds(condition, hidden=0)


def fails(condition: Array) -> bool:
    """Whether the condition is known to be false somewhere."""
    return not _holds(condition, hidden=1)


def _holds(condition: Any, hidden: int) -> bool:
    if type(condition) is np.bool_:
        return bool(condition)
    if type(condition) is np.ndarray:
        return bool(np.count_nonzero(condition) == condition.size)
    return counted(tally(condition), hidden) == 1


def is_one_of_a_batch(x: Any) -> bool:
    """Whether x may stand for each row in turn, as under `vmap`."""
    if is_tensor(x):
        return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(x))
    return instance_of(x, "jax.core", "Tracer")
