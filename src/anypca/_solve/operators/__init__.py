"""The covariance or the Gram matrix, formed or known only through its products.

`base` is the interface that the eigensolvers see, and `covariance` and `gram` implement it.
"""
