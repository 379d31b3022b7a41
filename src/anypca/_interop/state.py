"""A model as a flat dict: the saved format's header, and arrays in its library."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._platform.backend import backend_of, is_array
from .._platform.host import move, to_host
from .._platform.tracing import stop_gradient
from .format import check_values, checked_header
from .npz import HEADER, as_corrupt, checked_text, require_readable
from .saved import Saved, described, restored
from .sklearn import defaults_of
from .transfer import transfer

# An empty array on the model's device, which the others may not be able to show.
PLACE = "device"


def state_of(cls: type, saved: Saved) -> dict[str, Any]:
    (header, arrays), backend = described(saved), saved.fit.backend
    on_host = {name: to_host(x) for name, x in arrays.items()}
    state: dict[str, Any] = {HEADER: checked_text(header, on_host, defaults_of(cls))}
    for name, array in on_host.items():
        if array.dtype == np.float32 or backend.has_float64:
            dtype = backend.xp.float32 if array.dtype == np.float32 else backend.wide
            own = move(stop_gradient(arrays[name]), backend, dtype)
            state[name] = backend.xp.astype(own, dtype, copy=True)
        else:  # It waits on the host, as a stream's moments do.
            torch = backend.library == "torch"
            state[name] = (
                sys.modules["torch"].tensor(array, device="cpu")
                if torch
                else array.copy()
            )
    return state | {PLACE: backend.full((0,), 0.0, backend.xp.float32)}


def from_state(cls: type, state: Any) -> Saved:
    if not (isinstance(state, Mapping) and isinstance(state.get(HEADER), str)):
        raise ValueError(
            f"load_state_dict takes what PCA.state_dict gave, which has the key "
            f"{HEADER!r}. For a torch module's, use anypca.nn.Projection."
        )
    label = "The state dict"
    with as_corrupt(label):
        header = json.loads(state[HEADER])
        version = header["version"]
    require_readable(label, version)
    with as_corrupt(label):
        if others := [
            name for name, x in state.items() if name != HEADER and not is_array(x)
        ]:
            raise ValueError(f"{others[0]} is no array")
        arrays = {
            name: np.array(to_host(state[name]))
            for name in sorted(state.keys() - {HEADER, PLACE})
        }
        outlines = {name: (x.shape, x.dtype) for name, x in arrays.items()}
        header = checked_header(header, outlines, defaults_of(cls))
        check_values(arrays)
        saved, target = restored(header, arrays), backend_of(state[PLACE])
    return saved._replace(fit=transfer(saved.fit, target, solving=False))
