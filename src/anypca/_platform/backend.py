"""Which library and device an array belongs to, and what they can do."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from operator import methodcaller
from typing import Any, TypeGuard

import array_api_compat as compat
import numpy as np

from .namespaces import namespace as namespace
from .standard import Array, DType, Namespace, Shape


@dataclass(frozen=True, slots=True)
class Backend:
    """An array library together with a device.

    It holds a module, which cannot be pickled, so no fitted model stores one.
    """

    xp: Namespace
    device: Any
    widest_float: DType  # This is float64, or float32 on a device without it.
    # A GPU wants few, large operations, and reading a value from it is slow.
    is_gpu: bool = False
    # The library runs everything but matrix products on one thread, as numpy does.
    threads_only_in_blas: bool = False
    # The library halves the work of `x.mT @ x` by itself, through BLAS's syrk.
    has_syrk: bool = False
    is_mutable: bool = False  # Part of an array can be assigned to.
    # Slices and stacks are multiplied without being copied first.
    multiplies_views: bool = True
    # The library compiles each `jittable` function for each shape, as JAX does.
    uses_jit: bool = False
    sorts_eigenvalues: bool = False  # They come in rising order, which the standard leaves open.
    library: str = field(init=False)
    has_float64: bool = field(init=False)

    def __post_init__(self) -> None:
        name = self.xp.__name__.removeprefix("array_api_compat.").removesuffix(".numpy")
        object.__setattr__(self, "library", name)
        object.__setattr__(self, "has_float64", self.widest_float != self.xp.float32)

    def __str__(self) -> str:
        return self.library + ("" if self.device is None else f" on {self.device}")

    def same_device(self, other: Backend) -> bool:
        unknown = self.device is None or other.device is None
        return self.xp is other.xp and (unknown or bool(self.device == other.device))

    def epsilon(self, dtype: DType) -> float:
        return 2.0**-23 if dtype == self.xp.float32 else 2.0**-52

    def smallest_normal(self, dtype: DType) -> float:
        return 2.0**-126 if dtype == self.xp.float32 else 2.0**-1022

    def itemsize(self, dtype: DType) -> int:
        return 4 if dtype == self.xp.float32 else 8

    def full(self, shape: Shape, value: float, dtype: DType = None) -> Array:
        dtype = self.widest_float if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def identity(self, order: int) -> Array:
        return self.xp.eye(order, dtype=self.widest_float, device=self.device)

    def index_column(self, count: int) -> Array:
        """Return the column vector 0, 1, ..., count - 1."""
        return self.xp.arange(count, dtype=self.widest_float, device=self.device)[:, None]


_probe: Any = np.empty(0)
NUMPY = Backend(
    namespace(_probe),
    "cpu",
    _probe.dtype,
    threads_only_in_blas=True,
    has_syrk=True,
    is_mutable=True,
)


HOST = NUMPY  # The solver, which names no library, knows it by this name.


def instance_of(x: object, module: str, name: str) -> bool:
    """Test for a class of an optional library, without importing that library."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_is_before(release: str) -> bool:
    return _is_before(sys.modules["torch"].__version__, release)


@cache
def _is_before(version: Any, release: str) -> bool:
    """Compare as torch's own class of versions does, which is slow enough to keep."""
    return bool(version < release)


def is_array(x: object) -> TypeGuard[Array]:
    if type(x) is np.ndarray or is_tensor(x):
        return True
    # `torch.compile` cannot trace the general test.
    return type(x) not in (int, float) and bool(compat.is_array_api_obj(x))


def backend_of(x: Any) -> Backend:
    """Return the library and the device of an array. Every step asks, so the answers are kept."""
    if (kind := type(x)) is np.ndarray:
        return NUMPY
    modules = sys.modules
    if issubclass(kind, getattr(modules.get("torch"), "Tensor", ())):
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            # The compiler cannot probe a device, nor follow a cache.
            torch, place = modules["torch"], x.device.type
            widest = torch.float32 if place == "mps" else torch.float64
            return Backend(namespace(x), x.device, widest, is_gpu=place != "cpu", is_mutable=True)
        place = x.device
    elif (xp := namespace(x)) is NUMPY.xp:
        return NUMPY
    elif instance_of(x, "cupy", "ndarray"):
        place = kind, x.device.id
    elif instance_of(x, "jax", "Array") and not instance_of(x, "jax.core", "Tracer"):
        place = x.sharding, x.committed, modules["jax"].config.jax_enable_x64
    else:
        return _described(x, xp)
    if (found := _by_place.get(place)) is None:
        found = _by_place[place] = _described(x, namespace(x))
    return found


_by_place: dict[Any, Backend] = {}


def _described(x: Array, xp: Namespace) -> Backend:
    device, cupy = compat.device(x), compat.is_cupy_array(x)
    uses_jit = compat.is_jax_array(x)
    kind = getattr(device, "type", None) or getattr(device, "platform", None)
    if kind is None:  # A traced or sharded JAX array does not name its platform.
        kind = sys.modules["jax"].default_backend() if uses_jit else "cpu"
    # A device of None matches any other. That suits a JAX sharding, which is only valid
    # for one shape, and a JAX array that is not committed to a device.
    if hasattr(device, "device_set") or (device and not getattr(x, "committed", True)):
        device = None
    has_float64 = _torch_has_float64(device) if is_tensor(x) else _has_float64(xp, device)
    return Backend(
        xp,
        device,
        xp.float64 if has_float64 else xp.float32,
        is_gpu=cupy or kind != "cpu",
        is_mutable=cupy or is_tensor(x),
        multiplies_views=not cupy,
        uses_jit=uses_jit,
        sorts_eigenvalues=cupy or uses_jit or is_tensor(x),
    )


def _has_float64(xp: Any, device: Any) -> bool:
    info = xp.__array_namespace_info__()
    return "float64" in info.dtypes(device=device, kind="real floating")


@cache
def _torch_has_float64(device: Any) -> bool:
    """Probe the device here, since array-api-compat's probe swallows a Ctrl-C."""
    torch = sys.modules["torch"]
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def backend_named(module: Any, device: Any) -> Backend:
    """Return the backend of a module such as `torch` or `jax.numpy`."""
    if getattr(module, "__name__", None) == "jax":
        module = module.numpy
    if not hasattr(module, "zeros"):
        raise TypeError(
            f"namespace must be an array module, such as numpy or torch; got {module!r}."
        )
    if module.__name__.endswith("cupy"):  # Its creation functions ignore `device`.
        with _cupy_device(device):
            return backend_of(module.zeros(1))
    xp = namespace(module.zeros(1))
    return backend_of(xp.full((1,), 0.0, dtype=xp.float32, device=device))


def _cupy_device(given: Any) -> Any:
    """Turn a number, a name or a `cupy.cuda.Device` into the last of these."""
    cuda = sys.modules["cupy"].cuda
    if given is None or str(given) == "cuda":
        return cuda.Device()
    number = str(getattr(given, "id", given)).removeprefix("cuda:")
    if not (number.isdecimal() and int(number) < cuda.runtime.getDeviceCount()):
        raise ValueError(
            "For cupy, device must be a number, a name such as 'cuda:0' or a "
            f"cupy.cuda.Device, of a GPU that is there; got {given!r}."
        )
    return cuda.Device(int(number))


def cast(x: Any, dtype: Any) -> Array:
    if x.dtype == dtype:
        return x  # type: ignore[no-any-return]
    if type(x) is np.ndarray:
        return x.astype(dtype)  # type: ignore[return-value]
    if is_tensor(x):
        return x.to(dtype)  # type: ignore[no-any-return]
    xp = namespace(x)
    # On a GPU, XLA deletes a cast to float32 and back, and with it the rounding that
    # the low part of a mean makes up for. It keeps this rounding to 23 stored bits.
    if instance_of(x, "jax.core", "Tracer") and (x.dtype, dtype) == (xp.float64, xp.float32):
        x = sys.modules["jax"].lax.reduce_precision(x, 11, 23)
    return xp.astype(x, dtype)


def cast_all(arrays: Collection[Any], dtype: DType) -> Iterator[Array]:
    if set(map(type, arrays)) == {np.ndarray}:
        return map(methodcaller("astype", dtype, copy=False), arrays)
    return map(cast, arrays, repeat(dtype))


def widen(x: Array) -> Array:
    """Cast x to the widest float of its device."""
    return x if x.dtype == (dtype := backend_of(x).widest_float) else cast(x, dtype)
