"""Step 2: form the covariance or the Gram matrix, or multiply by it.

`operators` is the interface that the eigensolvers see, and `covariance` and `gram`
implement it. `scatter` sums the covariance during step 1's pass over the rows, in a
precision that `sampling` chooses and with the errors that `dither` bounds.
"""
