"""The mathematics, written against the Array API standard alone. Start at solve.py.

Data is (..., n, d). So that everything broadcasts over the leading axes, vectors are
rows (..., m, d), a value per vector is a column (..., m, 1), a value per feature is
a row (..., 1, d), and a value per data set is (..., 1, 1).

docs/numerics.md derives each tolerance and threshold.
"""
