"""Labels and shapes. They come off an input here, and go back on its results.

`Features` owns those of the columns, and `Samples` those of the rows.
"""
