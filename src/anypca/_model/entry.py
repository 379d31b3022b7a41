"""Making the right device current for every public call, in one place."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .._labels.grid import is_data_array
from .._platform.backend import NUMPY, Backend, backend_of, is_array
from .._platform.context import computing_on
from .._sources.values import is_dask

P = ParamSpec("P")
T = TypeVar("T")

# This method runs the caller's iterator, which must keep the caller's device and
# autocast. Each batch then enters through `partial_fit`.
RUNS_CALLERS_CODE = "fit_batches"


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function of a model, and perhaps of data, on the data's device.

    If there is no data, or it is on the host, the model's device is used.
    """
    model_name, data_name = (*function.__code__.co_varnames, "")[:2]

    @wraps(function)
    def entered(*arguments: P.args, **options: P.kwargs) -> T:
        model = arguments[0] if arguments else options.get(model_name)
        data = arguments[1] if len(arguments) > 1 else options.get(data_name)
        with computing_on(_backend_for(model, data)):
            return function(*arguments, **options)

    return entered


def entry_points(cls: type[T]) -> type[T]:
    """Make each public method and property of a class an `entry_point`."""
    for name, member in vars(cls).items():
        if name.startswith("_") or name == RUNS_CALLERS_CODE:
            continue
        if isinstance(member, FunctionType):
            setattr(cls, name, entry_point(member))
        elif isinstance(member, property):
            accessors = (x and entry_point(x) for x in (member.fget, member.fset))
            setattr(cls, name, property(*accessors))  # type: ignore[arg-type]
    return cls


def _backend_for(model: Any, data: Any) -> Backend:
    if data is not None and type(data) is not np.ndarray:
        data = data.data if is_data_array(data) else data
        if is_array(data) and not is_dask(data) and backend_of(data) is not NUMPY:
            return backend_of(data)
    # In `merge`, the data is another model, and either may have seen no rows.
    fit = getattr(model, "_stream", None) or getattr(data, "_stream", None)
    if fit is not None:
        return fit.backend  # type: ignore[no-any-return]
    # A model without a fit may hold arrays that were assigned to it.
    assigned = getattr(model, "_assigned", None)
    arrays = [x for x in assigned.arrays.values() if x is not None] if assigned else []
    return backend_of(arrays[0]) if arrays else NUMPY
