"""The benchmark's cases, their data and the float64 answer."""

from typing import NamedTuple

import numpy as np
from scipy.fft import dct

PATCHES = "patches"


class Case(NamedTuple):
    n: int
    d: int
    k: int | float | None
    dtype: str = "float32"
    floor: float | None = None  # times scikit-learn's speed, on numpy with two cores
    gpu_floor: float = 1.0
    lean: bool = False  # extra memory must stay under a tenth of X
    spectrum: int | str = 1  # the p of variances 1 / iᵖ, or PATCHES
    quick: bool = False  # part of the short run that `nox -s gpu` makes

    def __str__(self):
        kinds = {0: ", flat", 1: "", 2: ", 1/i²", 3: ", 1/i³", PATCHES: ", patches"}
        k = "all" if self.k is None else self.k
        return f"{self.n:,}×{self.d:,} {self.dtype}, k={k}{kinds[self.spectrum]}"

    def data(self):
        if self.spectrum == PATCHES:
            return patches(self.n).astype(self.dtype)
        return generate(self.n, self.d, self.dtype, self.spectrum)


CASES = [
    Case(2_000_000, 16, 4, floor=1.8, lean=True, quick=True),
    Case(20_000_000, 16, 4, lean=True),
    Case(1_000_000, 100, 10, floor=1.8, lean=True, quick=True),
    Case(500_000, 100, 10, "float64", floor=1.8, lean=True),
    Case(100_000, 768, 64, floor=1.0, quick=True),
    Case(1_000, 50_000, 50, floor=3, gpu_floor=3),
    Case(1_000, 20_000, 0.9, floor=6, gpu_floor=3, quick=True),
    Case(20_000, 1_500, 0.9, floor=4, gpu_floor=3),
    Case(20_000, 2_048, 50, floor=2.2, quick=True),
    Case(8_000, 6_000, 20, floor=2.5, gpu_floor=3),
    Case(8_000, 2_000, 20, spectrum=0),
    *(
        Case(100_000, 384, k, floor=0.8, spectrum=p, quick=(p, k) == (2, None))
        for p in (2, 3)
        for k in (64, None)
    ),
    Case(100_000, 432, None, floor=0.8, spectrum=PATCHES),
    Case(100_000, 432, 50, "uint8", floor=1.3, spectrum=PATCHES),
    *(
        Case(n, d, 10, dtype, floor=1.0)
        for n, d in [(1_000, 20), (1_797, 64), (10_000, 50), (10_000, 300)]
        for dtype in ("float32", "float64")
    ),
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


def error(variances, truth):
    """The largest relative error in a kept variance."""
    return float(np.max(abs(variances / truth[: len(variances)] - 1)))
