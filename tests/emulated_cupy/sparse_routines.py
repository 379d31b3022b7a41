"""The part of cuSPARSE that multiplies a CSR matrix by a dense one, by scipy.

Names and parameters are those that `cupyx.cusparse.spmm` passes. A descriptor is a view of the
device's memory. CuPy always asks for alpha = 1 and beta = 0.
"""

import numpy as np
from scipy.sparse import csr_array

from .memory import FLOATS, matrix, vector

CONSTANTS = {
    "INDEX_BASE_ZERO": 0,
    "INDEX_32I": 2,
    "INDEX_64I": 3,
    "OPERATION_NON_TRANSPOSE": 0,
    "OPERATION_TRANSPOSE": 1,
    "ORDER_COL": 1,
    "MM_ALG_DEFAULT": 0,
}
INDICES = {2: np.int32, 3: np.int64}
# These take or give nothing that the emulator reads.
UNUSED = ["createMatDescr", "destroyMatDescr", "destroySpMat", "destroyDnMat", "spMM_bufferSize"]
UNUSED += ["csrGet", "dnMatGet", "is_cuda_python_build"]


def createCsr(rows, columns, stored, indptr, indices, values, of_indptr, of_indices, base, kind):
    if of_indptr != of_indices:
        raise ValueError("cuSPARSE refuses offsets and indices of different types.")
    indptr = vector(indptr, rows + 1, INDICES[of_indptr])
    parts = vector(values, stored, FLOATS[kind]), vector(indices, stored, indptr.dtype), indptr
    described = csr_array(parts, shape=(rows, columns))
    described.check_format()
    if described.nnz != stored or not described.has_canonical_format:
        raise ValueError("CuPy was told that this matrix is canonical, and it is not.")
    return described


def createDnMat(rows, columns, leading, values, kind, order):
    return matrix(values, rows, columns, leading, FLOATS[kind])


def spMM(handle, transpose_a, transpose_b, alpha, A, B, beta, C, kind, algorithm, buffer):
    if {A.dtype, B.dtype, C.dtype} != {np.dtype(FLOATS[kind])}:
        raise ValueError("The emulator multiplies in one type only.")
    C[...] = (A.T if transpose_a else A) @ (B.T if transpose_b else B)
