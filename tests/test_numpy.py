"""The many forms that numpy input takes."""

import numpy as np
import pytest

from anypca import PCA
from anypca._platform import panels
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close

from .counting import allocating_less_than

DATA = datasets.decaying(1500, 100)


class HoldsAMask:
    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_greater(DATA, 5.5)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        lambda X: tuple(map(tuple, X)),
        list,
        np.asmatrix,
        np.asfortranarray,
        np.ma.masked_invalid,
        lambda X: X.astype(">f8"),
        lambda X: X.astype(np.longdouble),
        lambda X: X.astype(object),
        lambda X: X[::-1].copy()[::-1],
    ],
)
def test_other_forms_give_the_same_result(form):
    scores = PCA(3).fit_transform(form(DATA))
    assert (type(scores), scores.dtype) == (np.ndarray, np.float64)
    assert_close(scores, PCA(3).fit_transform(DATA), atol=1e-11)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([["1.5", "2"], ["3", "4"]], "text"),
        (np.array([[1.5, "2"], [3, 4]], dtype=object), "text"),
        (np.zeros((3, 2), "datetime64[s]"), "dates"),
        ([[1, 2], [3]], "equal length"),
        ([[1, 2], [3, None]], "NaN or infinity in column 1"),
        (np.ma.masked_greater(DATA, 5.5), "masked"),
        (list(np.ma.masked_greater(DATA, 5.5)), "masked"),
        ([DATA[0], np.ma.masked_greater(DATA[1], 5)], "masked"),
        ([[1.0, 2.0], [3.0, np.ma.masked]], "masked"),
        (HoldsAMask(), "masked"),
        (np.array([[1, np.datetime64("2020")]] * 2, dtype=object), "not numbers"),
        (np.array([[1, np.complex64(1j)]] * 2, dtype=object), "complex"),
        (iter([DATA]), "fit_batches"),
        (None, "X is None"),
    ],
)
def test_what_is_not_a_table_of_numbers(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PCA().fit(X)


def test_masked_cells_can_be_imputed():
    masked = np.ma.masked_greater(DATA[:200, :10], 5.5)
    found = PCA(2, missing="impute").fit_transform(masked)
    assert_close(found, PCA(2, missing="impute").fit_transform(masked.filled(np.nan)))


@pytest.mark.parametrize("X", [DATA, DATA.T])
def test_fitted_arrays_own_their_memory(X):
    for pca in (PCA(3).fit(X), PCA().fit(X).truncate(3)):
        names = [name for name in dir(PCA) if name.endswith("_") and name[0] != "_"]
        arrays = [getattr(pca, name, None) for name in names]
        owners = [array.base is None for array in arrays if isinstance(array, np.ndarray)]
        assert owners == [True] * 7


def test_numpy_scalars_serve_as_parameters():
    assert PCA(np.int64(3), whiten=np.True_).fit(DATA).n_components_ == 3
    assert PCA(np.float32(0.5)).fit(DATA).n_components_ == PCA(0.5).fit(DATA).n_components_


def test_strict_floating_point_settings_are_not_tripped():
    X = (datasets.decaying(300_000, 16) * 1e25).astype(np.float32)
    with np.errstate(all="raise"):
        pca = PCA(3, whiten=True).fit(X)
        pca.transform(X)
        assert set(np.geterr().values()) == {"raise"}
    assert_accurate(pca, X)


def test_imputing_past_the_limit_is_refused_before_any_copy():
    huge = np.broadcast_to(np.float32(np.nan), (20_001, 20_001))
    with allocating_less_than(10**6), pytest.raises(ValueError, match="limit"):
        PCA(6000, missing="impute").fit(huge)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(300, 33), (4097, 64), (30_000, 65), (9000, 128), (3, 700, 40)])
def test_squares_from_strips_keep_the_promise(monkeypatch, dtype, shape):
    """Only some processors take this way by themselves."""
    calls, square = [], panels.square
    monkeypatch.setattr(panels, "has_small_kernels", lambda: True)
    monkeypatch.setattr(panels, "WIDEST_BESIDE_THREADS", 128)
    monkeypatch.setattr(panels, "square", lambda rows: calls.append(rows.shape) or square(rows))
    X = datasets.decaying(np.prod(shape[:-1]), shape[-1]).astype(dtype).reshape(shape)
    if X.ndim == 2:
        for given in (X, np.asfortranarray(X)):
            assert_accurate(PCA().fit(given), X)
        assert_accurate(PCA().fit(X > 5), (X > 5) * 1.0)
    else:
        found = PCA(batched=True).fit(X).explained_variance_
        assert_close(found, np.array([SVD(each).variances for each in X]), rtol=1e-4)
    assert calls


@pytest.mark.parametrize("shape", [(500, 450), (450, 500)])
def test_a_square_too_large_for_syrk_is_taken_in_panels(monkeypatch, shape):
    monkeypatch.setattr("anypca._solve.products.WIDEST_SYRK", 400)
    X = datasets.decaying(*shape)
    assert_accurate(PCA().fit(X), X)
