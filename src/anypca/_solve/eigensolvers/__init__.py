"""Finding an operator's eigenpairs, and checking their accuracy.

`dense` calls `eigh`, and `graded` takes its place for columns of very different sizes.
`krylov` finds a few leading pairs, with help from `warm_start` and `deflation`.
`accuracy` decides whether a result stands or needs more work.
"""
