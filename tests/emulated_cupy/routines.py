"""cuBLAS's and cuSOLVER's routines, by numpy and LAPACK. Arguments are pointers.

Names and the order of parameters are those of NVIDIA's libraries. CuPy always asks for
products with alpha = 1 and beta = 0.
"""

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from conformance.gpu_arithmetic import product, spoil_eigenvectors

from .memory import FLOATS, matrix, pointers, vector, write_status

COMPUTE_TF32 = 77
INT_BYTES = 4


def _multiply(dtype, transposed, sizes, operands, tf32=False):
    """`operands` are the pointer and the leading dimension of A, of B and of AB."""
    (m, n, k), ((a, lda), (b, ldb), (c, ldc)) = sizes, operands
    A = matrix(a, k, m, lda, dtype).T if transposed[0] else matrix(a, m, k, lda, dtype)
    B = matrix(b, n, k, ldb, dtype).T if transposed[1] else matrix(b, k, n, ldb, dtype)
    with np.errstate(all="ignore"):
        matrix(c, m, n, ldc, dtype)[...] = product(A, B, tf32) if dtype == np.float32 else A @ B


def gemmEx(handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
    a, kind, lda, b, _, ldb, _, c, _, ldc, compute, _ = rest
    transposed, operands = (transpose_a, transpose_b), [(a, lda), (b, ldb), (c, ldc)]
    _multiply(FLOATS[kind], transposed, (m, n, k), operands, compute == COMPUTE_TF32)


def gemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
    a, kind, lda, step_a, b, _, ldb, step_b, _, c, _, ldc, step_c, count, *more = rest
    dtype, transposed = np.dtype(FLOATS[kind]), (transpose_a, transpose_b)
    stacks = [(a, step_a, lda), (b, step_b, ldb), (c, step_c, ldc)]
    for i in range(count):
        operands = [(x + i * step * dtype.itemsize, ld) for x, step, ld in stacks]
        _multiply(dtype, transposed, (m, n, k), operands, more[0] == COMPUTE_TF32)


def xsyevd(handle, options, job, upper, order, kind, a, lda, real, w, *rest):
    dtype, status_pointer, name = FLOATS[kind], rest[-1], "syevd" if kind == real else "heevd"
    A, values = matrix(a, order, order, lda, dtype), vector(w, order, FLOATS[real])
    values[...], A[...], status = (
        get_lapack_funcs(name, dtype=dtype)(A, lower=not upper)
        if np.isfinite(A).all()
        else (np.nan, np.nan, 1)
    )
    spoil_eigenvectors(values, A)
    write_status(status_pointer, status)


class Typed:
    """The routines that have a form for each float, such as sgetrf and dgetrf."""

    def __init__(self, dtype):
        self.dtype = dtype

    def _lapack(self, name, *arguments, **options):
        return get_lapack_funcs(name, dtype=self.dtype)(*arguments, **options)

    def getrf(self, handle, m, n, a, lda, work, pivots, info):
        A = matrix(a, m, n, lda, self.dtype)
        A[...], vector(pivots, n, np.int32)[...], status = self._lapack("getrf", A)
        write_status(info, status)

    def getrs(self, handle, transpose, n, count, a, lda, pivots, b, ldb, info):
        A, B = matrix(a, n, n, lda, self.dtype), matrix(b, n, count, ldb, self.dtype)
        pivots = vector(pivots, n, np.int32).copy()  # scipy shifts them in place
        B[...], status = self._lapack("getrs", A, pivots, B, trans=transpose)
        write_status(info, status)

    def potrf(self, handle, upper, n, a, lda, work, work_size, info):
        A = matrix(a, n, n, lda, self.dtype)
        A[...], status = self._lapack("potrf", A, lower=not upper, clean=False)
        write_status(info, status)

    def geam(self, handle, transpose_a, transpose_b, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
        """CuPy uses it to turn rows into columns, which cuSPARSE wants."""
        assert transpose_a
        matrix(c, m, n, ldc, self.dtype)[...] = matrix(a, n, m, lda, self.dtype).T

    def trsm(self, handle, side, upper, transpose, unit, m, n, alpha, a, lda, b, ldb):
        A, B = matrix(a, m, m, lda, self.dtype), matrix(b, m, n, ldb, self.dtype)
        solve = get_blas_funcs("trsm", dtype=self.dtype)
        B[...] = solve(1.0, A, B, side=side, lower=not upper, trans_a=transpose, diag=unit)

    def trsmBatched(self, handle, side, upper, transpose, unit, m, n, alpha, *rest):
        a, lda, b, ldb, count = rest
        for factor, sides in zip(pointers(a, count), pointers(b, count), strict=True):
            self.trsm(handle, side, upper, transpose, unit, m, n, alpha, factor, lda, sides, ldb)

    def geqrf(self, handle, m, n, a, lda, tau, work, work_size, info):
        A, scales = matrix(a, m, n, lda, self.dtype), vector(tau, min(m, n), self.dtype)
        A[...], scales[...], _, status = self._lapack("geqrf", A)
        write_status(info, status)

    def orgqr(self, handle, m, n, k, a, lda, tau, work, work_size, info):
        A = matrix(a, m, n, lda, self.dtype)
        A[...], _, status = self._lapack("orgqr", A, vector(tau, k, self.dtype))
        write_status(info, status)

    def gesvd(self, handle, job_u, job_vt, m, n, a, lda, s, u, ldu, vt, ldvt, *rest):
        A, full = matrix(a, m, n, lda, self.dtype), job_u == ord("A")
        U, values, Vt, status = self._lapack("gesvd", A, full_matrices=full)
        vector(s, n, self.dtype)[...] = values
        if u:
            matrix(u, *U.shape, ldu, self.dtype)[...] = U
            matrix(vt, n, n, ldvt, self.dtype)[...] = Vt
        write_status(rest[-1], status)

    def gemmBatched(self, handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
        a, lda, b, ldb, _, c, ldc, count = rest
        for each in zip(*(pointers(x, count) for x in (a, b, c)), strict=True):
            operands = zip(each, (lda, ldb, ldc), strict=True)
            _multiply(self.dtype, (transpose_a, transpose_b), (m, n, k), operands)

    def potrfBatched(self, handle, upper, n, a, lda, info, count):
        for i, each in enumerate(pointers(a, count)):
            self.potrf(handle, upper, n, each, lda, 0, 0, info + i * INT_BYTES)

    def getrfBatched(self, handle, n, a, lda, pivots, info, count):
        for i, each in enumerate(pointers(a, count)):
            own_pivots, own_info = pivots + i * n * INT_BYTES, info + i * INT_BYTES
            self.getrf(handle, n, n, each, lda, 0, own_pivots, own_info)

    def getrsBatched(self, handle, transpose, n, k, a, lda, pivots, b, ldb, info, count):
        systems = zip(pointers(a, count), pointers(b, count), strict=True)
        for i, (factors, sides) in enumerate(systems):
            own = pivots + i * n * INT_BYTES
            self.getrs(handle, transpose, n, k, factors, lda, own, sides, ldb, info)

    def getriBatched(self, handle, n, a, lda, pivots, c, ldc, info, count):
        for each in pointers(c, count):
            matrix(each, n, n, ldc, self.dtype)[...] = np.eye(n)
        vector(info, count, np.int32)[...] = 0
        self.getrsBatched(handle, False, n, n, a, lda, pivots, c, ldc, info, count)
