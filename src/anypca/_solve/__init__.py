"""The mathematics, written against the Array API standard alone. Start at ordinary.py.

That takes the usual case in a straight line, and solve.py takes any other. A fit measures the rows'
`moments`, sets up one of the `operators` whose eigenvalues are the variances, and hands it to the
`eigensolvers`. `spectrum` keeps the leading pairs, and `model` puts them in the data's units.

Data has shape (..., n, d), where the leading axes are a stack of separate problems. So
that everything broadcasts over those axes, the solver's arrays keep two more:

    m vectors                  (..., m, d), as rows
    a value for each vector    (..., m, 1)
    a value for each feature   (..., 1, d)
    a value for each problem   (..., 1, 1)

A denotes the centred and scaled data, λ a variance, σ its square root, λ₁ the largest
variance, and ε the machine epsilon. A component is *null* if its variance is only
rounding error. The *tail* is the variances that are not kept.

docs/numerics.md derives each tolerance and threshold.
"""
