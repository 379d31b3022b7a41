"""Everything other than one large dense fit, on numpy, beside scikit-learn."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.covariance import MinCovDet
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.decomposition import IncrementalPCA, TruncatedSVD
from sklearn.model_selection import KFold

from anypca import PCA, analysis
from anypca import functional as F
from conformance.datasets import like_activations

from .data import Case, Goal, error, generate, log_counts, tf_idf, true_variances
from .measure import Host, Torch, best_seconds
from .peers import pca_lowrank


class Race(NamedTuple):
    name: str
    ours: float
    theirs: float
    floor: float | None
    peer: str = "scikit-learn"
    errors: tuple[float, float] | None = None

    @property
    def is_short(self):
        return self.theirs / self.ours < (self.floor or 0)

    @property
    def missed(self):
        return self.is_short and not isinstance(self.floor, Goal)


class Budget(NamedTuple):
    name: str
    found: float
    limit: float
    unit: str
    for_developers: bool = False  # It counts work on an imitation of a GPU, or in a compiler.

    @property
    def is_short(self):
        return self.found > self.limit

    @property
    def missed(self):
        return self.is_short and not isinstance(self.limit, Goal)


def race(name, ours, theirs, floor=None, repeats=1, **facts):
    seconds = best_seconds({"ours": ours, "theirs": theirs}, repeats=repeats)
    return Race(name, seconds["ours"], seconds["theirs"], floor, **facts)


def small():
    for n, d, k, *floors in [
        (150, 4, 2, Goal(1.5), Goal(1.5)),
        (1000, 20, 5, Goal(1.2), Goal(1.2)),
        (1797, 64, 10, Goal(1), Goal(1)),
        (3442, 337, 21, 1, Goal(1)),
        (1218, 994, 16, Goal(1), 1),
    ]:
        for dtype, floor in zip(["float32", "float64"], floors, strict=True):
            X = generate(n, d, dtype)
            calls = (partial(PCA(k).fit, X), partial(SklearnPCA(k).fit, X))
            repeats = min(3_000_000 // X.size, 300)
            yield race(f"`fit`, {n:,}×{d} {dtype}, k={k}", *calls, floor, repeats=repeats)

    X = generate(150, 4, "float64")
    ours, theirs, row = PCA(2).fit(X), SklearnPCA(2).fit(X), X[:1]
    calls = (lambda: ours.transform(row), lambda: theirs.transform(row))
    yield race("`transform`, one row of 4, k=2", *calls, 3, repeats=1000)


def low_rank():
    rng = np.random.default_rng(0)
    planted = rng.standard_normal((5000, 5)) @ rng.standard_normal((5, 3000))
    for noise in (0, 1e-3):
        X = (planted + noise * rng.standard_normal(planted.shape)).astype("float32")
        name = f"Rank 5 in 5,000×3,000 with noise of {noise:g}, k=5"
        calls = (partial(PCA(5).fit, X), partial(PCA(4).fit, X))
        yield race(name, *calls, Goal(1 / 4) if noise else 1 / 4, peer="our own at k=4")


def projection():
    X = generate(1_000_000, 100)
    ours, theirs = PCA(10), SklearnPCA(10)
    calls = (lambda: ours.fit_transform(X), lambda: theirs.fit_transform(X))
    yield race("`fit_transform`, 1,000,000×100, k=10", *calls, 1.5)
    calls = (lambda: ours.transform(X), lambda: theirs.transform(X))
    yield race("`transform`, 1,000,000×100, k=10", *calls)
    extra = (Host().extra_bytes(calls[0]) or 0) - X.nbytes / 10
    yield Budget(
        "`transform` of 1,000,000×100, beyond its result", extra / 1e6, X.nbytes / 1e7, "MB"
    )


def functions():
    import torch

    for library, put in libraries():
        X = put(generate(2000, 768))
        model, x = F.fit(X, 64), X[:1]
        calls = (partial(F.transform, model, x), partial(bare_projection, model, x))
        name = f"`functional.transform`, one row of 768, k=64, on {library}"
        yield race(name, *calls, 1 / 4, repeats=1000, peer="`(x - mean) @ components.T`")

    batch = torch.asarray(generate(12 * 256, 64)).reshape(12, 256, 64)
    state, total = F.moments(batch), torch.zeros(12, 64, 64, dtype=torch.float64)

    def bare():
        wide = batch.double()
        return torch.baddbmm(total, wide.mT, wide)

    calls = (lambda: F.merge(state, F.moments(batch)), bare)
    name = "`moments` and `merge`, 12 heads of 256×64, on torch"
    yield race(name, *calls, 1 / 3, repeats=100, peer="a float64 `baddbmm`")


def refreshing():
    import torch

    old = generate(4096, 4096)
    new = old[::-1, ::-1]  # It has the same spectrum along other axes.
    model, X = F.fit(torch.asarray(old), 128), torch.asarray(old + np.float32(0.1) * new)
    name = "`functional.refresh`, 4,096×4,096 on torch, k=128"
    calls = (partial(F.refresh, model, X), partial(pca_lowrank, X, 128))
    yield race(name, *calls, Goal(2), peer="`torch.pca_lowrank`")
    best, axes = true_variances(X.numpy())[:128].sum(), torch.pca_lowrank(X, 138)[2][:, :128]
    ours, theirs = (100 - 100 * float((X @ x).var(0).sum()) / best for x in (calls[0]()[0].T, axes))
    name += ", the variance lost after a drift of a tenth"
    yield Budget(name, 100 * ours / theirs, 100, "% of what `pca_lowrank` loses")


def bare_projection(model, x):
    return (x - model.mean) @ model.components.T


def stream():
    batches = np.split(generate(100_000, 256), 100)

    def run(pca):
        for batch in batches:
            pca.partial_fit(batch)
        return pca.components_

    name = "100 batches of 1,000×256, k=32"
    yield race(
        name, lambda: run(PCA(32)), lambda: run(IncrementalPCA(32)), 12, peer="`IncrementalPCA`"
    )


def many_components():
    for n, d, k, power, floor in [
        (5000, 5000, 200, 1, 1.7),
        (5000, 5000, 200, 0.5, 1.1),
        (20_000, 3072, 512, 1, 1.8),
        (2048, 2304, None, 3, 0.8),
        (2000, 2000, None, 1, 0.8),
    ]:
        X, models = generate(n, d, power=power), (PCA(k), SklearnPCA(k, random_state=0))
        name = str(Case(n, d, k, kind=f"p={power}"))
        result, truth = race(name, *(partial(x.fit, X) for x in models), floor), true_variances(X)
        # Below this share of the first, a variance is near the rounding of the data.
        count = np.count_nonzero(truth > 1e-9 * truth[0])
        yield result._replace(
            errors=tuple(error(x.explained_variance_[:count], truth) for x in models)
        )


def libraries():
    import torch

    return [("numpy", np.asarray), ("torch", torch.asarray)]


def long_streams():
    for rows, kind, height, k, floor in [
        (like_activations(100_000, 768), " like activations", 4096, None, None),
        (generate(100_000, 768), "", 4096, 32, 0.55),
        (generate(1_000_000, 64), "", 1000, 32, Goal(0.3)),
    ]:
        for library, put in libraries():
            X, (n, d) = put(rows), rows.shape
            batches = [X[start : start + height] for start in range(0, n, height)]
            calls = (partial(streamed, k, batches), partial(PCA(k).fit, X))
            name = f"{n:,}×{d}{kind} in batches of {height:,}, k={k or 'all'}, on {library}"
            yield race(name, *calls, floor, peer="our own `fit`")


def streamed(k, batches):
    return PCA(k).fit_batches(batches).components_


def stream_costs():
    rows, pca, seconds = np.split(generate(64_000, 2), 64_000), PCA(), []
    for start in range(0, len(rows), 1000):
        began = time.perf_counter()
        pca.fit_batches(rows[start : start + 1000])
        seconds.append(time.perf_counter() - began)
    name = "Time for one more row, near row 64,000 of a stream"
    yield Budget(name, min(seconds[-4:]) / min(seconds[:4]), 1.5, "times that at its start")

    batches = np.split(generate(40_960, 3072), 40)
    extra = Host().extra_bytes(partial(streamed, 32, batches)) or 0
    name = "Memory of a stream of 3,072 columns, k=32"
    yield Budget(name, extra / (8 * 3072**2), 5, "times its covariance matrix")


def monitoring():
    X = generate(200_000, 100)
    pca, row = PCA(10).fit(X), X[:1]
    calls = (partial(pca.outliers, row), partial(pca.transform, row))
    yield race("`outliers`, one row of 100, k=10", *calls, 1 / 20, 300, peer="our `transform`")
    calls = (partial(pca.hotelling_t2, X), partial(pca.transform, X))
    yield race("`hotelling_t2`, 200,000×100, k=10", *calls, 0.5, peer="our `transform`")


def sparse_costs():
    def five_in_a_row(n, d):
        return sparse.random_array((n, d), density=5 / d, format="csr", dtype="f4", rng=0)

    X = five_in_a_row(100_000, 1000)
    tensor = Torch().put_sparse(X)
    name = "100,000×1,000 with five values in a row"
    for k in (10, None):
        calls = (partial(PCA(k).fit, tensor), partial(PCA(k).fit, X))
        yield race(f"torch CSR, {name}, k={k or 'all'}", *calls, 1 / 8, peer="our own on scipy")

    batches = [[X[i : i + height] for i in range(0, 100_000, height)] for height in (500, 4000)]
    calls = (partial(streamed, 10, each) for each in batches)
    yield race(f"{name}, in batches of 500", *calls, 0.5, peer="our own in batches of 4,000")

    X = five_in_a_row(20_000, 20_000)
    pca = PCA(10, tol=0.1).fit(X)
    for method in ("hotelling_t2", "q_residuals", "score"):
        calls = (partial(getattr(pca, method), X), partial(pca.transform, X))
        name = f"`{method}`, 20,000×20,000 with five values in a row, k=10"
        yield race(name, *calls, 0.1, peer="our `transform`")


def backed():
    import anndata

    X = log_counts(20_000, 10_000, 0.05)
    mask = np.arange(10_000) % 5 == 0
    with tempfile.TemporaryDirectory() as folder:
        anndata.AnnData(X).write_h5ad(path := Path(folder) / "cells.h5ad")
        cells = anndata.read_h5ad(path, backed="r")
        models = (PCA(50, feature_weight=mask, svd_solver=x) for x in ("auto", "covariance_eigh"))
        name = "Backed AnnData, 2,000 of 10,000 genes in 20,000 cells, k=50"
        yield race(name, *(partial(x.fit, cells.X) for x in models), 0.9, peer="our `eigh` route")
        cells.file.close()


def loose_tolerance():
    import torch

    for n, d in [(4096, 4096), (768, 3072)]:
        rows = generate(n, d)
        X, truth = torch.asarray(rows), true_variances(rows)
        calls = (
            lambda X=X: PCA(128, tol=0.1).fit(X).explained_variance_,
            partial(pca_lowrank, X, 128),
        )
        errors = tuple(error(call().numpy(), truth) for call in calls)
        name = f"{n:,}×{d:,} on torch, k=128, `tol=0.1`"
        yield race(name, *calls, Goal(0.8), peer="`torch.pca_lowrank`")
        yield Budget(
            f"{name}, where `pca_lowrank` has {errors[1]:.0%}", 100 * errors[0], 10, "% error"
        )


def small_batches():
    for n, d in [(2048, 3072), (16_384, 768)]:
        for library, put in libraries():
            X = put(generate(n, d))
            batches = [X[start : start + 32] for start in range(0, n, 32)]
            # Reading `n_samples_` empties the buffer, and leaves the solve out.
            calls = [lambda x=x: PCA(8).fit_batches(x).n_samples_ for x in (batches, [X])]
            name = f"{n:,}×{d:,} in batches of 32 rows, on {library}"
            yield race(name, *calls, 0.5, peer="our own single batch")


def race_on_sparse(name, X, ours, theirs, floor, peer):
    """The truth is the peer's ARPACK in float64."""
    result = race(name, lambda: ours.fit(X), lambda: theirs.fit(X), floor, peer=peer)
    found = [pca.singular_values_.astype(float) ** 2 for pca in (ours, theirs)]
    truth = theirs.fit(X.astype(float)).singular_values_ ** 2
    return result._replace(errors=tuple(error(each, truth) for each in found))


def sparse_counts():
    for n, d, density in [(50_000, 2000, 0.08), (20_000, 20_000, 0.04)]:
        X, name = (
            log_counts(n, d, density),
            f"Sparse log counts, {n:,}×{d:,} at {density:.0%}, k=50",
        )
        theirs = SklearnPCA(50, svd_solver="arpack", random_state=0)
        yield race_on_sparse(name, X, PCA(50), theirs, 1.8, "scikit-learn's ARPACK")
        extra = Host().extra_bytes(lambda X=X: PCA(50).fit(X)) or 0
        yield Budget(name, extra / (X.data.nbytes + X.indices.nbytes), 1.5, "times X in memory")


def sparse_text():
    name, X = "Sparse tf-idf, 20,000×100,000, uncentred, k=100", tf_idf(20_000, 100_000)
    theirs = TruncatedSVD(100, algorithm="arpack", random_state=0)
    yield race_on_sparse(name, X, PCA(100, center=False), theirs, 1.2, "`TruncatedSVD`'s ARPACK")


def stack():
    X = generate(400_000, 16).reshape(2000, 200, 16)
    calls = (
        lambda: PCA(4, batched=True).fit(X),
        lambda: [SklearnPCA(4).fit(matrix) for matrix in X],
    )
    yield race("`batched=True`, 2,000 of 200×16, k=4", *calls, 6, peer="scikit-learn in a loop")

    X = generate(3072, 3072).reshape(4, 768, 3072)
    calls = (lambda: PCA(8, batched=True).fit(X), lambda: [PCA(8).fit(x) for x in X])
    yield race("`batched=True`, 4 of 768×3,072, k=8", *calls, 0.9, peer="our own loop")

    windows = np.lib.stride_tricks.sliding_window_view(generate(5000, 50, "float64"), 250, 0).mT
    extra = Host().extra_bytes(partial(PCA(3, batched=True).fit, windows)) or 0
    yield Budget("`batched=True`, 4,751 rolling windows of 250×50, k=3", extra / 1e6, 100, "MB")


def resampling():
    X, rng = generate(500, 20, "float64"), np.random.default_rng(0)
    pca = PCA(5).fit(X)
    calls = (
        lambda: analysis.bootstrap(pca, X),
        lambda: [SklearnPCA(5).fit(X[rng.integers(0, 500, 500)]) for _ in range(1000)],
    )
    name = "`bootstrap`, 1,000 resamples of 500×20, k=5"
    yield race(name, *calls, Goal(5), peer="scikit-learn in a loop")


def press_by_scikit_learn(X, k, folds=7):
    """One fit for each fold, and the closed form for each count: the best loop one would write."""
    press = np.zeros(k)
    for fitted, left_out in KFold(folds).split(X):
        pca = SklearnPCA(k).fit(X[fitted])
        rows = X[left_out] - pca.mean_
        for count in range(1, k + 1):
            V = pca.components_[:count]
            errors = (rows - rows @ V.T @ V) / (1 - np.sum(V * V, axis=0))
            press[count - 1] += np.sum(errors * errors)
    return press


def deciding():
    for n, d, k in [(200, 20, 10), (20_000, 200, 30), (300, 5000, 20)]:
        X = generate(n, d, "float64")
        calls = (
            partial(analysis.cross_validate, PCA(k).fit(X), X),
            partial(press_by_scikit_learn, X, k),
        )
        name = f"`cross_validate`, {n:,}×{d:,} float64, k={k}"
        yield race(name, *calls, 1 if n * d > 1e5 else None, peer="scikit-learn in a loop")
    X = generate(5000, 50, "float64")
    calls = partial(analysis.inliers, PCA(5).fit(X), X), partial(MinCovDet(random_state=0).fit, X)
    yield race("`inliers`, 5,000×50 float64, k=5", *calls, 5, peer="`MinCovDet`")


def imputing():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 10)) @ rng.normal(size=(10, 200))
    X += 0.5 * rng.normal(size=X.shape)
    X[rng.random(X.shape) < 0.1] = np.nan
    fit, name = (PCA(10, missing="impute").fit, "Imputing 20,000×200 with 10% missing, k=10")
    yield Budget(name, best_seconds({0: lambda: fit(X)})[0], 1.8, "s")
    extra = Host().extra_bytes(lambda: fit(X)) or 0
    yield Budget(name, extra / 1e6, 2 * X.nbytes / 1e6, "MB")


def files():
    import h5py

    with tempfile.TemporaryDirectory() as folder:
        for n in (200_000, 2_000_000):
            with h5py.File(Path(folder) / f"{n}.h5", "w") as file:
                X = file.create_dataset("X", data=generate(n, 100))
                extra = Host().extra_bytes(lambda X=X: PCA(10).fit(X)) or 0
                name = f"`fit` on an HDF5 file of {X.nbytes / 1e6:.0f} MB"
                yield Budget(name, extra / 1e6, 8, "MB")


def masked():
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.1, 0.9, (3, 10_000))[np.arange(2000) % 3]
    calls = rng.binomial(2, frequencies).astype(np.int8)
    X = np.ma.masked_array(calls, rng.random(calls.shape) < 0.02)
    # The allocator's luck moves a single peak by a third.
    extra = min(Host().extra_bytes(lambda: PCA(2, missing="impute").fit(X)) or 0 for _ in range(3))
    name = "Imputing a masked int8 array of 2,000×10,000 with 2% missing, k=2"
    yield Budget(name, extra / 1e6, 80, "MB")


# The readers' own allocators keep what they free, so each fit gets a new process.
PARQUET_FIT = """
import sys, polars, pyarrow.dataset, anypca
def peak():
    lines = open("/proc/self/status").read().split()
    return int(lines[lines.index("VmHWM:") + 1]) * 1024
before = peak()
anypca.PCA(10).fit({}(sys.argv[1]))
print(peak() - before)
"""
PARQUET_READERS = {"polars": "polars.scan_parquet", "Arrow": "pyarrow.dataset.dataset"}


def parquet():
    import pyarrow as pa
    import pyarrow.parquet

    if sys.platform != "linux":
        return
    table = pa.table({f"x{i}": x for i, x in enumerate(generate(50_000, 100).T)})
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{groups}.parquet" for groups in (10, 100)]
        for path in paths:
            with pa.parquet.ParquetWriter(path, table.schema) as writer:
                for _ in range(int(path.stem)):
                    writer.write_table(table)
        for name, reader in PARQUET_READERS.items():
            command = [sys.executable, "-c", PARQUET_FIT.format(reader)]
            short, long = (int(subprocess.check_output([*command, x])) for x in paths)
            # The limit is the peak for a tenth of the rows, and a fifth more for noise.
            name = f"`fit` on 2 GB of Parquet through {name}"
            yield Budget(name, long / 1e6, 1.2 * short / 1e6, "MB")


def importing():
    timed = "import numpy, time; t = time.perf_counter(); from anypca import PCA; "
    command = [sys.executable, "-c", timed + "print(time.perf_counter() - t)"]
    with tempfile.TemporaryDirectory() as cache:  # compiled once, as after an install
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        runs = [subprocess.check_output(command, env=env) for _ in range(7)]
    seconds = min(map(float, runs))
    yield Budget("`from anypca import PCA`, beyond numpy", 1e3 * seconds, Goal(50), "ms")


WORKLOADS = [
    small,
    low_rank,
    many_components,
    projection,
    functions,
    refreshing,
    stream,
    long_streams,
    stream_costs,
    monitoring,
    sparse_costs,
    backed,
    loose_tolerance,
    small_batches,
    sparse_counts,
    sparse_text,
    stack,
    resampling,
    deciding,
    imputing,
    masked,
    files,
    parquet,
    importing,
]
