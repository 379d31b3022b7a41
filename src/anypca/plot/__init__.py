"""Figures of a fitted model. They need matplotlib, which is imported on use.

Each function takes the model first, draws on `ax` or on a new figure, and returns the
axes. Data may be in any library. `components` counts from 0.
"""

from ._features import biplot, correlation_circle, loadings
from ._monitoring import control_chart, outliers
from ._rows import scores
from ._scree import scree

__all__ = [
    "biplot",
    "control_chart",
    "correlation_circle",
    "loadings",
    "outliers",
    "scores",
    "scree",
]
