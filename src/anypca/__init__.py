"""Exact, fast PCA for libraries that follow the Array API standard."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ._model.fit import NotFittedError
from ._model.summary import Summary
from ._pca import PCA

__version__ = "0.2.0"
__all__ = ["PCA", "NotFittedError", "Summary", "analysis", "plot"]

if TYPE_CHECKING:
    from . import analysis, plot
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in ("analysis", "nn", "plot"):
            raise AttributeError(f"module 'anypca' has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
