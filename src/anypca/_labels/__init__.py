"""Labels and shapes, which are taken off an input here and put back on its results.

`Features` owns those of the columns, and `Samples` those of the rows. Start at
reading.py. No other package looks at the labels of pandas, polars or xarray.
"""
