"""Checks of plain arrays, which are quick and which `torch.compile` can trace."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .backend import Backend, backend_of, instance_of, is_array, is_tensor, namespace
from .dtypes import complex_error, complex_of, float_type_on, is_complex
from .standard import Array, DType, Namespace

# These pass for arrays, but are lazy, masked, distributed or always of two axes.
NOT_PLAIN = (
    ("numpy", "matrix"),
    ("numpy.ma", "MaskedArray"),
    ("dask.array", "Array"),
    ("torch.masked", "MaskedTensor"),
    ("torch.distributed.tensor", "DTensor"),
)


def is_plain_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(x) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return x.layout == torch.strided and not (x.is_nested or x.is_quantized)


def require_dense_array(X: Any) -> None:
    if type(X) is np.ndarray or is_plain_tensor(X):
        return
    if is_tensor(X):
        dense = X.layout == sys.modules["torch"].strided and not (X.is_nested or X.is_quantized)
    else:
        dense = is_array(X) and not hasattr(X, "nnz") and not hasattr(X, "mask")
    if not dense or any(instance_of(X, *kind) for kind in NOT_PLAIN):
        raise TypeError(
            f"anypca.functional takes dense arrays, and this is a {type(X).__name__} that is "
            "not one. Convert it, or use anypca.PCA, which takes sparse, lazy and labelled data."
        )


def require_same_device(given: Backend, fitted: Backend) -> None:
    if not given.same_device(fitted):
        raise TypeError(
            f"The input is in {given}, and the model in {fitted}. Move the input, or "
            "move the model. For a PCA, that is pca.to(namespace, device=...)."
        )


def require_together(given: Any, fitted: Any) -> None:
    """Check that two arrays are of one library and device."""
    if type(given) is type(fitted) is np.ndarray:
        return
    if not (is_tensor(given) and is_tensor(fitted) and given.device == fitted.device):
        require_same_device(backend_of(given), backend_of(fitted))


def common_float(X: Any, like: Array) -> DType:
    """Return the wider of the float types that two arrays are treated as."""
    if not is_tensor(X):
        backend = backend_of(X)
        own, other = (float_type_on(backend, x.dtype, "X") for x in (X, like))
        return own if own == other else backend.widest_float
    if X.is_complex():
        raise complex_error("X")
    torch: Namespace = sys.modules["torch"]
    whole = not X.is_floating_point() and X.device.type != "mps"
    return torch.float64 if whole or torch.float64 in (X.dtype, like.dtype) else torch.float32


def common_types(X: Any, like: Any) -> tuple[DType, DType]:
    """Do the same for the parts of complex arrays. Also return the type that holds both whole."""
    xp: Any = namespace(X)
    real = common_float(*[xp.real(x) if is_complex(x) else x for x in (X, like)])
    if not (is_complex(X) or is_complex(like)):
        return real, real
    return real, complex_of(xp, real)


def widens_by_itself(x: Any) -> bool:
    """Tell whether every library promotes this type in a sum with a wider float."""
    return str(x.dtype).endswith(("float16", "float32"))
