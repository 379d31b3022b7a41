"""Interpreting a fitted model: its features, its uncertainty and its outliers.

Each function takes the model first. A table is a data frame or a DataArray if the fit
or X had labels, and otherwise an array of the model's library.
"""

from ._angles import angles
from ._bootstrap import Bootstrap, Interval, bootstrap
from ._interpretation import correlations, cos2, feature_contributions
from ._monitoring import Blame, Monitoring, blame, monitor
from ._rotation import Rotation, rotate

__all__ = [
    "Blame",
    "Bootstrap",
    "Interval",
    "Monitoring",
    "Rotation",
    "angles",
    "blame",
    "bootstrap",
    "correlations",
    "cos2",
    "feature_contributions",
    "monitor",
    "rotate",
]
