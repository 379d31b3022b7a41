"""What every public call does first: check its model, and make the right device current."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .._labels.grid import is_data_array
from .._platform.arrays import is_plain_tensor
from .._platform.backend import NUMPY, Backend, backend_of, is_array
from .._platform.context import call_on
from .._platform.namespaces import is_compiling
from .._platform.sparse import is_cupy_sparse
from .._sources.values import is_dask
from .state import State

P = ParamSpec("P")
T = TypeVar("T")

# `fit_batches` runs the caller's iterator, which must keep the caller's device and autocast, and
# each batch enters through `partial_fit`. `transform` enters unless it is being compiled.
ENTER_BY_THEMSELVES = ("fit_batches", "transform")


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function of a model, and perhaps of data, on the data's device.

    If there is no data, or it is on the host, the model's device is used.
    """
    model_name, data_name = (*function.__code__.co_varnames, "")[:2]

    @wraps(function)
    def entered(*arguments: P.args, **options: P.kwargs) -> T:
        # The call reads values, so it is left out of a compiled graph as a whole.
        if "torch._dynamo" in sys.modules and is_compiling():
            return sys.modules["torch"].compiler.disable(entered)(*arguments, **options)  # type: ignore[no-any-return]
        model = arguments[0] if arguments else options.get(model_name)
        data = arguments[1] if len(arguments) > 1 else options.get(data_name)
        if not is_model(model) and (arguments or model_name in options):
            raise not_a_model(model, function.__name__, data)
        return call_on(_backend_for(model, data), partial(function, *arguments, **options))

    return entered


def entry_points(cls: type[T]) -> type[T]:
    """Make each public method and property of a class an `entry_point`."""
    for name, member in vars(cls).items():
        if name.startswith("_") or name in ENTER_BY_THEMSELVES:
            continue
        if isinstance(member, FunctionType):
            setattr(cls, name, entry_point(member))
        elif isinstance(member, property):
            accessors = (x and entry_point(x) for x in (member.fget, member.fset))
            setattr(cls, name, property(*accessors))  # type: ignore[arg-type]
    return cls


def is_model(given: object) -> bool:
    return isinstance(getattr(given, "_state", None), State) and not isinstance(given, type)


def not_a_model(given: object, function: str, second: object = None) -> TypeError:
    if is_model(second):
        advice = f"The model comes first, as in {function}(pca, X)."
    elif type(given).__module__.startswith("sklearn."):
        advice = "Convert scikit-learn's with anypca.convert.from_sklearn."
    else:
        advice = "Make one as in PCA(2).fit(X)."
    return TypeError(f"{function} takes a fitted PCA; got {type(given).__name__}. {advice}")


def _backend_for(model: Any, data: Any) -> Backend:
    if data is not None and type(data) is not np.ndarray:
        if is_plain_tensor(data):
            return backend_of(data)
        data = data.data if is_data_array(data) or is_cupy_sparse(data) else data
        if is_array(data) and not is_dask(data) and backend_of(data) is not NUMPY:
            return backend_of(data)
    # In `merge`, the data is another model, and either may have seen no rows.
    for each in (model, data):
        state = getattr(each, "_state", None)
        if isinstance(state, State) and (backend := state.backend) is not NUMPY:
            return backend
    return NUMPY
