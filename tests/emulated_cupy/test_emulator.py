"""The emulator against numpy, so that it cannot pass the suite by doing nothing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import cupyx.scipy.sparse
import numpy as np
import pytest
import scipy.sparse

from conformance.datasets import noise
from conformance.oracle import assert_close

from . import compiler, counts


def definite(xp, x):
    return x.mT @ x + xp.eye(x.shape[-1], dtype=x.dtype)


def rebuilt(u, s, vt):
    return u * s[..., None, :] @ vt


def by_eigh(xp, x):
    values, vectors = xp.linalg.eigh(definite(xp, x))
    return rebuilt(vectors, xp.sqrt(values), vectors.mT)


# Each goes through another part of the emulator. Factors whose signs are free are
# multiplied together again.
OPERATIONS = {
    "elementwise": lambda xp, x: xp.where(x > 0, xp.sqrt(xp.abs(x)), x * x),
    "reduction": lambda xp, x: xp.sum(x, axis=-2),
    "long reduction": lambda xp, x: xp.max(x),
    "scan": lambda xp, x: xp.cumsum(xp.abs(x).ravel()) / x.size,
    "nonzero": lambda xp, x: x[xp.nonzero(x > 0)],
    "argmax": lambda xp, x: xp.argmax(x, axis=-1),
    "sort": lambda xp, x: xp.sort(x, axis=-2),
    "argsort": lambda xp, x: xp.argsort(x, axis=-1),
    "searchsorted": lambda xp, x: xp.searchsorted(xp.arange(-1.0, 1), x),
    "atomic": lambda xp, x: xp.bincount((x > 0).ravel() * 1, xp.abs(x).ravel()) / 1e3,
    "product": lambda xp, x: x[..., ::2, 1:].mT @ x[..., ::2, :],
    "eigh": by_eigh,
    "eigvalsh": lambda xp, x: xp.linalg.eigvalsh(definite(xp, x)),
    "cholesky": lambda xp, x: xp.linalg.cholesky(definite(xp, x)),
    "inv": lambda xp, x: 100 * xp.linalg.inv(definite(xp, x)),
    "solve": lambda xp, x: 100 * xp.linalg.solve(definite(xp, x), x.mT),
    "qr": lambda xp, x: xp.abs(xp.linalg.qr(x)[0]),
    "svd": lambda xp, x: rebuilt(*xp.linalg.svd(x, full_matrices=False)),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((300, 7), "f8"), ((3, 300, 7), "f8"), ((300, 7), "f4")]
)
def test_it_computes_what_numpy_does(name, shape, dtype):
    x = noise(*shape).astype(dtype)
    found, expected = OPERATIONS[name](cp, cp.asarray(x)), OPERATIONS[name](np, x)
    assert isinstance(found, cp.ndarray)
    slack = 200 * np.finfo(dtype).eps * abs(expected).max()
    assert_close(found.get(), expected, atol=slack)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(("dtype", "index"), [("f4", "i4"), ("f8", "i8")])
def test_it_multiplies_a_sparse_matrix_as_numpy_does_its_dense_copy(layout, dtype, index):
    x, right = np.maximum(noise(30, 20), 0).astype(dtype), noise(20, 3).astype(dtype)
    matrix = getattr(cupyx.scipy.sparse, f"{layout}_matrix")(scipy.sparse.coo_array(x))
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    assert_close((matrix @ cp.asarray(right)).get(), x @ right, atol=50 * np.finfo(dtype).eps)


def test_an_operand_on_another_device_is_refused():
    with cp.cuda.Device(1):
        there = cp.ones(3)
        assert (there + 1).device.id == 1
    with pytest.raises(ValueError, match="current device"):
        there + 1
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError):
        cp.cuda.Device(2).use()


def test_memory_that_was_never_written_is_nan():
    cp.get_default_memory_pool().free_all_blocks()
    assert np.isnan(cp.empty(10**7).get()).all()


def test_launches_and_waits_are_counted():
    x, before = cp.ones(3), counts()
    assert float((x + x).sum()) == 6
    assert np.subtract(counts(), before).tolist() == [2, 1]


def test_a_kernel_is_compiled_once_and_appears_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "_folder", lambda: tmp_path)

    def build_and_load(source='extern "C" int answer() { return 42; }'):
        path = compiler.build("answer.so", ["-shared", "-xc++", "-"], source)
        program = f"import ctypes; print(ctypes.CDLL({str(path)!r}).answer())"
        return int(subprocess.check_output([sys.executable, "-c", program]))

    with pytest.raises(SystemError, match="cannot compile"):
        build_and_load("not C++")
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(build_and_load) for _ in range(4)]
    assert [job.result() for job in jobs] == [42] * 4
    assert build_and_load("not C++") == 42
    assert [path.name for path in tmp_path.iterdir()] == ["answer.so"]
