"""The work that sparse rows send to a GPU, and the routes that its prices choose."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy import sparse

from anypca import PCA
from anypca._platform.backend import backend_of
from anypca._solve.power_law import USUAL_SPARSE, PowerLaw
from anypca._solve.prices import prices_on
from anypca._solve.route import choose_route
from anypca._solve.searches import Problem
from anypca._solve.settings import Settings
from conformance.oracle import SVD, assert_close

from .test_precision import counted
from .test_training_steps import Peak

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor")


@contextmanager
def on_a_gpu(X, card="data-centre"):
    with counted(X.data, card=card) as (values, work):
        places = (torch.asarray(x, device=values.device) for x in (X.indptr, X.indices))
        options = {"device": values.device, "check_invariants": False}
        yield torch.sparse_csr_tensor(*places, values, X.shape, **options), work


def counts(n, d, density=0.07):
    X = sparse.random_array((n, d), density=density, format="csr", dtype="f4", rng=0)
    X.data /= np.float32(1) + X.indices.astype("f4")
    return X


def test_the_stand_in_refuses_a_sparse_square():
    with on_a_gpu(counts(20, 10)) as (X, _):
        for multiply in (torch.matmul, torch.sparse.mm):
            with pytest.raises(RuntimeError, match="insufficient resources"):
                multiply(X.t(), X)


@pytest.mark.parametrize(
    ("n", "d", "density", "iterates"),
    [
        (500_000, 2000, 0.07, False),
        (20_000, 2000, 0.07, False),
        (100_000, 2000, 0.01, False),
        (200_000, 20_000, 0.02, True),
        (200_000, 20_000, 0.07, True),
    ],
)
def test_the_route_that_was_quicker_on_an_h100(n, d, density, iterates):
    with counted(np.ones(1), card="data-centre") as (x, _):
        prices = prices_on(backend_of(x), 1.0)
    law = PowerLaw(USUAL_SPARSE, d)
    problem = Problem(n, d, law, prices=prices, costs=(1.0, 1.0, 1.0), density=density)
    assert bool(choose_route(problem, Settings(50)).on_data) == iterates


@pytest.mark.parametrize("how", ["fit", "partial_fit", "wide"])
def test_a_matrix_is_formed_from_strips_in_bounded_memory(how, monkeypatch):
    monkeypatch.setattr("anypca._solve.blocks.GPU_BLOCK_BYTES", 2**20)
    X = counts(200_000, 40)
    X = X.T.tocsr() if how == "wide" else X
    with on_a_gpu(X) as (given, work), Peak() as peak:
        pca = PCA(3).partial_fit(given) if how == "partial_fit" else PCA(3).fit(given)
        downloads = work.stand_in.downloaded.copy()
        found = pca.explained_variance_.cpu().numpy()
    assert_close(found, SVD(X.toarray()).variances[:3], rtol=1e-5)
    assert max(map(np.prod, downloads)) < 2000
    if how != "wide":  # Its own vectors are as long as its rows.
        assert peak.most < X.shape[0] * X.shape[1] * 8 / 4


@pytest.mark.parametrize("card", ["data-centre", "consumer"])
@pytest.mark.parametrize("has_room", [True, False])
def test_a_search_stores_the_transpose_once_if_there_is_room(card, has_room):
    X = counts(20_002, 30)
    expected = SVD(X.toarray()).variances[:3]
    X.resize(20_002, 20_001)
    with on_a_gpu(X, card) as (given, work), patch("torch.sort", wraps=torch.sort) as sort:
        work.stand_in.free_bytes *= has_room
        pca = PCA(3).fit(given)
        sorts = sum(call.args[0].shape == (X.nnz,) for call in sort.call_args_list)
        assert sorts == 1 if has_room else sorts > 2
        assert max(map(np.prod, work.stand_in.downloaded)) < X.nnz / 10
        sort.reset_mock()
        pca.transform(given)
        assert not sort.called
        assert_close(pca.explained_variance_.cpu().numpy(), expected, rtol=1e-4)
