"""Each library's Array API namespace, with its slow or faulty functions replaced."""

from __future__ import annotations

import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np

from .standard import Array, Namespace, Shape, lacking

NUMPY_TYPES = (np.ndarray, np.generic)

_by_array_type: dict[type, Namespace] = {}


def is_compiling() -> bool:
    """Tell whether `torch.compile` is tracing this call."""
    # Nothing can be compiling before the compiler has been imported.
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def namespace(x: Array) -> Namespace:
    """Return the namespace of an array. A library that lacks a function is refused."""
    if (kind := type(x)) not in _by_array_type:
        if is_compiling():  # It cannot trace what follows.
            import array_api_compat.torch as standard

            return standard  # type: ignore[no-any-return]
        module = np if issubclass(kind, NUMPY_TYPES) else compat.array_namespace(x)
        if missing := lacking(module):
            raise TypeError(
                f"{module.__name__} lacks {', '.join(missing)} of the Array API "
                "standard. Convert the data to numpy."
            )
        adapt = _ADAPTERS.get(module.__name__)
        _by_array_type[kind] = module if adapt is None else adapt()
    return _by_array_type[kind]


def _replacing(module: ModuleType, **functions: Any) -> Any:
    adapted = ModuleType(module.__name__)
    vars(adapted).update(vars(module), **functions)
    return adapted


@cache
def _numpy() -> Any:
    """Bypass numpy's Python wrappers, which take most of the time of a small call."""

    def full(shape: Shape, value: float, *, dtype: Any, device: object) -> Any:
        (array := np.empty(shape, dtype)).fill(value)
        return array

    def clip(x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else np.maximum(x, min)
        return x if max is None else np.minimum(x, max)

    reductions = {"sum": np.add, "max": np.maximum, "min": np.minimum}
    return _replacing(
        np,
        **{name: partial(f.reduce, axis=None) for name, f in reductions.items()},
        astype=lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
        reshape=lambda x, shape: x.reshape(shape),
        mean=lambda x, axis=None, **options: (
            np.add.reduce(x, axis, **options) / (x.size if axis is None else x.shape[axis])
        ),
        take=np.ndarray.take,
        full=full,
        clip=clip,
        argsort=np.ndarray.argsort,
    )


@cache
def _cupy() -> Any:
    """Replace array-api-compat's `clip`, which synchronises twice for each bound."""
    return _replacing(
        sys.modules["array_api_compat.cupy"], clip=lambda x, min=None, max=None: x.clip(min, max)
    )


@cache
def _torch() -> Any:
    torch, standard = sys.modules["torch"], sys.modules["array_api_compat.torch"]

    def cumulative_sum(x: Any, **options: Any) -> Any:
        # Before torch 2.6, CUDA has no deterministic cumulative sum. The vectors summed
        # here are small enough to go to the host.
        deterministic = torch.are_deterministic_algorithms_enabled()
        if deterministic and x.device.type == "cuda" and torch.__version__ < "2.6":
            sums = standard.cumulative_sum(x.cpu(), **options)
            return torch.as_tensor(sums, device=x.device)
        return standard.cumulative_sum(x, **options)

    return _replacing(
        standard,
        clip=torch.clamp,
        # These take the standard's arguments as they are, and a wrapper would double their time.
        **{
            name: getattr(torch, name)
            for name in ("asarray", "conj", "copysign", "full", "mean", "reshape", "sign", "sum")
        },
        concat=torch.cat,
        max=torch.amax,
        min=torch.amin,
        cumulative_sum=cumulative_sum,
        # Under vmap, old releases can batch a stable sort but not a stable argsort.
        argsort=lambda x, axis, stable: torch.sort(x, dim=axis, stable=stable).indices,
        # array-api-compat handles negative indices, at three more kernel launches, and
        # no index here is negative. Old releases need int64 indices under vmap.
        take=lambda x, indices, axis: torch.index_select(x, axis, indices.long()),
        take_along_axis=lambda x, indices, axis: torch.take_along_dim(x, indices, axis),
    )


_ADAPTERS = {"numpy": _numpy, "array_api_compat.cupy": _cupy, "array_api_compat.torch": _torch}
