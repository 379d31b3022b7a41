"""Looking at the models of a stack one by one, and a rotation's further tables."""

import io

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.stats import beta

from anypca import PCA, analysis

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, signed, slack


def stack_of(dtype):
    rows = [datasets.decaying(40, 6, seed=seed) for seed in range(6)]
    return np.reshape(rows, (2, 3, 40, 6)).astype(dtype)


@pytest.mark.main_path
@pytest.mark.parametrize("scale", [False, True])
def test_a_member_is_the_model_of_its_matrix(lib, dtype, scale):
    X, weights = stack_of(dtype), np.arange(240).reshape(2, 3, 40) % 4 + 1
    stack = PCA(3, batched=True, scale=scale).fit(lib.array(X), sample_weight=weights)
    one = analysis.member(stack, (1, -1))
    assert (one.batched, stack.batched) == (False, True)
    svd = assert_accurate(one, X[1, 2], weights[1, 2], lib=lib)
    scores = svd.standardised @ signed(svd.axes[:3]).T
    t2 = lib.host(analysis.monitor(one, lib.array(X[1, 2])).t2)
    assert_close(t2, np.sum(scores**2 / svd.variances[:3], axis=1), rtol=10 * slack(dtype))
    one.save(file := io.BytesIO())
    found = PCA.load(io.BytesIO(file.getvalue())).to(np).transform(X[1, 2])
    assert_close(found, scores, atol=10 * slack(dtype))


def test_a_member_keeps_edits_and_sample_axes_and_shares_nothing(lib, dtype):
    X = stack_of(dtype)
    stack = PCA(2, batched=True, sample_axes=(1, 2), whiten=True).fit(lib.array(X))
    with lib.current():
        stack.components_ = -stack.components_
    one, svd = analysis.member(stack, np.int64(1)), SVD(X[1].reshape(-1, 6))
    stack.mean_ = lib.array(np.zeros((2, 6), dtype))
    expected = -svd.standardised @ signed(svd.axes[:2]).T / np.sqrt(svd.variances[:2])
    found = lib.host(one.transform(lib.array(X[1])))
    assert_close(found, expected.reshape(3, 40, 2), atol=10 * slack(dtype))
    assert one.get_params()["sample_axes"] == (0, 1)


def test_an_index_must_be_inside_the_stack(lib):
    stack = PCA(2, batched=True).fit(lib.array(stack_of(np.float32)))
    for index in (0, (2, 0), (0, -4), (0, 0, 0), (0, 1.0), (True, 0), slice(2), None):
        with pytest.raises(ValueError, match=r"index must be .* shape \(2, 3\)"):
            analysis.member(stack, index)
    with pytest.raises(ValueError, match="one model already"):
        analysis.member(analysis.member(stack, (0, 0)), 0)
    with pytest.raises(ValueError, match=r"analysis\.member"):
        stack.summary()


def test_angles_broadcast(lib, dtype):
    X, other = stack_of(dtype), datasets.decaying(40, 6, seed=9).astype(dtype)
    X[1, 1] = datasets.exact(40, 6, [1.0])
    stack, axes = (
        PCA(2, batched=True).fit(lib.array(X)),
        [SVD(x).axes.T for x in X.reshape(6, 40, 6)],
    )
    for reference, spans in [
        (PCA(3).fit(other), [SVD(other).axes[:3].T] * 6),
        (PCA(3, batched=True).fit(lib.array(X[0])), [x[:, :3] for x in axes[:3]] * 2),
    ]:
        found = lib.host(analysis.angles(stack, reference))
        assert found.shape == (2, 3, 2)
        assert np.argwhere(np.isnan(found)).tolist() == [[1, 1, 1]]
        for i, each in enumerate(found.reshape(6, 2)):
            expected = subspace_angles(axes[i][:, : 1 if i == 4 else 2], spans[i])[::-1]
            assert_close(each[: len(expected)], expected, atol=10 * slack(dtype))
    with pytest.raises(ValueError, match=r"broadcast; got \(2, 3\) and \(2,\)"):
        analysis.angles(stack, PCA(2, batched=True).fit(X[:, 0]))


@pytest.mark.parametrize("method", ["varimax", "promax", "oblimin"])
@pytest.mark.parametrize("scale", [False, True])
def test_the_structure_and_the_communalities_of_a_rotation(lib, dtype, method, scale):
    X = datasets.planted(200, 8, 3, 0.5).astype(dtype)
    rotation = analysis.rotate(PCA(3, scale=scale).fit(lib.array(X)), method)
    rows, scores = SVD(X, scale=scale).standardised, lib.host(rotation.transform(lib.array(X)))
    assert_close(lib.host(rotation.structure), rows.T @ scores / 199, atol=10 * slack(dtype))
    explained = scores @ np.linalg.lstsq(scores, rows)[0]
    assert_close(lib.host(rotation.communalities), explained.var(axis=0, ddof=1), rtol=slack(dtype))
    assert "Communality" in rotation._repr_html_()


@pytest.mark.parametrize("fitted", [None, True])
def test_a_short_matrix_of_a_padded_stack_has_limits_for_its_own_rows(lib, dtype, fitted):
    X = np.random.default_rng(0).normal(size=(2, 60, 8)).astype(dtype)
    X[1, 12:] = np.nan
    stack = PCA(2, batched=True, missing="skip").fit(lib.array(X))
    one = analysis.member(stack, lib.array(np.array([1], np.int32))[0])
    assert (one.n_samples_, analysis.member(stack, 0).n_samples_) == (12, 60)
    tests = analysis.monitor(one, lib.array(X[1, :12]), alpha=0.3, fitted=fitted)
    # T² of a fitted row is (n - 1)² / n times a beta.
    expected = beta.sf(lib.host(tests.t2) * 12 / 11**2, 1, 4.5)
    assert_close(lib.host(tests.t2_pvalue), expected, rtol=10 * slack(dtype))
    flagged = lib.host(stack.outliers(lib.array(X), alpha=0.3, fitted=fitted))
    assert flagged[1, :12].tolist() == lib.host(tests.flagged).tolist()


def test_a_member_of_a_stack_with_edited_loadings_is_refused(lib):
    stack = PCA(2, batched=True).fit(lib.array(stack_of(np.float32)))
    with lib.current():
        stack.loadings_ = -stack.loadings_
    with pytest.raises(ValueError, match="components_"):
        analysis.member(stack, (0, 0))
