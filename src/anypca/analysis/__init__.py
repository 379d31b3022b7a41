"""From a fitted model to a conclusion.

Each function takes the model first. A table comes back as a frame or a DataArray where
the fit or X had labels, and otherwise as an array of the model's library.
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
