"""The `X` of an AnnData file that is opened with backed="r"."""

import anndata
import h5py
import numpy as np
import pytest
from scipy import sparse

from anypca import PCA
from conformance import datasets
from conformance.oracle import assert_accurate, assert_close, signed

from .benchmarks import data

FORMS = [np.asarray, sparse.csr_matrix]


@pytest.fixture
def backed(request, tmp_path):
    def put(X):
        anndata.AnnData(X).write_h5ad(tmp_path / "cells.h5ad")
        cells = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
        request.addfinalizer(cells.file.close)
        return cells.X

    return put


def counts(n, d):
    return np.maximum(np.round(10 * datasets.spread(n, d, 0.8 ** np.arange(20))), 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(3000, 40), (60, 2000)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_backed_cells_meet_the_accuracy(backed, form, shape, dtype):
    X, weights = counts(*shape).astype(dtype), np.arange(shape[0]) % 3
    stored, pca = backed(form(X)), PCA(3, scale=True)
    scores = pca.fit_transform(stored, sample_weight=weights)
    assert_accurate(pca, X, weights)
    assert (type(scores), scores.dtype) == (np.ndarray, dtype)
    assert_close(scores, pca.transform(X), atol=1e-3 if dtype == np.float32 else 1e-9)


@pytest.mark.parametrize("form", FORMS)
def test_backed_cells_are_read_by_row_ranges(backed, form, monkeypatch):
    X = counts(80_000, 40)
    stored, shares, read = backed(form(X)), [], h5py.Dataset.__getitem__

    # AnnData opens its own datasets, so a counting subclass cannot be slipped in.
    def recording(dataset, *where, **options):
        cells = read(dataset, *where, **options)
        if dataset.name in ("/X", "/X/data"):
            shares.append(np.size(cells) / dataset.size)
        return cells

    monkeypatch.setattr(h5py.Dataset, "__getitem__", recording)
    pca = PCA(3).fit(stored)
    assert 0.99 < sum(shares) < 1.1
    scores = pca.transform(stored)
    assert max(shares) < 1 / 2
    svd = assert_accurate(pca, X)
    assert_close(scores, svd.standardised @ signed(svd.axes[:3]).T, atol=1e-7)


def test_backed_cells_that_could_never_be_dense(backed):
    """Each row holds one cell, so the variances are known in closed form."""
    heights = 1 / np.arange(1, 20_002)
    X = sparse.csr_matrix(sparse.kron(sparse.diags(heights), [[1], [-1]]))
    pca = PCA(2)
    scores = pca.fit_transform(backed(X))
    assert pca.solver_ == "krylov"
    assert_close(pca.explained_variance_, 2 * heights[:2] ** 2 / 40_001, rtol=2e-9)
    assert_close(scores[:4:2], np.diag(heights[:2]), atol=1e-8)


class Unindexed(anndata.AnnData):
    def __getitem__(self, index):
        pytest.fail("numpy takes minutes to walk an AnnData as nested sequences")


@pytest.mark.parametrize("method", ["fit", "partial_fit", "transform"])
def test_the_object_itself_is_refused_at_once(method):
    X = datasets.noise(30, 4)
    with pytest.raises(TypeError, match=r"\.X\b"):
        getattr(PCA(2).fit(X), method)(Unindexed(X))


def test_a_file_with_a_gene_mask_is_read_once(tmp_path, monkeypatch):
    X = data.log_counts(3000, 4000, 0.05)
    anndata.AnnData(X).write_h5ad(tmp_path / "cells.h5ad")
    backed, rows = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r").X, []
    read = type(backed).__getitem__
    monkeypatch.setattr(type(backed), "__getitem__", lambda *x: rows.append(read(*x)) or rows[-1])
    PCA(30, feature_weight=np.arange(4000) % 3 == 0).fit(backed)
    assert sum(x.shape[0] for x in rows) == 3000
