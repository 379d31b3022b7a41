"""Seeded data whose spectrum is known."""

from functools import lru_cache

import numpy as np


@lru_cache(16)  # a wide one takes far longer than the fit that it is made for
def rotation(rows, columns, seed=0):
    """A matrix with orthonormal columns."""
    axes = np.linalg.qr(np.random.default_rng(seed).normal(size=(rows, columns)))[0]
    axes.flags.writeable = False  # tests share it
    return axes


def spread(n, d, deviations, *, mean=0.0, seed=0):
    """Gaussian rows with these standard deviations along random axes."""
    scores = np.random.default_rng(seed).normal(size=(n, len(deviations)))
    return scores * deviations @ rotation(d, len(deviations), seed + 1).T + mean


def decaying(n, d, *, mean=5.0, seed=0):
    """Variances 1, 1/2, 1/3, ..."""
    return spread(n, d, np.arange(1, d + 1) ** -0.5, mean=mean, seed=seed)


def like_activations(n, d, seed=0):
    """Float32 rows with about the covariance of a language model's last layer.

    Variances fall as 1/i, and then steeply over the last fourteenth. A layer norm
    leaves a null, and its gains make a few columns a hundred times as loud.
    """
    rng, places = np.random.default_rng(seed), np.arange(1, d + 1)
    drop = 10 ** -(2 * np.clip(14 * places / d - 13, 0, 1) ** 3)
    X = rng.standard_normal((n, d), "f4") * (drop * places**-0.5).astype("f4")
    X = X @ rotation(d, d, seed + 1).T.astype("f4")
    X -= X.mean(axis=1, keepdims=True)
    X /= X.std(axis=1, keepdims=True)
    gains = rng.uniform(0.2, 0.6, d) * np.where(places % 150 == 7, 100, 1)
    return X * gains.astype("f4") + (gains * rng.normal(size=d)).astype("f4")


def exact(n, d, deviations, seed=0):
    """Rows whose sample deviations are exactly these, so that ties are exact."""
    draws = np.random.default_rng(seed).normal(size=(n, len(deviations)))
    scores = np.linalg.qr(draws - draws.mean(axis=0))[0] * np.sqrt(n - 1)
    return scores * deviations @ rotation(d, len(deviations), seed + 1).T


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def planted(n, d, rank, noise_deviation, seed=0):
    """Gaussian scores times a Gaussian matrix, plus Gaussian noise."""
    draw = np.random.default_rng(seed).standard_normal
    return draw((n, rank)) @ draw((rank, d)) + noise_deviation * draw((n, d))


def with_holes(X, share, seed=0):
    return np.where(np.random.default_rng(seed + 99).random(X.shape) < share, np.nan, X)
