"""The float type that values of each type are treated as."""

from __future__ import annotations

from typing import Any

import numpy as np

from .backend import NUMPY, Backend, is_tensor
from .standard import DType

FLOAT32 = np.dtype(np.float32)
NOT_NUMBERS = {"U": "text", "S": "text", "T": "text", "M": "dates"}


def float_type(dtype: Any, name: str) -> DType:
    """Return the float type that values of a numpy type are treated as."""
    if dtype.kind in "fiub":
        return FLOAT32 if dtype.kind == "f" and dtype.itemsize <= 4 else NUMPY.widest_float
    if dtype.kind == "c":
        raise complex_error(name)
    if dtype.name == "bfloat16":
        return FLOAT32
    raise TypeError(
        f"{name} holds {NOT_NUMBERS.get(dtype.kind, 'values')} of type {dtype}, and "
        "PCA needs real numbers. Convert or drop those columns."
    )


def float_type_on(backend: Backend, dtype: DType, name: str) -> DType:
    """Return the float type that values of any library's type are treated as."""
    xp = backend.xp
    if backend is NUMPY:
        return float_type(dtype, name)
    if dtype == xp.float32 or dtype == backend.widest_float:
        return dtype
    if "float16" in str(dtype):  # CuPy's `isdtype` does not know bfloat16.
        return xp.float32
    if xp.isdtype(dtype, "complex floating"):
        raise complex_error(name)
    return backend.widest_float if xp.isdtype(dtype, ("integral", "bool")) else xp.float32


def complex_error(name: str) -> ValueError:
    return ValueError(
        f"Complex data not supported: {name} holds complex numbers. Only the rows of F.fit, "
        "F.transform and F.inverse_transform in anypca.functional may. Use those, or pass the real "
        "and imaginary parts as separate columns."
    )


def is_flag(given: object) -> bool:
    return isinstance(given, (bool, np.bool_))


def is_complex(x: Any) -> bool:
    if type(x) is np.ndarray:
        return bool(x.dtype.kind == "c")
    return bool(x.is_complex()) if is_tensor(x) else "complex" in str(x.dtype)


def complex_of(xp: Any, real: DType) -> DType:
    return xp.complex64 if real == xp.float32 else xp.complex128  # type: ignore[no-any-return]
