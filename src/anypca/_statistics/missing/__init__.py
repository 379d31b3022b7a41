"""The PCA of the complete data, estimated by EM where values are missing at random.

EM estimates the expected scatter: that of the rows filled with their conditional means,
plus the conditional covariance of each row's missing values. Start at estimate.py,
which chooses between the estimators in full.py and factors.py.
"""

# No imputed direction is null above this share of its columns' variances.
IMPUTED_NULL_BELOW = 1e-8


def has_rows_for_any_count(n: int, d: int) -> bool:
    """Tell whether n ≥ 10 d. With fewer rows, EM's whole covariance collapses."""
    return n >= 10 * d
