"""The rows' mean and scatter, and how to centre and scale the columns.

`measure` reads the rows in one of the `passes`, and `from_sums` turns its sums into `moments`. From
those, `standardise` derives each column's mean and scale. The centred data itself is never stored.
"""
