"""Many null components at once, on which a GPU's `eigh` loses orthogonality."""

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import assert_accurate, assert_close, slack

pytestmark = pytest.mark.arithmetic


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("d", "live"), [pytest.param(300, 44, marks=pytest.mark.main_path), (128, 7)]
)
def test_columns_of_zeros_give_orthonormal_components(lib, dtype, how, d, live):
    X = np.zeros((400, d), dtype)
    X[:, np.random.default_rng(0).permutation(d)[:live]] = datasets.decaying(400, live)
    pca = getattr(PCA(), how)(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    assert np.count_nonzero(lib.host(pca.explained_variance_)) == live
    new = datasets.noise(5, d).astype(dtype)
    rebuilt = pca.inverse_transform(pca.transform(lib.array(new)))
    assert_close(lib.host(rebuilt), new, atol=slack(dtype))


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_low_rank_with_graded_columns(lib, dtype, how):
    X = (datasets.planted(400, 60, 3, 0) * np.geomspace(1, 1e-8, 60)).astype(dtype)
    assert_accurate(getattr(PCA(), how)(lib.array(X)), X, lib=lib)


def test_a_stack_with_columns_of_zeros(lib, dtype):
    stack = (datasets.noise(3, 60, 8) * (np.arange(8) < 3)).astype(dtype)
    V = lib.host(PCA(batched=True).fit(lib.array(stack)).components_)
    assert_close(V @ V.mT, np.broadcast_to(np.eye(8), V.shape), atol=slack(dtype) / 100)
