"""What is built on a PCA: missing values, the likelihood, outlier limits and derivatives.

It keeps the solver's conventions for shapes and symbols, which `_solve` explains.
"""
