"""The PCA of the complete data, estimated by EM from cells that are missing at random.

What EM estimates is the expected scatter: that of the filled rows, plus the covariance
that is left in each row's holes.
"""
