"""The benchmark's cases, their data and the float64 answer."""

from importlib import import_module
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.fft import dct
from scipy.optimize import brentq
from sklearn.feature_extraction.text import TfidfTransformer

from conformance.oracle import bounds_for


class Goal(float):
    """A target that is not met in every run. Missing it is reported, and fails nothing."""


class Case(NamedTuple):
    n: int
    d: int
    k: int | float | None
    dtype: str = "float32"
    floor: float | None = None  # times scikit-learn's speed, on numpy with two cores
    gpu_floor: float = 1.0
    lean: bool = False  # extra memory must stay under a tenth of X
    kind: str = ""  # a key of KINDS

    def __str__(self):
        k = "all" if self.k is None else self.k
        return f"{self.n:,}×{self.d:,} {self.dtype}, k={k}, {self.kind}".strip(", ")

    def data(self):
        return KINDS[self.kind](self)


KINDS = {
    "": lambda case: generate(case.n, case.d, case.dtype),
    "flat": lambda case: generate(case.n, case.d, power=0),
    "1/i²": lambda case: generate(case.n, case.d, power=2),
    "image patches": lambda case: patches(case.n),
    "layer norm": lambda case: layer_norm(case.n, case.d),
    "distilgpt2": lambda case: activations(case.n),
}
CASES = [
    Case(2_000_000, 16, 4, floor=1.8, lean=True),
    Case(1_000_000, 100, 10, floor=1.8, lean=True),
    Case(500_000, 100, 10, "float64", floor=1.8, lean=True),
    Case(100_000, 768, 2, floor=Goal(1.6)),
    Case(100_000, 768, 64, floor=1.0),
    Case(1_000, 50_000, 50, floor=3, gpu_floor=3),
    Case(1_000, 20_000, 0.9, floor=Goal(6), gpu_floor=3),
    Case(20_000, 2_048, 50, floor=2.2),
    Case(8_000, 6_000, 20, floor=2.5, gpu_floor=3),
    Case(8_000, 2_000, 20, floor=Goal(1.2), kind="flat"),
    Case(100_000, 384, None, floor=0.8, kind="1/i²"),
    Case(100_000, 512, None, floor=0.65, kind="layer norm"),
    Case(100_000, 768, None, floor=0.65, kind="distilgpt2"),
    Case(100_000, 432, 50, "uint8", floor=1.3, kind="image patches"),
    Case(1_797, 64, 10, floor=Goal(1)),
    Case(10_000, 300, 10, "float64", floor=1.0),
]


def generate(n, d, dtype="float32", power=1):
    """Variances 1 / iᵖ along random axes, with mean 5."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), dtype=dtype)
    if power:
        X /= np.arange(1, d + 1, dtype=dtype) ** (power / 2)
        # Random signs and cosine transforms rotate without a d×d matrix.
        for _ in range(3):
            X *= rng.choice([-1, 1], d).astype(dtype)
            X = dct(X, norm="ortho", overwrite_x=True, workers=-1)
    X += 5
    return X


def patches(n):
    """Colour patches of 12×12 pixels, from scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    options = {"patch_size": (12, 12), "max_patches": n // 2, "random_state": 0}
    found = [extract_patches_2d(x, **options) for x in load_sample_images().images]
    return np.concatenate(found).reshape(n, -1)


def true_variances(X):
    """From explicitly centred float64 data, which is exact enough at these spectra."""
    centred = X.astype(np.float64)
    centred -= centred.mean(axis=0)
    tall = centred if X.shape[0] >= X.shape[1] else centred.T
    return np.linalg.eigvalsh(tall.T @ tall)[::-1] / (len(X) - 1)


def true_deviations(X):
    """From an SVD in float64, which steep spectra need."""
    centred = X.astype(np.float64)
    for _ in range(2):
        centred -= centred.mean(axis=0)
    return np.linalg.svd(centred, compute_uv=False) / np.sqrt(len(X) - 1)


def share_of_the_promise(deviations, truth, X):
    """The largest error in a kept deviation, over the promised one. A null may hide rounding."""
    (relative, absolute), truth = bounds_for(X.dtype).deviation, truth[: len(deviations)]
    rounding = 4 * np.finfo(X.dtype).eps * abs(X).max() * (deviations == 0)
    allowed = np.maximum(relative * truth + absolute * truth[0], rounding)
    return float(np.max(abs(deviations - truth) / allowed))


def error(variances, truth):
    """The largest relative error in a kept variance that is not null."""
    truth = truth[: len(variances)]
    real = truth > 1e-12 * truth[0]
    return float(np.max(abs(variances[real] / truth[real] - 1)))


def log_counts(n, d, density, cell_types=15):
    """Single-cell counts, normalised and logged as scanpy does, in float32."""
    rng = np.random.default_rng(0)
    markers = rng.random((cell_types, d)) < 0.05
    logs = rng.normal(0, 1.6, d) + markers * rng.normal(0, 1.5, (cell_types, d))
    rates = np.exp(logs)
    depth = brentq(lambda x: np.mean(-np.expm1(-x * rates)) - density, 1e-6, 1e3)
    blocks = []
    for start in range(0, n, 1000):
        kinds = rng.integers(cell_types, size=min(1000, n - start))
        sizes = depth * rng.lognormal(-0.045, 0.3, (len(kinds), 1))
        counts = sparse.csr_array(rng.poisson(sizes * rates[kinds]).astype("f4"))
        blocks.append(sparse.diags_array(1e4 / counts.sum(axis=1).clip(1)) @ counts)
    return _canonical(sparse.vstack(blocks).log1p())


def tf_idf(n, d, words=150, topics=200):
    """Documents of Zipf's law, with a third of their words from one of many topics."""
    rng = np.random.default_rng(0)
    law = 1 / (np.arange(d) + 3.0)
    terms = rng.choice(d, (n, words), p=law / law.sum())
    topic = rng.choice(topics, (n, 1), p=law[:topics] / law[:topics].sum())
    own = (terms + (topic + 1) * (d // (topics + 1))) % d
    terms = np.where(rng.random(terms.shape) < 1 / 3, own, terms)
    where = (np.arange(n).repeat(words), terms.ravel())
    counts = sparse.csr_array((np.ones(n * words), where), (n, d))
    return _canonical(TfidfTransformer().fit_transform(counts))


def _canonical(matrix):
    matrix = sparse.csr_array(matrix, dtype="f4")
    matrix.sum_duplicates()
    indices = (x.astype(np.int32) for x in (matrix.indices, matrix.indptr))
    return sparse.csr_array((matrix.data, *indices), matrix.shape)


def layer_norm(n, d):
    """Rows with mean 0 and variance 1, then a gain and a bias for each feature."""
    X, rng = generate(n, d) - 5, np.random.default_rng(1)
    X -= X.mean(axis=1, keepdims=True)
    X /= X.std(axis=1, keepdims=True)
    return X * rng.uniform(0.5, 1.5, d).astype("f4") + rng.normal(size=d).astype("f4")


def activations(n):
    """distilgpt2's last hidden states, 768 wide, on the docstrings of some modules."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    modules = map(import_module, ("numpy", "scipy.stats", "scipy.signal"))
    texts = (getattr(x, "__doc__", "") for m in modules for x in vars(m).values())
    text = " ".join(" ".join(filter(None, texts)).split())[: 5 * n]
    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids[:n]
    model = AutoModel.from_pretrained(name)
    with torch.inference_mode():
        batches = torch.tensor(tokens).reshape(-1, 125).split(16)
        return torch.cat([model(x)[0] for x in batches]).reshape(n, -1).numpy()
