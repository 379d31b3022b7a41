"""Exact, fast PCA for any library that follows the Array API standard."""

from . import plot
from ._model.fit import NotFittedError
from ._model.summary import Summary
from ._pca import PCA

__version__ = "0.1.0"
__all__ = ["PCA", "NotFittedError", "Summary", "plot"]
