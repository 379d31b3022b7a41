"""Keeping the caller's settings out of the arithmetic, and leaving them as found."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    suppress,
)
from importlib import import_module

import numpy as np

from .backend import NUMPY, Backend


def computing_on(backend: Backend) -> AbstractContextManager[object]:
    """Make the device current, with no autocast or reduced precision, in this thread.

    numpy's warnings are off too. Overflow and NaN are read from the results, which is
    cheaper than a pass to look for them.
    """
    return np.errstate(all="ignore") if backend is NUMPY else _computing_on(backend)


@contextmanager
def _computing_on(backend: Backend) -> Iterator[None]:
    with np.errstate(all="ignore"), ExitStack() as stack:
        library = backend.library
        if library == "torch":
            torch, kind = sys.modules["torch"], backend.device.type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(
                kind
            ):
                stack.enter_context(torch.autocast(kind, enabled=False))
        elif library == "jax":
            jax = sys.modules["jax"]
            stack.enter_context(jax.default_matmul_precision("highest"))
            if hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty:
                # Shards are read one device at a time. Inside `jit` the mesh must stay.
                with suppress(ValueError):
                    stack.enter_context(jax.set_mesh(None))
        elif library == "cupy":
            # CuPy computes and allocates on the current device, wherever operands are.
            stack.enter_context(sys.modules["cupy"].cuda.Device(backend.device.id))
            stack.enter_context(import_module("cupyx").errstate(linalg="raise"))
        yield


def outside_inference_mode() -> AbstractContextManager[object]:
    """For making the arrays that a model keeps, which autograd may need later."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_inference_mode_enabled():
        return nullcontext()
    return _without_gradients()


@contextmanager
def _without_gradients() -> Iterator[None]:
    with sys.modules["torch"].inference_mode(False), sys.modules["torch"].no_grad():
        yield


def float32_products_lowered(backend: Backend) -> bool:
    """Whether a process-wide flag, which is not ours to write, rounds products."""
    if backend.library != "torch":
        return backend.library == "cupy" and os.environ.get("CUPY_TF32", "0") != "0"
    torch = sys.modules["torch"]
    if torch.__version__ < "2.9":  # From then on, each engine has a flag of its own.
        return bool(torch.get_float32_matmul_precision() != "highest")
    on_cuda = backend.device.type == "cuda"
    engine = torch.backends.cuda if on_cuda else torch.backends.mkldnn
    return engine.matmul.fp32_precision not in ("none", "ieee")
