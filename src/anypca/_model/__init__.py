"""The fitted state, and the work behind each method of `PCA`.

`fitting` and `stream` make a `Fit`, and `apply` runs one over new rows.
"""
