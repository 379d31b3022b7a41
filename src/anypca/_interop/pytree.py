"""A fitted model as a JAX pytree, whose leaves are the model's arrays."""

from __future__ import annotations

import hashlib
import pickle
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from .._labels.features import Features
from .._model.fit import Fit
from .._model.state import State
from .._model.unknown import Unknown, unknown_fields
from .._platform.backend import is_array
from .._solve.model import N_SCALAR_FIELDS, Model
from .format import PARAMETERS
from .saved_labels import from_features

# The state is flattened apart from these, and the parameters are in the key as text.
OWN_ATTRIBUTES = {"_state", "_lock", "_leaves", "_output", "_weight_requests", *PARAMETERS}


@dataclass(frozen=True)
class Static:
    """Everything but the arrays. Models with an equal key share compiled programs."""

    key: tuple[Any, ...]
    attributes: dict[str, Any] = field(compare=False)
    fit: Fit | None = field(compare=False, default=None)
    scalars: tuple[Any, ...] = ()
    is_edited: bool = False
    count: int | None = None  # This is an assigned `n_components_`.
    unknown: tuple[str, ...] = ()


_digests: WeakKeyDictionary[Features, bytes] = WeakKeyDictionary()


def _digest(features: Features) -> bytes:
    """Hash the features' labels. It is cached, since `jit` asks at every call."""
    if features not in _digests:
        header, arrays = from_features(features)
        content = pickle.dumps((repr(header), arrays))
        _digests[features] = hashlib.sha256(content).digest()
    return _digests[features]


def _holds_only_arrays(value: Any) -> bool:
    leaves = sys.modules["jax"].tree_util.tree_leaves(value)
    return bool(leaves) and all(
        is_array(x) and getattr(x.dtype, "kind", "f") not in "OSU" for x in leaves
    )


def _key(value: Any) -> Any:
    """Make something to compare a subclass's attribute by. `Static` keeps the attribute alive."""
    if isinstance(value, list | tuple | dict):
        return type(value), *map(_key, value.items() if isinstance(value, dict) else value)
    return (type(value), value) if isinstance(value, Hashable) else id(value)


@cache
def register(cls: Any) -> None:
    """Register a subclass of PCA with JAX, once."""

    # JAX also flattens models whose leaves are no arrays, so nothing here may compute with them.
    def flatten(pca: Any) -> tuple[tuple[Any, ...], Static]:
        extras = {name: x for name, x in vars(pca).items() if name not in OWN_ATTRIBUTES}
        leaves = {
            name: x
            for name, x in extras.items()
            if name in vars(pca).get("_leaves", ()) or _holds_only_arrays(x)
        }
        left_out = {"_state", "_lock", *leaves}
        attributes = {name: x for name, x in vars(pca).items() if name not in left_out}
        others = sorted(extras.keys() - leaves.keys())
        parameters = [repr(attributes.get(name)) for name in PARAMETERS]
        key = (*parameters, pca._output, *((name, _key(extras[name])) for name in others))
        if not (pca._state.base or pca._state.pending):
            return (leaves, (), {}), Static(key, attributes)

        # The moments are left out: they may be on the host, in a type that JAX lacks.
        snapshot = pca._snapshot()
        fit, rest = pca._whitening(snapshot.shown), dict(snapshot.rest)
        model, count = fit.whole_model, rest.pop("n_components_", None)
        arrays = tuple(None if isinstance(x, Unknown) else x for x in model[N_SCALAR_FIELDS:])
        return (leaves, arrays, rest), Static(
            (*key, fit.settings, fit.weighted, _digest(fit.features)),
            attributes,
            Fit(fit.settings, fit.features, None, weighted=fit.weighted),
            model[:N_SCALAR_FIELDS],
            snapshot.edited is not None,
            count,
            tuple(name for name, x in model._asdict().items() if isinstance(x, Unknown)),
        )

    def unflatten(static: Static, children: tuple[Any, ...]) -> Any:
        (leaves, arrays, rest), pca, state = children, object.__new__(cls), State()
        if static.fit is not None:
            model = Model._make([*static.scalars, *arrays])
            fit = static.fit.with_only(model._replace(**unknown_fields(*static.unknown)))
            rest = rest if static.count is None else rest | {"n_components_": static.count}
            state = State(None, fit, rest) if static.is_edited else State(fit, None, rest)
        vars(pca).update(static.attributes | leaves, _state=state, _leaves=tuple(leaves))
        return pca

    sys.modules["jax"].tree_util.register_pytree_node(cls, flatten, unflatten)
