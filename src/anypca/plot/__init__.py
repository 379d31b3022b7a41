"""Figures of a fitted model. They need matplotlib, which is imported on first use.

Each function takes the model first, and returns the axes that it drew on. Data may be
in any library. Arguments count components from 0, and axis titles from PC1.
"""

from ._arrows import biplot, correlation_circle
from ._loadings import loadings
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
