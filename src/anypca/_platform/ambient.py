"""Keeping ambient settings out of the arithmetic, without changing a global one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module

import numpy as np

from .backend import NUMPY, Backend, made_current


def plain_arithmetic(
    backend: Backend, *, lasting: bool = False
) -> AbstractContextManager[None]:
    """Switch off autocast, reduced precision and numpy's warnings, for this thread.

    `lasting` is for arrays that a model keeps, which must stay usable in autograd.
    """
    # Overflow and NaN are read from the results, which is cheaper than a pass to ask.
    return np.errstate(all="ignore") if backend is NUMPY else _plain(backend, lasting)


@contextmanager
def _plain(backend: Backend, lasting: bool) -> Iterator[None]:
    with np.errstate(all="ignore"), ExitStack() as stack:
        library = backend.library
        if library == "torch":
            torch, kind = sys.modules["torch"], backend.device.type
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if lasting and torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
        elif library == "jax":
            stack.enter_context(sys.modules["jax"].default_matmul_precision("highest"))
        elif library == "cupy":
            stack.enter_context(import_module("cupyx").errstate(linalg="raise"))
        stack.enter_context(made_current(backend.device))
        yield


def float32_products_lowered(backend: Backend) -> bool:
    """Whether a process-wide flag, which is not ours to write, rounds products."""
    if backend.library == "torch":
        engines = sys.modules["torch"].backends
        engine = engines.cuda if backend.device.type == "cuda" else engines.mkldnn
        return engine.matmul.fp32_precision not in ("none", "ieee")
    return backend.library == "cupy" and os.environ.get("CUPY_TF32", "0") != "0"
