"""Shielding the arithmetic from the caller's global settings, such as autocast."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .arrays import is_plain_tensor
from .backend import NUMPY, Backend, backend_of, instance_of, is_tensor, namespace
from .namespaces import is_compiling
from .threads import end_team_of

P = ParamSpec("P")
T = TypeVar("T")


def call_on(backend: Backend, function: Callable[[], T]) -> T:
    """Call a function while `computing_on` a device, and leave each setting as it was found.

    A `with` statement cannot promise that, since Ctrl-C may raise while it is being entered or
    left. Every public call goes through here, which then finishes the work.
    """
    context, changes = copy_context(), () if backend is NUMPY else _ways_back(backend)
    try:
        return context.run(_call_on, backend, function)  # numpy keeps its settings in the context.
    except BaseException as error:
        if not isinstance(error, Exception):  # This lets go of any half-closed context manager.
            context.run(traceback.clear_frames, error.__traceback__)
        end_team_of(context)
        for found, read, write in changes:
            if read() != found:
                write(found)
        raise


def outside_compiled_code(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function that reads values one graph break of `torch.compile`, and not many."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        own = sys.modules["torch"].compiler.disable(function) if is_compiling() else function
        return own(*arguments, **options)

    return call


def _call_on(backend: Backend, function: Callable[[], T]) -> T:
    with computing_on(backend):
        return function()


def _ways_back(backend: Backend) -> list[tuple[Any, Callable[[], Any], Callable[[Any], Any]]]:
    """List the settings that a call may change, each with the functions that read and write it."""
    library: Any = sys.modules.get(backend.library)
    pairs: list[Any] = []
    if backend.library == "torch":
        pairs = [(library.is_grad_enabled, library.set_grad_enabled)]
        if library.amp.is_autocast_available(kind := backend.device.type):
            of_autocast = library.is_autocast_enabled, library.set_autocast_enabled
            pairs.append((partial(of_autocast[0], kind), partial(of_autocast[1], kind)))
    elif backend.library == "cupy":
        pairs = [(library.cuda.runtime.getDevice, library.cuda.runtime.setDevice)]
    elif backend.library == "jax":  # It sets one for a single thread only on entering a context.
        pairs = [
            (partial(getattr, library.config, name), lambda x, of=context: of(x).__enter__())
            for name, context in [
                ("jax_enable_x64", with_float64),
                ("jax_default_matmul_precision", library.default_matmul_precision),
            ]
        ]
    return [(read(), read, write) for read, write in pairs]


def computing_on(backend: Backend) -> AbstractContextManager[object]:
    """Make the device current, and turn off autocast and reduced precision.

    This affects only the calling thread. numpy's warnings are turned off too: overflow
    and NaN are detected in the results, which is cheaper than a pass to look for them.
    """
    if backend is NUMPY or (backend.library == "torch" and not _is_autocast_on(backend)):
        return np.errstate(all="ignore")
    return _computing_on(backend)


def _is_autocast_on(backend: Backend) -> bool:
    torch, kind = sys.modules["torch"], backend.device.type
    return bool(torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))


@contextmanager
def _computing_on(backend: Backend) -> Iterator[None]:
    with np.errstate(all="ignore"), ExitStack() as stack:
        library = backend.library
        if library == "torch":
            stack.enter_context(sys.modules["torch"].autocast(backend.device.type, enabled=False))
        elif library == "jax":
            jax = sys.modules["jax"]
            stack.enter_context(jax.default_matmul_precision("highest"))
            if backend.has_float64 and not jax.config.jax_enable_x64:  # This is a worker's thread.
                stack.enter_context(with_float64())
            if hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty:
                # Shards are read one device at a time, which a global mesh forbids.
                # Inside `jit`, JAX refuses to unset the mesh, and it stays.
                with suppress(ValueError):
                    stack.enter_context(jax.set_mesh(None))
        elif library == "cupy":
            # CuPy computes and allocates on the current device, wherever the operands
            # are.
            stack.enter_context(sys.modules["cupy"].cuda.Device(backend.device.id))
            stack.enter_context(import_module("cupyx").errstate(linalg="raise"))
        yield


def has_hidden_float64(backend: Backend, *arrays: Any) -> bool:
    """Tell whether only JAX's setting keeps work on these arrays from float64.

    That setting cannot be changed inside a trace, where even a constant becomes a tracer.
    """
    if backend.has_float64 or not backend.uses_jit:
        return False
    jax = sys.modules["jax"]
    platform = getattr(backend.device, "platform", None) or jax.default_backend()
    probe = jax.device_put(np.float32(0))
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (probe, *arrays))
    return platform in ("cpu", "gpu") and not is_traced


def with_float64(is_on: bool = True) -> AbstractContextManager[object]:
    """Turn JAX's float64 on, for this thread alone."""
    jax = sys.modules["jax"]
    owner = jax if hasattr(jax, "enable_x64") else import_module("jax.experimental")
    return owner.enable_x64(is_on)  # type: ignore[no-any-return]


def on_its_device(x: Any) -> AbstractContextManager[object]:
    """Make an array's device current, and leave the caller's other settings as they are."""
    return x.device if instance_of(x, "cupy", "ndarray") else nullcontext()


def outside_inference_mode() -> AbstractContextManager[object]:
    """Leave torch's inference mode, so that autograd can use the model's arrays."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_inference_mode_enabled():
        return nullcontext()
    return _without_gradients()


def own_copy(x: Any) -> Any:
    """Copy an array to keep. It stays in its graph, whatever mode the caller has put torch in."""
    if isinstance(x, np.generic):
        return np.array(x)
    if not is_tensor(x):
        with on_its_device(x):
            return namespace(x).astype(x, x.dtype, copy=True)
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        return x.clone()


@contextmanager
def _without_gradients() -> Iterator[None]:
    with sys.modules["torch"].inference_mode(False), sys.modules["torch"].no_grad():
        yield


def gathered(x: Any, *, keeps_rows: bool = False) -> Any:
    """Replicate a JAX array along its explicit mesh axes, where JAX refuses to sum over them."""
    if not instance_of(x, "jax", "Array") or not hasattr(jax := sys.modules["jax"], "typeof"):
        return x
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec[keeps_rows:]):
        return x
    if not instance_of(x, "jax.core", "Tracer"):
        return jax.numpy.asarray(np.asarray(x))
    return jax.sharding.reshard(x, jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec()))


def spares_passes(rows: Any, components: Any) -> bool:
    """Tell whether to scale the components in place of many more rows.

    A compiler fuses those passes anyway. Only in float32 is a scale sure to have a reciprocal.
    """
    is_eager = (
        type(rows) is np.ndarray or is_plain_tensor(rows) or instance_of(rows, "cupy", "ndarray")
    )
    if not is_eager or is_compiling() or math.prod(rows.shape) <= 4 * math.prod(components.shape):
        return False
    if not str(rows.dtype).endswith("float32"):
        return False
    return not (is_tensor(rows) and _is_autocast_on(backend_of(rows)))
