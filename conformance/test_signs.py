"""Flipping components in place, while other arrays that are read stay copies."""

import copy

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_close, signed

DATA = datasets.decaying(60, 8).astype(np.float32)
SCORES = SVD(DATA).standardised @ signed(SVD(DATA).axes[:3]).T


@pytest.fixture(params=["fit", "partial_fit"])
def pca(request, lib):
    return getattr(PCA(3), request.param)(lib.array(DATA))


def assert_signs(lib, pca, signs):
    found = lib.host(pca.transform(lib.array(DATA)))
    assert_close(found, (SCORES * signs)[:, : pca.n_components_], atol=1e-4)


def twins(lib, pca):
    moved = pca.to(lib.module, device=lib.device)
    return [pca.truncate(), pca.truncate(2), moved, copy.copy(pca), pca.merge(PCA(3))]


@pytest.mark.main_path
def test_flips_last_until_the_next_batch(lib, pca, tmp_path):
    with lib.current():
        pca.components_ *= -1
    pca.save(tmp_path / "model.npz")
    loaded = PCA.load(tmp_path / "model.npz").to(lib.module, device=lib.device)
    for model in (pca, loaded, *twins(lib, pca)):
        assert_signs(lib, model, -1)
    assert_signs(lib, pca.partial_fit(lib.array(DATA)), 1)


def test_flips_reach_no_other_model(lib, pca):
    others = [*twins(lib, pca), PCA(3).fit(lib.array(DATA))]
    others[-1].components_ = pca.components_
    with lib.current():
        pca.components_ *= -1
    for other in others:
        assert_signs(lib, other, 1)


def test_one_component_flips(lib, pca):
    if "jax" in lib.xp.__name__:
        pca.components_ = pca.components_.at[0].multiply(-1)
    else:
        with lib.current():
            pca.components_[0, :] *= -1
    assert_signs(lib, pca, [-1, 1, 1])


def test_assignment_takes_only_the_same_kind_of_array(lib, pca):
    for given, message in [
        (lib.array(np.full((3, 8), np.nan, np.float32)), "finite"),
        ([["a"] * 8] * 3, "real numbers|input is in numpy"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            pca.components_ = given
    assert_signs(lib, pca, 1)


@pytest.mark.parametrize("name", ["mean_", "scale_", "explained_variance_"])
def test_other_attributes_do_not_change(lib, pca, name):
    before, array = lib.host(getattr(pca, name)).copy(), getattr(pca, name)
    with lib.current():
        array += 1
    assert np.array_equal(lib.host(getattr(pca, name)), before)
    assert_signs(lib, pca, 1)
