"""Step 1: centre and scale the columns.

`measure` reads the rows and gives their `moments`. From those, `standardise` derives
each column's mean and scale. The centred data itself is never stored.
"""
