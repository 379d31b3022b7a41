"""A fitted model as a JAX pytree, whose leaves are the model's arrays."""

from __future__ import annotations

import hashlib
import pickle
import sys
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any

from .._model.entry import entry_point
from .._model.fit import Fit
from .._model.model import FACTS, Model


@dataclass(frozen=True)
class Static:
    """All but the arrays. Models that differ only in those share compiled programs."""

    key: tuple[Any, ...]
    attributes: dict[str, Any] = field(compare=False)
    fit: Fit | None = field(compare=False)
    facts: tuple[Any, ...] = ()


@cache
def register(cls: Any) -> None:
    @entry_point  # It may solve a stream.
    def flatten(pca: Any) -> tuple[tuple[Any, ...], Static]:
        attributes, fit = vars(pca) | {"_held": None}, pca._state and pca._fit
        key: tuple[Any, ...] = (repr(pca), pca._output)
        if fit is None:
            return (), Static(key, attributes, None)
        # The moments stay behind: they may be on the host, in a float that JAX lacks.
        model, empty = fit.whole_model, replace(fit, moments=None, solved=[], home=None)
        layout = [getattr(fit.layout, each.name) for each in fields(fit.layout)]
        key += (fit.settings, hashlib.sha256(pickle.dumps(layout)).digest())
        return model[FACTS:], Static(key, attributes, empty, model[:FACTS])

    def unflatten(static: Static, arrays: tuple[Any, ...]) -> Any:
        pca, fit = object.__new__(cls), static.fit
        if fit is not None:
            fit = replace(fit, solved=[Model._make([*static.facts, *arrays])])
        vars(pca).update(static.attributes, _held=fit)
        return pca

    sys.modules["jax"].tree_util.register_pytree_node(cls, flatten, unflatten)
