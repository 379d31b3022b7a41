"""The PCA of the complete data, estimated by EM where values are missing at random.

EM estimates the expected scatter: that of the rows filled with their conditional means,
plus the conditional covariance of each row's missing values. Start at estimate.py,
which chooses between the estimators in full.py and factors.py.
"""
