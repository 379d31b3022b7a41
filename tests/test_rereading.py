"""A source that is read several times gives what one read would, or raises."""

from itertools import count

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest

from anypca import PCA
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate

WIDE, TALL = datasets.decaying(30, 200), datasets.decaying(300, 6)


def lazy(kind, X, change, tmp_path):
    """X as a source on which each read makes a change, given a new generator."""
    seeds, names = count(), [f"x{j}" for j in range(X.shape[1])]

    def read(*_):
        return change(X, np.random.default_rng(next(seeds)))

    if kind == "polars":
        return pl.LazyFrame(X, names).map_batches(lambda _: pl.DataFrame(read(), names))
    if kind == "dask array":
        return da.from_delayed(dask.delayed(read)(), X.shape, X.dtype)
    if kind == "dask frame":
        frame = dask.delayed(lambda: pd.DataFrame(read(), columns=names))()
        return dd.from_delayed([frame], meta=pd.DataFrame(X[:0], columns=names))

    class Rewritten(h5py.Dataset):
        def __getitem__(self, where):
            return read()[where]

    return Rewritten(h5py.File(tmp_path / "a.h5", "w").create_dataset("X", data=X).id)


def shuffled(X, rng):
    return rng.permutation(X)


def resampled(X, rng):
    return rng.choice(X, len(X))


KINDS = ["polars", "dask array", "dask frame", "file"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("change", [shuffled, resampled])
@pytest.mark.parametrize("kind", KINDS)
def test_wide_rows_that_change_between_reads_are_refused(kind, change, dtype, tmp_path):
    source = lazy(kind, WIDE.astype(dtype), change, tmp_path)
    with pytest.raises(ValueError, match=r"more than once.*another order.*Sort"):
        PCA(3, svd_solver="gram_eigh").fit(source)


@pytest.mark.parametrize("kind", KINDS)
def test_a_read_may_round_differently(kind, tmp_path):
    source = lazy(kind, WIDE, lambda X, rng: X * (1 + 4e-16 * rng.normal(size=X.shape)), tmp_path)
    assert_accurate(PCA(3, svd_solver="gram_eigh").fit(source), WIDE)


def test_one_swap_in_a_long_query_is_seen(tmp_path):
    def swapped(X, rng):
        order, pair = np.arange(len(X)), rng.choice(len(X), 2, replace=False)
        order[pair] = pair[::-1]
        return X[order]

    source = lazy("polars", datasets.decaying(50_000, 4), swapped, tmp_path)
    with pytest.raises(ValueError, match="another order"):
        PCA(2, half_life=1000).fit_transform(source)


@pytest.mark.parametrize("kind", ["polars", "dask frame"])
def test_a_fit_that_only_adds_up_rows_takes_them_in_any_order(kind, tmp_path):
    assert_one_read_accurate(PCA(missing="skip").fit(lazy(kind, TALL, shuffled, tmp_path)), TALL)
    holes = datasets.with_holes(TALL, 0.05)
    found = PCA(2, missing="impute").fit(lazy(kind, holes, shuffled, tmp_path))
    assert_close(found.explained_variance_, SVD(TALL).variances[:2], rtol=0.05)
    for rows, change in [(holes, resampled), (np.r_[holes, holes[:9] * np.nan], shuffled)]:
        with pytest.raises(ValueError, match="more than once"):
            PCA(2, missing="impute").fit(lazy(kind, rows, change, tmp_path))


def test_a_query_that_groups_is_right_once_it_is_sorted():
    long = pl.LazyFrame(np.tile(WIDE, (4, 1))).with_columns(key=pl.int_range(120) % 30)
    assert_accurate(PCA(3).fit(long.group_by("key").mean().sort("key").drop("key")), WIDE)


def test_partitions_are_matched_by_column_name(tmp_path):
    frame = pd.DataFrame(TALL * np.arange(1, 7), columns=list("abcdef"))
    frame[:150].to_csv(tmp_path / "0.csv", index=False)
    frame[150:][list("fbcdea")].to_csv(tmp_path / "1.csv", index=False)
    pca = PCA(2)
    scores = pca.fit_transform(dd.read_csv(tmp_path / "*.csv")).compute()
    assert_accurate(pca, frame.to_numpy())
    assert_close(scores, pca.transform(frame), atol=1e-9)
    frame[150:].rename(columns={"a": "g"}).to_csv(tmp_path / "1.csv", index=False)
    with pytest.raises(ValueError, match="differ in these columns: 'a', 'g'"):
        PCA(2).fit(dd.read_csv(tmp_path / "*.csv"))
