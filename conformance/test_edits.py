"""Writing to a fitted model's attributes, and what becomes of such edits."""

import copy
import io
import pickle
from contextlib import nullcontext
from functools import partial
from itertools import permutations

import numpy as np
import pytest

from anypca import PCA, analysis

from . import datasets
from .oracle import SVD, assert_close, signed

DATA = datasets.decaying(60, 8).astype(np.float32)
OTHER = datasets.decaying(60, 8, seed=1).astype(np.float32)
TRUTH = SVD(DATA)
AXES = signed(TRUTH.axes[:3])
SCORES = TRUTH.standardised @ AXES.T
SIZES = {
    "explained_variance_": TRUTH.variances[:3],
    "explained_variance_ratio_": TRUTH.variances[:3] / TRUTH.variances.sum(),
    "singular_values_": np.sqrt(59 * TRUTH.variances[:3]),
}


@pytest.fixture(params=["fit", "partial_fit"])
def pca(request, lib):
    return getattr(PCA(3), request.param)(lib.array(DATA))


def assert_signs(lib, pca, signs):
    found = lib.host(pca.transform(lib.array(DATA)))
    assert_close(found, (SCORES * signs)[:, : pca.n_components_], atol=1e-4)


def twins(lib, pca):
    moved = pca.to(lib.module, device=lib.device)
    pca.save(file := io.BytesIO())
    loaded = PCA.load(io.BytesIO(file.getvalue())).to(lib.module, device=lib.device)
    with lib.current():
        copies = [copy.copy(pca), pickle.loads(pickle.dumps(pca))]
    return [*copies, pca.truncate(), moved, loaded, PCA().load_state_dict(pca.state_dict())]


def write(lib, pca, name, values):
    """In place, where the library allows that."""
    array = lib.array(values, np.float32)
    if "jax" in lib.xp.__name__:
        setattr(pca, name, array)
    else:
        with lib.current():
            getattr(pca, name)[...] = array


@pytest.mark.main_path
def test_flips_last_until_the_next_batch(lib, pca):
    with lib.current():
        pca.components_ *= -1
    for model in (pca, pca.truncate(2), *twins(lib, pca)):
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


def test_transform_follows_the_mean_and_the_variances(lib, pca):
    write(lib, pca, "mean_", np.zeros(8))
    write(lib, pca, "explained_variance_", np.full(3, 4))
    for model in (pca, *twins(lib, pca)):
        found = model.set_params(whiten=True).transform(lib.array(DATA))
        assert_close(lib.host(found), DATA @ AXES.T / 2, atol=1e-4)


def test_reading_attributes_loses_no_digits(lib):
    X = (datasets.decaying(60, 8, mean=1e4) * 1e-25).astype(np.float32)
    pca, svd = PCA(3, whiten=True).fit(lib.array(X)), SVD(X)
    assert not lib.host(pca.explained_variance_).any()  # They underflow.
    pca.mean_ = pca.mean_
    expected = svd.standardised @ signed(svd.axes[:3]).T / np.sqrt(svd.variances[:3])
    assert_close(lib.host(pca.transform(lib.array(X))), expected, atol=1e-4)


def test_the_other_attributes_read_back_and_leave_transform_alone(lib, pca):
    given = {"explained_variance_ratio_": [0.5, 0.25, 0], "singular_values_": [3, 2, 1]}
    for name, values in given.items():
        write(lib, pca, name, values)
    pca.noise_variance_, pca.n_components_ = 0.25, 7
    for model in (pca, *twins(lib, pca)):
        assert {name: lib.host(getattr(model, name)).tolist() for name in given} == given
        assert (lib.host(model.noise_variance_), model.n_components_) == (0.25, 7)
        assert_close(lib.host(model.transform(lib.array(DATA))), SCORES, atol=1e-4)


def test_the_scale_cannot_change(lib, pca):
    with pytest.raises(AttributeError):
        pca.scale_ = pca.scale_
    with (
        lib.current(),
        pytest.raises(ValueError, match="read-only") if lib.module is np else nullcontext(),
    ):
        scale = pca.scale_
        scale += 1
    assert lib.host(pca.scale_).tolist() == [1] * 8


def test_loadings_follow_the_model_until_they_are_written(lib, pca):
    loadings = AXES.T * np.sqrt(TRUTH.variances[:3])
    assert_close(lib.host(pca.loadings_), loadings, atol=1e-5)
    write(lib, pca, "components_", -AXES)
    assert_close(lib.host(pca.loadings_), -loadings, atol=1e-5)
    write(lib, pca, "loadings_", np.ones((8, 3)))
    copied, pickled, *others = twins(lib, pca)
    for model in (pca, copied, pickled):
        assert lib.host(model.loadings_).min() == 1
    for model in others:
        assert_close(lib.host(model.loadings_), -loadings, atol=1e-5)


@pytest.mark.parametrize("how", ["fit", "partial_fit", "load_state_dict"])
def test_new_rows_end_every_edit(lib, pca, how):
    with lib.current():
        pca.loadings_ *= -1
    pca.components_, pca.mean_, pca.n_components_ = pca.components_[1:, :], None, 9
    given = lib.array(OTHER)
    getattr(pca, how)(PCA(3).fit(given).state_dict() if how == "load_state_dict" else given)
    svd = SVD(np.r_[DATA, OTHER] if how == "partial_fit" else OTHER)
    loadings = signed(svd.axes[:3]).T * np.sqrt(svd.variances[:3])
    assert_close(lib.host(pca.loadings_), loadings, atol=1e-4)
    assert_close(lib.host(pca.mean_), svd.mean, atol=1e-5)
    assert pca.n_components_ == 3


@pytest.mark.parametrize("kept", [slice(1, None), slice(2)], ids=["last", "first"])
@pytest.mark.parametrize("order", [*permutations(["components_", *SIZES])][::5], ids=str)
def test_slicing_each_attribute_in_turn(lib, pca, order, kept):
    for name in order:
        setattr(pca, name, getattr(pca, name)[kept, ...])
    pca.loadings_ = pca.loadings_[:, kept]
    assert pca.n_components_ == 2
    assert_close(
        lib.host(pca.loadings_), (AXES.T * np.sqrt(TRUTH.variances[:3]))[:, kept], atol=1e-5
    )
    for name, values in SIZES.items():
        assert_close(lib.host(getattr(pca, name)), values[kept], rtol=1e-4)
    t2 = np.sum((SCORES**2 / TRUTH.variances[:3])[:, kept], axis=1)
    assert_close(lib.host(pca.hotelling_t2(lib.array(DATA))), t2, atol=1e-3)
    assert_close(pca.summary().share, SIZES["explained_variance_ratio_"][kept], rtol=1e-4)


@pytest.mark.parametrize(
    "turn", [np.eye(3)[::-1], datasets.rotation(3, 3)], ids=["reversed", "turned"]
)
def test_no_statistic_pairs_other_components_with_the_variances(lib, pca, turn):
    X, holes = lib.array(DATA), lib.array(datasets.with_holes(DATA, 0.1), np.float32)
    write(lib, pca, "components_", turn @ AXES)
    for model in (pca, *twins(lib, pca)):
        assert_close(lib.host(model.explained_variance_), TRUTH.variances[:3], rtol=1e-4)
        assert_close(lib.host(model.transform(X)), SCORES @ turn.T, atol=1e-4)
        for call in [
            *(partial(each, X) for each in (model.hotelling_t2, model.score, model.outliers)),
            *(partial(model.impute, holes), model.summary, partial(analysis.rotate, model)),
        ]:
            with pytest.raises(ValueError, match=r"Assign (explained|noise)_variance_"):
                call()
    variances = (SCORES @ turn.T).var(axis=0, ddof=1)
    pca.explained_variance_ = lib.array(variances, np.float32)
    t2 = np.sum((SCORES @ turn.T) ** 2 / variances, axis=1)
    assert_close(lib.host(pca.hotelling_t2(X)), t2, atol=1e-3)
    write(lib, pca, "components_", AXES[[1, 2, 0]])
    with pytest.raises(ValueError, match="Assign explained_variance_"):
        pca.hotelling_t2(X)


def test_edits_stay_behind_in_a_refit_and_a_merge(lib, pca):
    pca.mean_, pca.components_ = None, lib.array(-AXES, np.float32)
    for model in (pca, *twins(lib, pca)[3:]):
        for new in (
            model.refit(),
            model.refit(n_components=2),
            model.merge(PCA(3)),
            PCA(3).merge(model),
        ):
            assert_signs(lib, new, 1)
    assert_signs(lib, pca.truncate(2).refit(), 1)


def test_a_flip_does_not_reach_a_refit_under_a_half_life(lib):
    parent = PCA(1, half_life=1e9).fit(lib.array(DATA))
    child = parent.refit(scale=True)
    write(lib, parent, "components_", -AXES[:1])
    assert (lib.host(child.components_) @ AXES[0]).item() > 0


def test_a_stream_with_few_rows_keeps_them_under_assigned_arrays(lib):
    pca = PCA(3).partial_fit(lib.array(DATA[:2]))
    pca.components_, pca.mean_ = lib.array(AXES, np.float32), lib.array(TRUTH.mean, np.float32)
    for model in (*twins(lib, pca)[3:], pca):
        assert_signs(lib, model, 1)
        assert_signs(lib, model.partial_fit(lib.array(DATA[2:])), 1)
        assert model.n_samples_ == 60


@pytest.mark.parametrize("in_place", [False, True])
def test_a_change_of_divisor_does_not_vouch_for_other_components(lib, pca, in_place):
    variances = lib.host(pca.explained_variance_) * 59 / 60
    if in_place:
        write(lib, pca, "explained_variance_", variances)
    else:
        pca.explained_variance_ = lib.array(variances)
    pca.components_ = lib.array(AXES[::-1], np.float32)
    with pytest.raises(ValueError, match="Assign explained_variance_"):
        pca.hotelling_t2(lib.array(DATA))
    assert_close(lib.host(pca.loadings_)[:, 0], AXES[0] * TRUTH.variances[0] ** 0.5, atol=1e-5)


def test_one_matrix_of_a_stack_does_not_vouch_for_another(lib):
    pca = PCA(3, batched=True).fit(X := lib.array(np.stack([DATA, DATA])))
    write(lib, pca, "explained_variance_", np.stack([TRUTH.variances[:3], [3, 2, 1]]))
    write(lib, pca, "components_", np.stack([AXES[::-1], AXES]))
    with pytest.raises(ValueError, match="Assign explained_variance_"):
        pca.hotelling_t2(X)


def test_the_ridge_is_a_share_of_the_largest_variance_in_any_order(lib, pca):
    variances = TRUTH.variances[2::-1]
    write(lib, pca, "components_", AXES[::-1])
    write(lib, pca, "explained_variance_", variances)
    found = pca.set_params(whiten=True, whiten_ridge=0.1).transform(lib.array(DATA))
    expected = SCORES[:, ::-1] / np.sqrt(variances + 0.1 * variances.max())
    assert_close(lib.host(found), expected, atol=1e-4)


def test_a_component_that_is_written_at_a_skipped_feature_is_found(lib):
    pca = PCA(1, feature_weight=np.arange(8) != 2).fit(lib.array(DATA))
    with pytest.raises(ValueError, match="not 0 at x2"):  # noqa: PT012
        write(lib, pca, "components_", np.eye(8)[2:3])
        pca.state_dict()
