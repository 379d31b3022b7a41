"""Modules that take the place of CuPy's bindings to cuBLAS, cuSOLVER, cuSPARSE and Thrust."""

import math
import sys
from types import ModuleType

import numpy as np

from conformance.gpu_arithmetic import spoil_eigenvectors

from . import routines, sparse_routines
from .memory import vector

CUBLAS_CONSTANTS = {
    "OP_N": 0,
    "OP_T": 1,
    "OP_C": 2,
    "FILL_MODE_LOWER": 0,
    "FILL_MODE_UPPER": 1,
    "SIDE_LEFT": 0,
    "DIAG_NON_UNIT": 0,
    "DEFAULT_MATH": 0,
    "TENSOR_OP_MATH": 1,
    "GEMM_DEFAULT": -1,
    "GEMM_DEFAULT_TENSOR_OP": 99,
    "COMPUTE_16F": 64,
    "COMPUTE_16F_PEDANTIC": 65,
    "COMPUTE_32F": 68,
    "COMPUTE_32F_PEDANTIC": 69,
    "COMPUTE_64F": 70,
    "COMPUTE_64F_PEDANTIC": 71,
    "COMPUTE_32F_FAST_16BF": 75,
    "COMPUTE_32F_FAST_TF32": routines.COMPUTE_TF32,
}
TYPED_BLAS = ("gemmBatched", "getrfBatched", "getrsBatched", "getriBatched")
TYPED_BLAS += ("trsm", "trsmBatched", "geam")
TYPED_SOLVERS = ("getrf", "getrs", "potrf", "potrfBatched", "geqrf", "orgqr", "gesvd")


def install():
    """Some must be in place before CuPy is imported, and some go in afterwards."""
    import cupy_backends.cuda.libs as bindings

    bindings.cublas, bindings.cusolver, bindings.cusparse = _cublas(), _cusolver(), _cusparse()
    stack_solvers = _module(
        "cupyx.cusolver",
        check_availability=_one,
        syevj=_stacked_eigh,
        _gesvdj_batched=_stacked_svd,
        _gesvd_batched=lambda a, dtype, *rest: _stacked_svd(a, *rest),
        _geqrf_orgqr_batched=lambda a, mode: _by_numpy(np.linalg.qr, a, mode),
    )

    import cupy
    import cupyx

    cupyx.cusolver, cupy.cuda.cublas = stack_solvers, bindings.cublas
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = _sort, _argsort


def _one(*arguments):
    """Serves as any handle, mode or size of a workspace, since none is ever read."""
    return 1


def _module(name, **contents):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents)
    return module


def _binding(name, typed_routines, **contents):
    for letter, dtype in (("s", np.float32), ("d", np.float64)):
        for routine in typed_routines:
            contents[letter + routine] = getattr(routines.Typed(dtype), routine)
            contents[f"{letter}{routine}_bufferSize"] = _one
    return _module(
        f"cupy_backends.cuda.libs.{name}",
        **dict.fromkeys(["create", "destroy", "setStream"], _one),
        getVersion=lambda *_: 120900,
        **contents,
    )


def _cublas():
    return _binding(
        "cublas",
        TYPED_BLAS,
        getMathMode=_one,
        setMathMode=_one,
        gemmEx=routines.gemmEx,
        gemmStridedBatchedEx=routines.gemmStridedBatchedEx,
        **{f"CUBLAS_{name}": value for name, value in CUBLAS_CONSTANTS.items()},
    )


def _cusolver():
    return _binding(
        "cusolver",
        TYPED_SOLVERS,
        createParams=_one,
        destroyParams=_one,
        xsyevd=routines.xsyevd,
        xsyevd_bufferSize=lambda *_: (1, 1),
        CUSOLVER_EIG_MODE_NOVECTOR=0,
        CUSOLVER_EIG_MODE_VECTOR=1,
    )


def _cusparse():
    return _binding(
        "cusparse",
        (),
        **dict.fromkeys(sparse_routines.UNUSED, _one),
        **{x: getattr(sparse_routines, x) for x in ("createCsr", "createDnMat", "spMM")},
        **{f"CUSPARSE_{name}": value for name, value in sparse_routines.CONSTANTS.items()},
    )


# CuPy's wrappers for stacks are compiled against cuSOLVER, so they are replaced whole.


def _by_numpy(function, stack, *arguments):
    """Reading the stack counts as a wait, as CuPy's check of the status would."""
    import cupy

    return tuple(map(cupy.asarray, function(stack.get(), *arguments)))


def _stacked_eigh(stack, UPLO="L", with_eigen_vector=True):
    def eigh(matrices):
        spoil_eigenvectors(*(pairs := np.linalg.eigh(matrices, UPLO)))
        return pairs

    values, vectors = _by_numpy(eigh, stack)
    return (values, vectors) if with_eigen_vector else values


def _stacked_svd(stack, full_matrices, compute_uv, overwrite):
    u, s, vt = _by_numpy(np.linalg.svd, stack, full_matrices)
    return u, s, vt.mT


def _sorted_array(pointer, shape, dtype, options):
    if any(options):
        raise NotImplementedError("The emulator sorts in rising order only.")
    return vector(pointer, math.prod(shape), dtype).reshape(shape)


def _sort(dtype, data, keys, shape, *options, **named):
    _sorted_array(data, shape, dtype, [*options, *named.values()]).sort(kind="stable")


def _argsort(dtype, indices, data, keys, shape, *options, **named):
    if size := math.prod(shape):
        values = _sorted_array(data, shape, dtype, [*options, *named.values()])
        vector(indices, size, np.int64)[...] = values.argsort(kind="stable").ravel()
