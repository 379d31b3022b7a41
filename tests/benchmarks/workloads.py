"""Everything other than one large dense fit, on numpy, beside scikit-learn."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.decomposition import IncrementalPCA

from anypca import PCA, analysis

from .data import generate
from .measure import Host, best_seconds


class Race(NamedTuple):
    name: str
    ours: float
    theirs: float
    floor: float | None

    @property
    def missed(self):
        return self.theirs / self.ours < (self.floor or 0)


class Budget(NamedTuple):
    name: str
    found: float
    limit: float
    unit: str

    @property
    def missed(self):
        return self.found > self.limit


def race(name, ours, theirs, floor=None, repeats=1):
    seconds = best_seconds({"ours": ours, "theirs": theirs}, repeats=repeats)
    return Race(name, seconds["ours"], seconds["theirs"], floor)


def small():
    X = generate(150, 4, "float64")
    ours, theirs, row = PCA(2), SklearnPCA(2), X[:1]
    name = "`fit`, 150×4 float64, k=2"
    yield race(name, lambda: ours.fit(X), lambda: theirs.fit(X), 1, repeats=300)
    calls = (lambda: ours.transform(row), lambda: theirs.transform(row))
    yield race("`transform`, one row of 4, k=2", *calls, 3, repeats=1000)


def projection():
    X = generate(1_000_000, 100)
    ours, theirs = PCA(10), SklearnPCA(10)
    calls = (lambda: ours.fit_transform(X), lambda: theirs.fit_transform(X))
    yield race("`fit_transform`, 1,000,000×100, k=10", *calls)
    calls = (lambda: ours.transform(X), lambda: theirs.transform(X))
    yield race("`transform`, 1,000,000×100, k=10", *calls)
    extra = (Host().extra_bytes(calls[0]) or 0) - X.nbytes / 10
    yield Budget(
        "That `transform`, beyond its result", extra / 1e6, X.nbytes / 1e7, "MB"
    )


def stream():
    batches = np.split(generate(100_000, 256), 100)

    def run(pca):
        for batch in batches:
            pca.partial_fit(batch)
        return pca.components_

    name = "100 batches of 1,000×256, k=32 (`IncrementalPCA`)"
    yield race(name, lambda: run(PCA(32)), lambda: run(IncrementalPCA(32)), 12)


def sparse_matrix():
    X = sparse.random_array((100_000, 2_000), density=0.05, format="csr", rng=0)
    calls = (lambda: PCA(50).fit(X), lambda: SklearnPCA(50, random_state=0).fit(X))
    yield race("Sparse 100,000×2,000 float64 at 5%, k=50", *calls, 2)


def stack():
    X = generate(400_000, 16).reshape(2000, 200, 16)
    calls = (
        lambda: PCA(4, batched=True).fit(X),
        lambda: [SklearnPCA(4).fit(matrix) for matrix in X],
    )
    yield race("`batched=True`, 2,000 of 200×16, k=4 (a loop)", *calls, 6)


def resampling():
    X, rng = generate(500, 20, "float64"), np.random.default_rng(0)
    pca = PCA(5).fit(X)
    calls = (
        lambda: analysis.bootstrap(pca, X),
        lambda: [SklearnPCA(5).fit(X[rng.integers(0, 500, 500)]) for _ in range(1000)],
    )
    yield race("`bootstrap`, 1,000 resamples of 500×20, k=5 (a loop)", *calls, 5)


def imputing():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 10)) @ rng.normal(size=(10, 200))
    X += 0.5 * rng.normal(size=X.shape)
    X[rng.random(X.shape) < 0.1] = np.nan
    fit, name = PCA(10, missing="impute").fit, "Imputing 20,000×200 at 10% holes, k=10"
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
    extra = Host().extra_bytes(lambda: PCA(2, missing="impute").fit(X)) or 0
    name = "Imputing a masked int8 array of 2,000×10,000 at 2%, k=2"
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
            name = f"`fit` on 2 GB of Parquet through {name}, beside 200 MB"
            yield Budget(name, long / 1e6, 1.2 * short / 1e6, "MB")


def importing():
    timed = "import numpy, time; t = time.perf_counter(); import anypca; "
    command = [sys.executable, "-c", timed + "print(time.perf_counter() - t)"]
    with tempfile.TemporaryDirectory() as cache:  # compiled once, as after an install
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        runs = [subprocess.check_output(command, env=env) for _ in range(7)]
    seconds = min(map(float, runs))
    yield Budget("`import anypca`, beyond numpy", 1e3 * seconds, 50, "ms")


WORKLOADS = [
    small,
    projection,
    stream,
    sparse_matrix,
    stack,
    resampling,
    imputing,
    masked,
    files,
    parquet,
    importing,
]
