"""Moving a fit to another library, device or type."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from .._model.batch import Float32History
from .._model.fit import Fit, device_marker_on
from .._model.state import Snapshot
from .._model.unknown import Unknown
from .._model.without_float64 import on_host
from .._platform.backend import Backend, backend_named, cast, is_array
from .._platform.context import computing_on, outside_inference_mode
from .._platform.host import host_float64, move
from .._platform.tracing import known_false
from .._solve.checks import raise_bad_parameter
from .._solve.model import Model


def transfer(fit: Fit, target: Backend, dtype: Any = None, *, solving: bool = True) -> Fit:
    """Copy a fit.

    With `solving`, a stream is solved first, to keep the same results.
    """
    source = fit.backend
    solved = [fit.whole_model] if fit.solved or (solving and fit.ready) else []
    last_read = None if solved or fit.last_read is None else host_float64(fit.last_read)
    bits = _bits(dtype, target) or (fit.bits if target.has_float64 else 32)
    for model in solved if bits < fit.bits else ():
        _require_float32_range(source, model)
    # Go through the host, since only one device can be current at a time.
    if not source.same_device(target):
        solved = [model.map(host_float64) for model in solved]
    with computing_on(target), outside_inference_mode():
        wanted = target.xp.float32 if bits == 32 else target.widest_float
        solved = [model.to(target, wanted) for model in solved]
        if not (source.has_float64 and target.has_float64):
            fit = fit.with_moments(on_host)
        if target.has_float64:
            fit = fit.with_moments(
                lambda x: x.map(partial(move, backend=target, dtype=target.widest_float))
            )
        marker = device_marker_on(target) if fit.moments and not target.has_float64 else None
        last_read = None if last_read is None else move(last_read, target, wanted)
    fit = fit.with_moments(lambda moments: moments._replace(result_bits=bits))
    return replace(
        fit, solved=solved, device_marker=marker, last_read=last_read, history=Float32History()
    )


def transfer_all(
    snapshot: Snapshot, target: Backend, dtype: Any = None, *, solving: bool
) -> Snapshot:
    """Copy a fit together with its edits."""
    fit, edited, rest = snapshot
    fit = fit and transfer(fit, target, dtype, solving=solving and not edited)
    edited = edited and transfer(edited, target, dtype)
    wanted = target.xp.float32 if (edited or fit).bits == 32 else target.widest_float  # type: ignore[union-attr]
    with computing_on(target), outside_inference_mode():
        rest = {name: move(x, target, wanted) if is_array(x) else x for name, x in rest.items()}
    return Snapshot(fit, edited, rest)


def moved(snapshot: Snapshot, namespace: Any, device: Any, dtype: Any) -> Snapshot:
    """Implement `PCA.to`. Given one of JAX's shardings, each device gets a copy."""
    sharded = hasattr(device, "device_set")
    target = backend_named(namespace, None if sharded else device)
    fit, edited, rest = snapshot = transfer_all(snapshot, target, dtype, solving=True)
    if not sharded:
        return snapshot
    jax = sys.modules["jax"]
    if hasattr(device, "mesh"):
        device = jax.NamedSharding(device.mesh, jax.sharding.PartitionSpec())
    put = partial(jax.device_put, device=device)

    def replicated(fit: Fit) -> Fit:
        if fit.device_marker is not None:
            fit = replace(fit, device_marker=put(fit.device_marker))
        else:
            fit = fit.with_moments(lambda moments: moments.map(put))
        return replace(fit, solved=[model.map(put) for model in fit.solved])

    rest = {name: put(x) if is_array(x) else x for name, x in rest.items()}
    return Snapshot(fit and replicated(fit), edited and replicated(edited), rest)


def _bits(dtype: Any, target: Backend) -> int | None:
    if dtype is None:
        return None
    # Each library has its own dtype objects, but all use the same names.
    if "float32" in str(dtype):
        return 32
    if not ("float64" in str(dtype) and target.has_float64):
        floats = "float32 or float64" if target.has_float64 else "float32"
        raise_bad_parameter(f"For {target}, dtype", dtype, floats)
    return 64


def _require_float32_range(backend: Backend, model: Model) -> None:
    xp = backend.xp
    sizes = [x for x in (model.scale, model.deviations) if not isinstance(x, Unknown)]
    spreads = xp.concat(sizes, axis=-1)
    narrow = cast(spreads, xp.float32)
    held = xp.isfinite(narrow) & ((narrow >= 2.0**-126) | (spreads == 0))
    if known_false(xp.concat([held, xp.isfinite(cast(model.mean, xp.float32))], axis=-1)):
        raise ValueError(
            "The model's units are beyond the range of float32. Keep it in float64, or "
            "rescale the data and fit again."
        )
