"""Dask arrays and frames, on threads and on a cluster of local processes."""

import os
from contextlib import contextmanager
from itertools import product

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from scipy import sparse

from anypca import PCA
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate

from .counting import allocating_less_than, counting_dask

X = datasets.decaying(3000, 20, mean=1e4) + np.linspace(0, 2, 3000)[:, None]
WIDE = datasets.spread(100, 20_500, 0.8 ** np.arange(60), mean=5)
BY_ROWS, BY_COLUMNS = (30, -1), (-1, 6000)
FRAME = pd.DataFrame(X[:, :4], columns=list("abcd"))


@pytest.mark.parametrize("chunks", [(250, 20), (250, 7), ((0, 1, 0, 2999), 20), -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_chunks_give_the_in_memory_fit(chunks, dtype):
    data = X.astype(dtype)
    pca = PCA(3, scale=True)
    scores = pca.fit_transform(da.from_array(data, chunks))
    assert_one_read_accurate(pca, data)
    assert (type(scores), scores.shape, scores.dtype) == (da.Array, (3000, 3), dtype)
    assert_close(scores.compute(), pca.transform(data), atol=1e-5)


def test_fit_reads_each_block_once_and_transform_none():
    lazy, reads = counting_dask(X, (250, 7))
    pca = PCA(3).fit(lazy)
    results = [pca.inverse_transform(pca.transform(lazy)), pca.outliers(lazy)]
    assert list(reads.values()) == [1] * 36
    rebuilt, flags = dask.compute(*results)
    assert_close(rebuilt, pca.inverse_transform(pca.transform(X)), atol=1e-9)
    assert np.array_equal(flags, pca.outliers(X, fitted=False))
    assert_close(pca.score(lazy), pca.score(X), rtol=1e-12)


@pytest.mark.parametrize("columns", [20, 7])
def test_unknown_row_counts_and_empty_blocks(columns):
    wanted = (np.arange(3000) > 800) & (np.arange(3000) % 3 > 0)
    mask, weights = da.from_array(wanted, 250), 1.0 + np.arange(3000) % 4
    lazy = da.from_array(X, (250, columns))[mask]
    pca = PCA(3).fit(lazy, sample_weight=da.from_array(weights, 250)[mask])
    assert_one_read_accurate(pca, X[wanted], weights[wanted])
    assert_close(pca.transform(lazy).compute(), pca.transform(X[wanted]), atol=1e-9)


def test_weights_in_memory_and_a_stream_of_dask_arrays():
    weights = np.arange(3000) // 1000
    pca = PCA(3).fit(da.from_array(X, 250), sample_weight=weights)
    assert_one_read_accurate(pca, X, weights)
    for data, given in [
        (X, da.from_array(weights, 700)),
        (da.from_array(X, 250), torch.asarray(weights)),
    ]:
        assert_one_read_accurate(PCA(3).fit(data, sample_weight=given), X, weights)
    halves = [da.from_array(half, 250) for half in np.split(X, 2)]
    assert_one_read_accurate(PCA(3).fit_batches(halves), X)


@pytest.mark.parametrize("shape", [(300, 300), (900, 300)])
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_data_that_is_not_wide_is_read_once(shape, solver):
    data, weights = datasets.decaying(*shape), 1 + np.arange(shape[0]) % 3
    lazy, reads = counting_dask(data, (100, 150))
    pca = PCA(3, svd_solver=solver).fit(lazy, sample_weight=weights)
    assert list(reads.values()) == [1] * lazy.npartitions
    assert_one_read_accurate(pca, data, weights)


@pytest.mark.parametrize("chunks", [BY_ROWS, BY_COLUMNS, ((0, 1, 99), 9000)])
@pytest.mark.parametrize("solver", ["gram_eigh", "krylov"])
@pytest.mark.parametrize(("dtype", "weighted"), [("f4", False), ("f8", True)])
def test_wide_data_gives_the_in_memory_fit(chunks, solver, dtype, weighted):
    data, weights = WIDE.astype(dtype), np.arange(100) % 5 if weighted else None
    pca = PCA(3, svd_solver=solver, scale=weighted)
    scores = pca.fit_transform(da.from_array(data, chunks), sample_weight=weights)
    assert pca.solver_ == solver
    assert_accurate(pca, data, weights)
    assert (type(scores), scores.dtype) == (da.Array, dtype)
    assert_close(scores.compute(), pca.transform(data), atol=1e-9 if weighted else 1e-5)


@pytest.mark.parametrize("chunks", [(25, -1), (-1, 200)])
def test_wide_data_keeps_variances_that_one_read_would_lose(chunks):
    data = datasets.spread(60, 700, np.geomspace(1, 1e-8, 20), mean=1)
    weights = 1 + np.arange(60) % 3
    lazy_weights = da.from_array(weights, 17)
    pca = PCA(18).fit(da.from_array(data, chunks), sample_weight=lazy_weights)
    assert_accurate(pca, data, weights)


@pytest.mark.parametrize("chunks", [(20, -1), (-1, 400)])
def test_wide_data_forms_no_square_matrix(chunks):
    data = datasets.spread(60, 1500, 0.8 ** np.arange(60))
    lazy = da.from_array(data, chunks)
    with allocating_less_than(8 * 1500**2):
        pca = PCA(0.9).fit(lazy)
    assert pca.solver_ == "gram_eigh"
    assert_accurate(pca, data)


@pytest.mark.parametrize("chunks", [BY_ROWS, BY_COLUMNS])
def test_nan_in_wide_data_names_its_column(chunks):
    lazy = da.where(np.arange(20_500) == 13_000, np.nan, da.from_array(WIDE, chunks))
    with pytest.raises(ValueError, match=r"column 13000\b"):
        PCA(3).fit(lazy)


@pytest.mark.parametrize("chunks", [(15_000, -1), (-1, 8000)])
@pytest.mark.parametrize("weight", [None, 2])
def test_krylov_runs_over_blocks_when_both_sides_are_past_the_limit(chunks, weight):
    """Each row holds one cell, so the variances are known in closed form."""
    heights, n = 1 / np.arange(1, 20_002), 40_002
    cells = sparse.csr_matrix(sparse.kron(sparse.diags(heights), [[1], [-1]]))
    lazy = da.from_array(cells, chunks, asarray=False)
    pca = PCA(2).fit(lazy, sample_weight=weight and np.full(n, weight))
    variances = 2 * heights[:2] ** 2 / (n - 1 / (weight or 1))
    assert pca.solver_ == "krylov"
    assert_close(pca.explained_variance_, variances, rtol=2e-9)
    assert_close(pca.components_, np.eye(2, 20_001), atol=1e-8)


def test_a_frame_is_read_by_partition_and_gives_lazy_results():
    reads = []

    def count(part):
        reads.append(part.index[0])
        return part

    frame = dd.from_pandas(FRAME, npartitions=6).map_partitions(count, meta=FRAME[:0])
    pca = PCA(2).fit(frame)
    results = [pca.transform(frame), pca.score_samples(frame), pca.outliers(frame)]
    assert all(map(dask.is_dask_collection, results))
    assert sorted(reads) == list(range(0, 3000, 500))
    assert_one_read_accurate(pca, X[:, :4])
    scores, densities, flags = (np.asarray(result.compute()) for result in results)
    assert_close(scores, pca.transform(X[:, :4]), atol=1e-9)
    assert_close(densities, pca.score_samples(X[:, :4]), atol=1e-9)
    assert np.array_equal(flags, pca.outliers(X[:, :4]))


def test_a_frame_is_never_held_whole():
    def part(seed):
        return pd.DataFrame(datasets.noise(5000, 20, seed=seed))

    frame = dd.from_map(part, range(40), meta=part(0)[:0])
    with dask.config.set(scheduler="synchronous"), allocating_less_than(16 * 10**6):
        assert PCA(2).fit(frame).n_samples_ == 200_000  # 32 MB


def test_the_names_of_a_frame_are_kept_and_checked():
    frame = dd.from_pandas(FRAME, npartitions=6)
    pca = PCA(2).fit(frame)
    assert list(pca.feature_names_in_) == list("abcd")
    for call in (pca.transform, pca.partial_fit, pca.score, pca.outliers):
        with pytest.raises(ValueError, match="in another order: 'b', 'a'"):
            call(frame[list("bacd")])
    with pytest.raises(ValueError, match="column 'c'"):
        PCA(2).fit(frame.assign(c=np.nan))
    with pytest.raises(TypeError, match="'odd'"):
        PCA(2).fit(frame.assign(odd="text"))


def test_a_filtered_frame_with_mixed_types_and_a_column_of_weights():
    table = FRAME.assign(d=np.arange(3000) % 7, w=1 + np.arange(3000) % 3)
    table = table.astype({"d": "Int64"}).assign(row=np.arange(3000))
    frame = dd.from_pandas(table, npartitions=6)
    frame, kept = frame[frame["row"] > 1200], table[1201:]  # two partitions are empty
    pca = PCA(2).fit(frame[list("abcd")], sample_weight=frame["w"])
    assert list(pca.feature_names_in_) == list("abcd")
    assert_one_read_accurate(pca, kept[list("abcd")].to_numpy(float), kept["w"])


def test_errors():
    lazy = da.from_array(X, 250)
    with pytest.raises(ValueError, match="column 9"):
        PCA().fit(da.where(np.arange(20) == 9, np.nan, lazy.rechunk((250, 7))))
    with pytest.raises(ValueError, match="0 sample"):
        PCA().fit(lazy[lazy[:, 0] < 0])
    with pytest.raises(ValueError, match=r"limit (of|is) 20,000"):
        PCA(0.9).fit(da.zeros((10**6, 10**6)))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        PCA().fit(lazy[:, lazy[0] > 0])
    with pytest.raises(ValueError, match="5 features"):
        PCA().fit(X).transform(lazy[:, :5])


@contextmanager
def local_cluster():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster):
        yield


def block_or_die(rows, marker):
    """The first worker to be asked for this block is lost."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return rows
    os._exit(1)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("lose_a_worker", [False, True])
def test_on_a_cluster(tmp_path, lose_a_worker):
    blocks, marker = [dask.delayed(part) for part in np.split(X, 12)], tmp_path / "lost"
    if lose_a_worker:
        blocks[7] = dask.delayed(block_or_die)(blocks[7], marker)
    lazy = da.concatenate([da.from_delayed(block, (250, 20), float) for block in blocks])
    with local_cluster():
        pca = PCA(3).fit(lazy)
        scores = pca.transform(lazy).compute()
    assert marker.exists() == lose_a_worker
    assert_one_read_accurate(pca, X)
    assert_close(scores, pca.transform(X), atol=1e-9)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_wide_data_and_frames_on_a_cluster():
    # Small enough that Dask does not warn about the size of the graph.
    data = datasets.spread(80, 600, 0.7 ** np.arange(60), mean=5)
    weights = 1 + np.arange(80) % 3
    with local_cluster():
        for solver, chunks in product(["gram_eigh", "krylov"], [(30, -1), (-1, 250)]):
            pca = PCA(3, svd_solver=solver)
            pca.fit(da.from_array(data, chunks), sample_weight=weights)
            assert pca.solver_ == solver
            assert_accurate(pca, data, weights)
        frame = dd.from_pandas(FRAME, npartitions=3)
        scores = np.asarray(pca.set_params(svd_solver="auto").fit_transform(frame).compute())
    assert_one_read_accurate(pca, X[:, :4])
    assert_close(scores, pca.transform(FRAME), atol=1e-9)


def test_rows_of_weight_zero_may_hold_nan_in_a_lazy_fit_transform():
    mask = np.arange(3000) % 5 > 0
    lazy = da.from_array(np.where(mask[:, None], X, np.nan), (250, 7))
    pca = PCA(3)
    scores = pca.fit_transform(lazy, sample_weight=mask).compute()
    assert_one_read_accurate(pca, X[mask])
    assert np.array_equal(np.isnan(scores).any(axis=1), ~mask)


def test_quiet_columns_beside_timestamps():
    rng = np.random.default_rng(0)
    X = np.c_[1.7e9 + rng.uniform(0, 3e7, 5000), rng.normal(size=(5000, 2)) / [1, 2]]
    found = PCA().fit(da.from_array(X, (700, 3))).explained_variance_
    assert_close(found, SVD(X).variances, rtol=1e-8)


@pytest.mark.parametrize("k", [5, None])
@pytest.mark.parametrize("missing", ["raise", "skip", "impute"])
def test_a_stack_with_unequal_masks_and_chunked_rows(k, missing):
    stack, mask = datasets.noise(2, 80, 8), np.arange(80) < [[80], [3]]
    pca = PCA(5 if missing == "impute" else k, batched=True, missing=missing)
    pca.fit(da.from_array(stack, (1, 30, 8)), sample_weight=mask)
    for found, rows in zip(pca.explained_variance_, (stack[0], stack[1, :3]), strict=True):
        assert_close(found, np.r_[SVD(rows).variances, [0] * 5][: len(found)], atol=1e-12)
    unweighted = pca.fit(da.from_array(stack, (1, 30, 8))).explained_variance_
    assert_close(unweighted[1, :5], SVD(stack[1]).variances[:5], atol=1e-12)
