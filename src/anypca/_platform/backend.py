"""Where an array lives, and what that place can do."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeGuard

import array_api_compat as compat
import numpy as np

from .namespaces import namespace as namespace
from .standard import Array, DType, Namespace, Shape


@dataclass(frozen=True, slots=True)
class Backend:
    """A library and a device. It holds a module, so no lasting object stores one."""

    xp: Namespace
    device: Any
    wide: DType  # the device's widest float
    accelerated: bool = False  # wants few, large operations, and is slow to read from
    serial: bool = False  # threads nothing but its products
    syrk: bool = False  # halves the work of `x.mT @ x` by itself
    mutable: bool = False  # can write into part of an array
    strided: bool = True  # multiplies slices and stacks without copying them first
    compiles: bool = False  # each stage anew for each shape, and fuses its operations

    @property
    def library(self) -> str:
        return self.xp.__name__.removeprefix("array_api_compat.").removesuffix(".numpy")

    @property
    def has_float64(self) -> bool:
        return self.wide != self.xp.float32

    def __str__(self) -> str:
        return self.library + ("" if self.device is None else f" on {self.device}")

    def same_place(self, other: Backend) -> bool:
        unknown = self.device is None or other.device is None
        return self.xp is other.xp and (unknown or bool(self.device == other.device))

    def epsilon(self, dtype: DType) -> float:
        return 2.0**-23 if dtype == self.xp.float32 else 2.0**-52

    def itemsize(self, dtype: DType) -> int:
        return 4 if dtype == self.xp.float32 else 8

    def full(self, shape: Shape, value: float, dtype: DType = None) -> Array:
        dtype = self.wide if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def identity(self, order: int) -> Array:
        return self.xp.eye(order, dtype=self.wide, device=self.device)

    def positions(self, count: int) -> Array:
        """The column 0, 1, ..., count - 1."""
        return self.xp.arange(count, dtype=self.wide, device=self.device)[:, None]


_probe: Any = np.empty(0)
NUMPY = Backend(
    namespace(_probe), "cpu", _probe.dtype, serial=True, syrk=True, mutable=True
)


def instance_of(x: object, module: str, name: str) -> bool:
    """`isinstance` for an optional library, which is never imported to ask."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_tensor(x: object) -> bool:
    return instance_of(x, "torch", "Tensor")


def is_array(x: object) -> TypeGuard[Array]:
    return bool(compat.is_array_api_obj(x))


def backend_of(x: Array) -> Backend:
    if (xp := namespace(x)) is NUMPY.xp:
        return NUMPY
    device, cupy = compat.device(x), compat.is_cupy_array(x)
    kind = getattr(device, "type", None) or getattr(device, "platform", "cpu")
    # A JAX sharding suits one shape only, and an uncommitted array goes anywhere.
    if hasattr(device, "device_set") or (device and not getattr(x, "committed", True)):
        device = None
    has_float64 = (
        _torch_has_float64(device) if is_tensor(x) else _has_float64(xp, device)
    )
    return Backend(
        xp,
        device,
        xp.float64 if has_float64 else xp.float32,
        accelerated=cupy or kind != "cpu",
        mutable=cupy or is_tensor(x),
        strided=not cupy,
        compiles=compat.is_jax_array(x),
    )


def _has_float64(xp: Any, device: Any) -> bool:
    info = xp.__array_namespace_info__()
    return "float64" in info.dtypes(device=device, kind="real floating")


@cache
def _torch_has_float64(device: Any) -> bool:
    """array-api-compat's probe would take a Ctrl-C for the answer no."""
    torch = sys.modules["torch"]
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def backend_named(module: Any, device: Any) -> Backend:
    """The backend of a module such as `torch` or `jax.numpy`."""
    if getattr(module, "__name__", None) == "jax":
        module = module.numpy
    if not hasattr(module, "zeros"):
        raise TypeError(
            f"namespace must be an array module, such as numpy or torch; got "
            f"{module!r}."
        )
    if module.__name__.endswith("cupy"):  # Its creation functions ignore `device`.
        with _cupy_device(device):
            return backend_of(module.zeros(1))
    xp = namespace(module.zeros(1))
    return backend_of(xp.full((1,), 0.0, dtype=xp.float32, device=device))


def _cupy_device(given: Any) -> Any:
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


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else namespace(x).astype(x, dtype)


def widen(x: Array) -> Array:
    """x in the widest float of its device."""
    return x if x.dtype == namespace(x).float64 else cast(x, backend_of(x).wide)
