"""Step 5: the fitted model, which projects rows on its components.

`model` holds the arrays. `likelihood` reads them as a Gaussian distribution, and
`posterior` conditions that distribution on the observed values of incomplete rows.
"""
