"""Devices that lack something, imitated with array-api-strict."""

from types import SimpleNamespace

import array_api_strict as xp
import marray
import numpy as np
import pytest
import torch

from anypca import PCA
from anypca._platform.backend import namespace
from conformance import datasets
from conformance.library import Library
from conformance.oracle import assert_accurate, assert_close
from conformance.stand_in import StandIn, Work


@pytest.fixture
def exported(monkeypatch):
    """The shapes of the arrays that leave the device."""
    shapes, array_type = [], type(xp.zeros(1))
    export = array_type.__dlpack__

    def recording(array, **options):
        shapes.append(array.shape)
        return export(array, **options)

    monkeypatch.setattr(array_type, "__dlpack__", recording)
    return shapes


@pytest.mark.parametrize("shape", [(400, 300), (300, 400)])
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_only_the_numbers_that_steer_a_search_visit_the_host(exported, shape, solver):
    X = Library("array_api_strict", "device1").array(datasets.decaying(*shape), "f4")
    pca = PCA(4, scale=True, svd_solver=solver)
    pca.inverse_transform(pca.fit_transform(X, sample_weight=X[:, 0]))
    pca.score(X)
    assert all(width == 1 and height <= 32 for height, width in exported)


@pytest.mark.parametrize("shape", [(1500, 100), (100, 1500)])
def test_without_eigh_only_small_matrices_visit_the_host(monkeypatch, exported, shape):
    def missing(matrix):
        raise NotImplementedError

    monkeypatch.setattr(xp.linalg, "eigh", missing)
    lib = Library("array_api_strict", "no_float64")
    X = datasets.spread(*shape, np.geomspace(1, 1e-4, 80)).astype(np.float32)
    pca = PCA().fit(lib.array(X))
    assert max(exported) == (100, 100)
    assert_accurate(pca, X, lib=lib)


def test_nan_from_eigh_is_an_error(monkeypatch):
    monkeypatch.setattr(xp.linalg, "eigh", lambda m: (m[0, :] * np.nan, m))
    with pytest.raises(ValueError, match="eigh did not converge"):
        PCA().fit(xp.asarray(datasets.noise(9, 3)))


def test_what_to_refuses():
    pca, narrow = PCA().fit(datasets.noise(9, 3) * 1e60), xp.Device("no_float64")
    with pytest.raises(ValueError, match="beyond the range of float32"):
        pca.to(xp, device=narrow)
    with pytest.raises(ValueError, match="must be float32;"):
        pca.to(xp, device=narrow, dtype=xp.float64)
    with pytest.raises(ValueError, match="float32 or float64"):
        pca.to(np, dtype=np.float16)
    with pytest.raises(TypeError, match="array module"):
        pca.to("cuda")


def test_a_failure_that_a_solver_reports_is_our_error(monkeypatch):
    def failing(matrix):
        raise np.linalg.LinAlgError("Error reported by syevd. devInfo = 3")

    monkeypatch.setattr(xp.linalg, "eigh", failing)
    with pytest.raises(ValueError, match=r"eigh did not converge.*devInfo = 3"):
        PCA().fit(xp.asarray(datasets.noise(9, 3)))


def test_a_linalg_without_eigh_solves_on_the_host(monkeypatch):
    monkeypatch.delattr(xp.linalg, "eigh")
    lib, X = Library("array_api_strict", None), datasets.decaying(60, 8)
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


def test_a_library_that_lacks_more_is_told_what():
    partial = SimpleNamespace(**{x: getattr(xp, x) for x in xp.__all__ if x != "take"})
    partial.__name__ = "partial"

    class Array:
        def __array_namespace__(self, api_version=None):
            return partial

    with pytest.raises(TypeError, match="partial lacks take of"):
        PCA().fit(Array())


def test_a_library_whose_dlpack_takes_no_device():
    masked, X = marray.masked_namespace(np), datasets.decaying(60, 8)
    assert_accurate(PCA(3).fit(masked.asarray(X)).to(np), X)


def test_the_mask_of_such_a_library_marks_missing_values():
    X = datasets.with_holes(datasets.decaying(200, 8), 0.05)
    masked = marray.masked_namespace(np).asarray(np.nan_to_num(X), mask=np.isnan(X))
    with pytest.raises(ValueError, match="masked values"):
        PCA(2).fit(masked)
    found, expected = (PCA(2, missing="impute").fit(x).to(np) for x in (masked, X))
    assert_close(found.components_, expected.components_, atol=1e-9)


def test_bfloat16_counts_as_float32_where_isdtype_does_not_know_it(monkeypatch):
    def unknown(dtype, kind):
        raise TypeError(dtype)

    monkeypatch.setattr(namespace(torch.ones(1)), "isdtype", unknown)
    assert PCA(1).fit_transform(torch.eye(3, dtype=torch.bfloat16)).dtype == torch.float32


def test_advice_for_a_list_of_rows_on_a_gpu():
    with StandIn("cuda:0") as gpu, pytest.raises(TypeError, match="stack them"):
        PCA().fit(list(torch.ones(3, 2, device=gpu.device)))


def test_the_stand_in_notices_mixed_devices_and_counts_work():
    with StandIn("mps") as gpu:
        there = torch.ones(4, 3, device=gpu.device)
        with pytest.raises(RuntimeError, match="on the host"):
            there + torch.ones(3)
        with pytest.raises(TypeError, match="float64"):
            there.double()
        with Work(gpu) as work:
            float((there.mT @ there).sum())
    assert (work.launches, work.host_reads, work.flops.total()) == (2, 1, 72)


def test_nulls_survive_a_merge_though_eigh_is_not_quite_orthonormal(monkeypatch):
    """numpy's float32 `eigh` works in float64. Those of JAX and torch err as this one does."""
    lib, eigh, rng = (
        Library("array_api_strict", "no_float64"),
        xp.linalg.eigh,
        np.random.default_rng(0),
    )

    def rough_eigh(matrix):
        values, vectors = eigh(matrix)
        errors = rng.normal(0, 1e-6 / matrix.shape[-1] ** 0.5, matrix.shape)
        return values, vectors + lib.array(errors.astype(np.float32))

    monkeypatch.setattr(xp.linalg, "eigh", rough_eigh)
    X = np.eye(5, dtype=np.float32)[rng.integers(5, size=(600, 6))].reshape(600, -1)
    first, second = (PCA().fit(lib.array(half)) for half in np.split(X, 2))
    assert np.count_nonzero(lib.host(first.merge(second).explained_variance_)) == 30 - 6
