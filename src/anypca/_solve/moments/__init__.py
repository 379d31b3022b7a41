"""The rows' mean and scatter, and how to centre and scale the columns.

`measure` reads the rows and gives their `moments`, through one of the passes in `scatter` and
`split`. From those, `standardise` derives each column's mean and scale. The centred data itself is
never stored.
"""
