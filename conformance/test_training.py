"""half_life and state dicts."""

import io

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate, signed

DATA = (datasets.decaying(120, 8) + np.linspace(0, 3, 120)[:, None]).astype(np.float32)


def halved(weights, half_life):
    later = [np.count_nonzero(weights[i + 1 :]) for i in range(len(weights))]
    return weights * 0.5 ** (np.array(later) / half_life)


@pytest.mark.parametrize("edges", [None, [60], [1, 2, 60, 119], "read"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_half_life_equals_explicit_weights(lib, edges, weighted):
    weights, pca = (np.arange(120) % 4 if weighted else np.ones(120), PCA(3, half_life=25))
    if edges is None:
        pca.fit(lib.array(DATA), sample_weight=weights if weighted else None)
    else:
        cuts = [40, 80] if edges == "read" else edges
        for rows, own in zip(np.split(DATA, cuts), np.split(weights, cuts), strict=True):
            pca.partial_fit(lib.array(rows), sample_weight=own if weighted else None)
            assert edges != "read" or pca.n_components_ == 3
    svd = SVD(DATA, halved(weights, 25))
    assert pca.n_samples_ == np.count_nonzero(weights)
    assert_close(lib.host(pca.explained_variance_), svd.variances[:3], rtol=1e-4)
    assert_close(lib.host(pca.mean_), svd.mean, rtol=1e-6)
    assert_close(abs(lib.host(pca.components_)), abs(svd.axes[:3]), atol=1e-4)


def test_a_stream_forgets_for_ever_without_overflow(lib):
    pca = PCA(3, half_life=5)
    for step in range(60):  # The weights span 2 ** 1440.
        pca.partial_fit(lib.array(DATA * (1e3 if step < 5 else 1), np.float32))
        assert step % 20 or pca.n_samples_ == 120 * (step + 1)
    expected = SVD(DATA, halved(np.ones(120), 5)).variances[:3]
    assert_close(lib.host(pca.explained_variance_), expected, rtol=1e-4)


@pytest.mark.parametrize("scale", [False, True])
def test_a_column_that_stays_at_zero_ends_as_a_constant(lib, dtype, scale):
    """As a dead unit's does, its variance decays through the whole range of floats."""
    rows = DATA[:, :4].astype(dtype)
    pca = PCA(half_life=1, scale=scale, whiten=True).partial_fit(lib.array(rows))
    rows[:, :2] = 0
    for count in [87] * 13 + [120]:
        pca.partial_fit(X := lib.array(rows[-count:]))
        pca = PCA().load_state_dict(pca.state_dict())
        assert np.isfinite(lib.host(pca.transform(X))).all()
    alive = SVD(rows[:, 2:], halved(np.ones(120), 1), scale=scale).variances
    found = lib.host(pca.explained_variance_)
    assert_close(found, np.r_[alive, 0, 0], rtol=1e-4, atol=1e-300)


def test_a_scale_that_tiny_weights_put_below_float32_is_a_constant(lib):
    rows, weights = DATA[:, :4] * [0, 1, 1, 1], np.r_[1e-80, np.ones(119)]
    rows[0, 0] = 1e-11
    X = lib.array(rows, np.float32)
    scores = PCA(2, scale=True).fit(X, sample_weight=weights).transform(X)
    svd = SVD(rows[1:, 1:], scale=True)
    expected = svd.standardised @ signed(svd.axes[:2]).T
    assert_close(lib.host(scores)[1:], expected, atol=1e-4)


def reloaded(pca, lib):
    pca.save(file := io.BytesIO())
    return PCA.load(io.BytesIO(file.getvalue())).to(lib.module, device=lib.device)


@pytest.mark.parametrize("through", ["nothing", "save", "state_dict"])
def test_signs_stay_steady_while_a_component_turns(lib, through):
    pca, last = PCA(1, half_life=20), np.array([1.0, 0])
    for step, angle in enumerate(np.linspace(0, np.pi, 9)):
        axis = np.array([np.cos(angle), np.sin(angle)])
        pca.partial_fit(lib.array(datasets.noise(60, 1, seed=step) * axis, np.float32))
        if through != "nothing":
            pca = (
                reloaded(pca, lib) if through == "save" else PCA().load_state_dict(pca.state_dict())
            )
        now = lib.host(pca.components_)[0]
        assert now @ last > 0.8
        last = now
    assert last[0] < -0.9
    for changes in ({"whiten": True}, {"n_components": 2}):
        assert lib.host(pca.refit(**changes).components_)[0, 0] < -0.9
    for other in (pca, PCA(1, half_life=20)):
        assert lib.host(pca.merge(other).components_)[0, 0] > 0.9


def test_merged_streams_are_equally_recent(lib):
    a, b = (PCA(3, half_life=25).partial_fit(lib.array(x)) for x in np.split(DATA, 2))
    weights = np.tile(halved(np.ones(60), 25), 2)
    assert_one_read_accurate(a.merge(b), DATA, weights, lib=lib)


def test_a_stream_without_rows_needs_the_same_feature_weights_to_merge(lib):
    empty, fitted = PCA(2, feature_weight=np.arange(8)), PCA(2).fit(lib.array(DATA))
    for first, second in [(empty, fitted), (fitted, empty)]:
        with pytest.raises(ValueError, match="merge needs equal feature_weight"):
            first.merge(second)


@pytest.mark.parametrize("half_life", [0, -1, np.nan, np.inf, True, "10"])
def test_a_half_life_must_be_a_positive_number(lib, half_life):
    with pytest.raises(ValueError, match="half_life must be"):
        PCA(half_life=half_life).partial_fit(lib.array(DATA))


@pytest.mark.main_path
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_a_state_dict_holds_a_model_or_a_stream(lib, how):
    weights = np.r_[0, np.ones(7)]
    pca = getattr(PCA(3, whiten=True, feature_weight=weights), how)(lib.array(DATA[:60]))
    state = pca.state_dict()
    assert not any(isinstance(x, dict | list) for x in state.values())
    assert how != "fit" or lib.host(state["model.components"]).shape == (3, 8)

    twin = PCA(scale=True).load_state_dict(state)
    assert (twin.n_components, twin.whiten, twin.scale) == (3, True, False)
    twin.partial_fit(lib.array(DATA[60:]))
    svd = SVD(DATA[:, 1:])
    expected = svd.standardised @ signed(svd.axes[:3]).T / np.sqrt(svd.variances[:3])
    assert_close(lib.host(twin.transform(lib.array(DATA))), expected, atol=1e-3)
    assert pca.n_samples_ == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state, _: state.pop("model.mean"), "corrupt.*model.mean"),
        (lambda state, _: state.pop("anypca"), "key 'anypca'"),
        (lambda state, _: state.update(anypca=state["anypca"][:-9]), "corrupt"),
        (lambda state, _: state.update(anypca='{"version": 99}'), "Upgrade"),
        (lambda state, _: state.update({"model.scale": [1.0] * 8}), "no array"),
        (lambda state, x: state.update({"model.mean": x(np.ones(3))}), "has shape"),
        (lambda state, x: state.update({"model.mean": x([np.nan] * 8)}), "holds NaN"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(lib, change, message):
    pca, state = (PCA(3).fit(lib.array(DATA)), PCA(2).fit(lib.array(DATA[:60])).state_dict())
    change(state, lambda values: lib.array(values, np.float32))
    with pytest.raises(ValueError, match=message):
        pca.load_state_dict(state)
    assert pca.n_components == 3
    assert_accurate(pca, DATA, lib=lib)
