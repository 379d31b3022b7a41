"""Time anypca and its peers on one device. Each line is printed as it is measured."""

import argparse
import sys
import traceback
from functools import partial
from statistics import geometric_mean

import numpy as np
import sklearn
from array_api_compat import array_namespace, is_torch_array
from scipy.sparse import vstack
from sklearn.decomposition import PCA as SklearnPCA

from anypca import PCA
from conformance import datasets

from ..benchmarks import data
from ..benchmarks.measure import PLACES, best_seconds
from ..benchmarks.peers import scikit_learns
from ..benchmarks.report import duration

# A rehearsal divides the number of rows by this, and takes at most this many columns.
SHRINK, SMALL_WIDTH = 100, 48


def plain_pca(X, k):
    """What people write by hand: the covariance and `eigh`, in float32."""
    xp = array_namespace(X)
    centred = X - xp.mean(X, axis=-2, keepdims=True)
    tall = centred if X.shape[-2] >= X.shape[-1] else centred.mT
    return leading(tall.mT @ tall / (X.shape[-2] - 1), k)


def plain_stream(batches, k):
    xp, n, sums, scatter = array_namespace(batches[0]), 0, 0.0, 0.0
    for batch in batches:
        rows = xp.astype(batch, xp.float32)
        n, sums = n + rows.shape[0], sums + xp.sum(rows, axis=0, keepdims=True)
        scatter = scatter + rows.mT @ rows
    return leading((scatter - sums.mT * sums / n) / (n - 1), k)


def leading(matrix, k):
    xp = array_namespace(matrix)
    return xp.flip(xp.linalg.eigh(matrix)[0], axis=-1)[..., :k]


def pca_lowrank(X, k):
    torch, (n, d) = sys.modules["torch"], X.shape[-2:]
    return torch.pca_lowrank(X, q=min(k + 10, n, d))[1][..., :k] ** 2 / (n - 1)


def scikit_learn(X, k):
    if X.ndim > 2:
        return np.stack([scikit_learn(matrix, k) for matrix in X])
    return SklearnPCA(k, random_state=0).fit(X).explained_variance_


def peers(X, on_host, k):
    """The calls that fit all rows at once."""
    calls = {"plain PCA": partial(plain_pca, X, k)}
    if is_torch_array(X):
        calls["pca_lowrank"] = partial(pca_lowrank, X, k)
    return calls | {"scikit-learn, on the CPU": partial(scikit_learn, on_host, k)}


def variances_of(pca, X):
    return pca.fit(X).explained_variance_


def error_of(variances, truth):
    """Over all the matrices of a stack."""
    pairs = zip(np.atleast_2d(variances), np.atleast_2d(truth), strict=True)
    return max(data.error(*pair) for pair in pairs)


def random_cases(count, seed=0):
    """Shapes of up to 1.5e8 values, where scikit-learn would not take a full SVD of seconds."""
    rng = np.random.default_rng(seed)
    while count:
        n, d = (round(np.exp(rng.uniform(*np.log(x)))) for x in [(500, 2e6), (30, 16_000)])
        k = None if rng.random() < 0.15 else max(2, round(min(n, d) ** rng.uniform(0.1, 0.8)))
        fits = 3e8 < n * d * min(n, d) < 3e11 and n * d <= 1.5e8 and min(n, d) <= 5000
        if fits and (k or (d <= 1000 and n >= 10 * d)):
            count -= 1
            yield n, d, k, "float64" if rng.random() < 0.2 else "float32", rng.uniform(0.5, 3)


class Timings:
    def __init__(self, place, small):
        self.place, self.small, self.failures = place, small, 0

    def size(self, n, d):
        return (max(n // SHRINK, 20), min(d, SMALL_WIDTH)) if self.small else (n, d)

    def show(self, title, calls, error=None):
        """A call that fails prints its traceback, and the others go on."""
        print(title, flush=True)
        for name, call in calls.items():
            try:
                result = call()  # This also pays for any compiling.
                turns = 1 if self.small or "CPU" in name else 3
                seconds = best_seconds({name: call}, self.place, turns=turns)[name]
                line = f"    {name:26}{duration(seconds):>9}"
                if error is not None:
                    line += f"   error {error(self.place.get(result)):.0e}"
                if name.startswith("anypca") and self.place.counts_waits:
                    line += f"   {self.place.synchronisations(call)} waits"
            except Exception:
                self.failures += 1
                line = f"    {name} FAILED\n{traceback.format_exc()}"
            print(line, flush=True)

    def with_tf32(self, call):
        """Our call as it is, and as most training scripts would make it."""
        if not self.place.has_tf32_flag:
            return {"anypca": call}
        under_tf32 = partial(self.place.under_tf32, call)
        return {"anypca": call, "anypca, under TF32": under_tf32}

    def fit(self):
        for make, n, d, k in [
            (data.generate, 100_000, 768, 64),
            (datasets.like_activations, 100_000, 768, 768),
            (data.generate, 1_000_000, 100, 10),
            (data.generate, 20_000, 2048, 50),
            (data.generate, 1000, 50_000, 50),
        ]:
            n, d = self.size(n, d)
            rows, k = make(n, d), min(k, n - 1, d)
            X, truth = self.place.put(rows), data.true_variances(rows)
            calls = self.with_tf32(partial(variances_of, PCA(k), X))
            kind = ", like activations" * (make is datasets.like_activations)
            title = f"fit, {n:,}×{d:,}, k={k}{kind}"
            self.show(title, calls | peers(X, rows, k), partial(error_of, truth=truth))

    def sweep(self):
        """Random shapes beside scikit-learn on the same tensor, through its array API dispatch."""
        ratios = []
        for n, d, k, dtype, power in random_cases(3 if self.small else 40):
            n, d = self.size(n, d)
            X, k = self._power_law(n, d, dtype, power), k and min(k, min(n, d) // 2)
            ours, theirs = PCA(k), scikit_learns(k, dispatch=True)
            with sklearn.config_context(array_api_dispatch=True):
                calls = {"ours": partial(ours.fit, X), "theirs": partial(theirs.fit, X)}
                seconds = best_seconds(calls, self.place, turns=1 if self.small else 4)
            ratios.append(seconds["theirs"] / seconds["ours"])
            found, expected = (self.place.get(x.explained_variance_) for x in (theirs, ours))
            print(
                f"{n:,}×{d:,} {dtype}, k={k}, p={power:.1f}: {duration(seconds['ours'])}, "
                f"{ratios[-1]:.2f}× scikit-learn, which is {data.error(found, expected):.0e} off",
                flush=True,
            )
        print(f"sweep: geometric mean {geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")

    def _power_law(self, n, d, dtype, power):
        """Mix the columns on the device, since the host would take longer than all the fits."""
        rng, rank = np.random.default_rng(0), min(n, d)
        scores = self.place.put(rng.standard_normal((n, rank), "f4"))
        xp = array_namespace(scores)
        axes = xp.linalg.qr(self.place.put(rng.standard_normal((d, rank), "f4")))[0]
        deviations = self.place.put(np.arange(1, rank + 1, dtype="f4") ** (-power / 2))
        return xp.astype(scores * deviations @ axes.mT, getattr(xp, dtype)) + 5

    def stream(self):
        for count, n, d in [(24, 4096, 768), (6, 4096, 4096)]:
            (n, d), k = self.size(n, d), 32
            self._stream(datasets.like_activations(count * n, d), count, k)

    def _stream(self, rows, count, k):
        batches = [self.place.in_half(self.place.put(x)) for x in np.split(rows, count)]
        xp = array_namespace(batches[0])
        X = xp.astype(xp.concat(batches), xp.float32)
        rows = self.place.get(X)
        calls = self.with_tf32(lambda: PCA(k).fit_batches(batches).explained_variance_)
        calls["plain stream"] = partial(plain_stream, batches, k)
        (n, d), kind = batches[0].shape, batches[0].dtype
        self.show(
            f"stream, {count} batches of {n:,}×{d:,} {kind}, k={k}",
            calls | peers(X, rows, k),
            partial(error_of, truth=data.true_variances(rows)),
        )

    def transform(self):
        rows = data.generate(*self.size(100_000, 768))
        X, k = self.place.put(rows), rows.shape[1] // 12
        pca, theirs = PCA(k).fit(X), SklearnPCA(k, random_state=0).fit(rows)
        for n in (len(rows), 1):
            some = X[:n]
            calls = self.with_tf32(partial(pca.transform, some))
            calls["plain product"] = lambda x=some: (x - pca.mean_) @ pca.components_.mT
            calls["scikit-learn, on the CPU"] = partial(theirs.transform, rows[:n])
            self.show(f"transform, {n:,}×{rows.shape[1]}, k={k}", calls)

    def stack(self):
        for count, n, d in [(1500, 200, 32), (128, 512, 64), (20_000, 16, 3)]:
            count, k = self.size(count, d)[0], min(4, d)
            rows = data.generate(count * n, d).reshape(count, n, d)
            X = self.place.put(rows)
            truth = np.stack([data.true_variances(matrix) for matrix in rows])
            calls = self.with_tf32(partial(variances_of, PCA(k, batched=True), X))
            title = f"stack, {count:,} of {n}×{d}, k={k}"
            self.show(title, calls | peers(X, rows, k), partial(error_of, truth=truth))

    def sparse(self):
        for n, d, density in [(500_000, 2000, 0.07), (200_000, 20_000, 0.02)]:
            (n, d), k = self.size(n, d), 5 if self.small else 50
            # The host would take longer to draw all the rows than the device to fit them.
            rows = vstack([data.log_counts(n // 10, d, density)] * 10, format="csr")
            X = self.place.put_sparse(rows)
            calls = {"anypca": partial(variances_of, PCA(k), X)}
            if is_torch_array(X):
                calls["pca_lowrank"] = partial(pca_lowrank, X.to_sparse(), k)
            ours = self.place.get(calls["anypca"]())
            title = f"sparse, {n:,}×{d:,} at {density:.0%}, k={k}, with errors against anypca's"
            self.show(title, calls, partial(error_of, truth=ours))

    def orders(self):
        """The least that a route through `eigh` can cost, for tuning the cost model."""
        shapes = [(order,) for order in (64, 256, 768, 2048, 4096, 8192)]
        shapes += [(1024, 3), (512, 32), (128, 64), (32, 128), (16, 256)]
        for *stack, order in shapes[::6] if self.small else shapes:
            n = 4 * order if stack else self.size(16_384, order)[0]
            rows = np.random.default_rng(0).standard_normal((*stack, n, order), "f4")
            X, calls = self.place.put(rows), {}
            xp = array_namespace(X)
            for name in ["float32", "float64"][: 1 + self.place.has_float64]:
                own = xp.astype(X, getattr(xp, name))
                calls[f"product, {name}"] = lambda x=own: x.mT @ x
                calls[f"eigh, {name}"] = partial(xp.linalg.eigh, own.mT @ own)
            self.show("×".join(f"{length:,}" for length in X.shape), calls)


def main():
    jobs = ["fit", "stream", "transform", "stack", "sparse", "orders", "sweep"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("place", choices=PLACES)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--small", action="store_true", help="for a rehearsal")
    options = parser.parse_args()
    timings = Timings(place := PLACES[options.place](), options.small)
    with place.settings():
        for job in options.jobs:
            try:
                getattr(timings, job)()
            except Exception:
                timings.failures += 1
                print(f"{job} FAILED\n{traceback.format_exc()}", flush=True)
    return timings.failures > 0


if __name__ == "__main__":
    sys.exit(main())
