"""Working with a fitted model: choosing k, reading its features, its uncertainty and its outliers.

Each function takes the model first, and leaves it unchanged. A table is a data frame or a DataArray
if the fit or X had labels, and otherwise an array of the model's library.
"""

from ._alignment import align
from ._angles import angles
from ._bootstrap import Bootstrap, Interval, bootstrap
from ._inliers import inliers
from ._interpretation import correlations, cos2, feature_contributions
from ._member import member
from ._monitoring import Blame, Monitoring, blame, monitor
from ._rotation import Rotation, rotate
from ._scores import least_squares_scores
from ._validation import CrossValidation, cross_validate

__all__ = [
    "Blame",
    "Bootstrap",
    "CrossValidation",
    "Interval",
    "Monitoring",
    "Rotation",
    "align",
    "angles",
    "blame",
    "bootstrap",
    "correlations",
    "cos2",
    "cross_validate",
    "feature_contributions",
    "inliers",
    "least_squares_scores",
    "member",
    "monitor",
    "rotate",
]
