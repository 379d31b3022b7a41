"""Exact, fast PCA for libraries that follow the Array API standard."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.5.0"
__all__ = ["PCA", "NotFittedError", "Summary", "analysis", "convert", "functional", "plot"]

if TYPE_CHECKING:
    from . import analysis, convert, functional, plot
    from . import distributed as distributed
    from ._model.summary import Summary
    from ._model.unknown import NotFittedError
    from ._pca import PCA
else:
    # Each name is imported on first use, so that `functional` loads without the class.
    _CLASSES = {"PCA": "_pca", "NotFittedError": "_model.unknown", "Summary": "_model.summary"}
    _MODULES = ("analysis", "convert", "distributed", "functional", "nn", "plot")

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _CLASSES:
            raise AttributeError(f"module 'anypca' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_CLASSES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
