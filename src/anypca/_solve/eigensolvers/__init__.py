"""Finding an operator's eigenpairs, and checking their accuracy.

`contract` says what any eigensolver must return. `dense` calls `eigh`, and `graded` takes its
place for columns of very different sizes. `subspace` and `lanczos` search for a few leading pairs,
and `deflation` repeats the latter on steep spectra. `tail` estimates the variances that a search
leaves. `accuracy` decides whether a result stands or needs more work, and `probe` tests
whatever is about to be returned.
"""
