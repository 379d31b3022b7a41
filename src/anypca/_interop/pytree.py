"""A fitted model as a JAX pytree, whose leaves are the model's arrays."""

from __future__ import annotations

import hashlib
import pickle
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from .._labels.features import Features
from .._model.entry import entry_point
from .._model.fit import Fit
from .._model.unknown import Unknown
from .._solve.model import N_SCALAR_FIELDS, Model
from .saved_labels import from_features


@dataclass(frozen=True)
class Static:
    """Everything but the arrays. Models with an equal key share compiled programs."""

    key: tuple[Any, ...]
    attributes: dict[str, Any] = field(compare=False)
    fit: Fit | None = field(compare=False)
    scalars: tuple[Any, ...] = ()
    unknown: dict[str, Any] = field(compare=False, default_factory=dict)


_digests: WeakKeyDictionary[Features, bytes] = WeakKeyDictionary()


def _digest(features: Features) -> bytes:
    """Hash the features' labels. It is cached, since `jit` asks at every call."""
    if features not in _digests:
        header, arrays = from_features(features)
        content = pickle.dumps((repr(header), arrays))
        _digests[features] = hashlib.sha256(content).digest()
    return _digests[features]


@cache
def register(cls: Any) -> None:
    """Register a subclass of PCA with JAX, once."""

    @entry_point  # Flattening may solve a stream.
    def flatten(pca: Any) -> tuple[tuple[Any, ...], Static]:
        attributes, fit = vars(pca) | {"_stream": None}, pca._state and pca._fit
        key: tuple[Any, ...] = (repr(pca), pca._output)
        if fit is None:
            return (), Static(key, attributes, None)
        # The moments are left out: they may be on the host, in a type that JAX lacks.
        model = fit.whole_model
        empty = Fit(fit.settings, fit.features, None, weighted=fit.weighted)
        key += (fit.settings, fit.weighted, _digest(fit.features))
        unknown = {name: x for name, x in model._asdict().items() if isinstance(x, Unknown)}
        arrays = tuple(None if isinstance(x, Unknown) else x for x in model[N_SCALAR_FIELDS:])
        return arrays, Static((*key, *unknown), attributes, empty, model[:N_SCALAR_FIELDS], unknown)

    def unflatten(static: Static, arrays: tuple[Any, ...]) -> Any:
        pca, fit = object.__new__(cls), static.fit
        if fit is not None:
            fit = replace(
                fit, solved=[Model._make([*static.scalars, *arrays])._replace(**static.unknown)]
            )
        vars(pca).update(static.attributes, _stream=fit)
        return pca

    sys.modules["jax"].tree_util.register_pytree_node(cls, flatten, unflatten)
