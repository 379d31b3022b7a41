"""Exact, fast PCA for libraries that follow the Array API standard."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ._model.summary import Summary
from ._model.unknown import NotFittedError
from ._pca import PCA

__version__ = "0.3.0"
__all__ = ["PCA", "NotFittedError", "Summary", "analysis", "convert", "plot"]

if TYPE_CHECKING:
    from . import analysis, convert, plot
    from . import distributed as distributed
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in ("analysis", "convert", "distributed", "nn", "plot"):
            raise AttributeError(f"module 'anypca' has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
