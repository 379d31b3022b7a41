"""The criteria of simple structure. Each gives the matrix that the loadings are multiplied by."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

PROMAX_POWER = 4
# A search stops when a step improves its criterion by less than this share.
SETTLED, MAX_STEPS = 1e-13, 10_000
# Where a step that overshoots gains under a quarter of what it could, it leaves 87% of the angle.
STALLED = 4.0
# If a mix of the rotated scores has less variance than this, float32 cannot tell them apart.
LEAST_EIGENVALUE = 1e-6


def varimax(loadings: Matrix) -> Matrix:
    """Maximise the variance of each column's squared loadings (Kaiser, 1958).

    A step takes the orthogonal polar factor of the criterion's gradient. That can stall at a saddle
    point, or jump to and fro across the peak, and then one plane is rotated instead.
    """
    rotation = np.eye(loadings.shape[1])
    best = _criterion(loadings)
    for _ in range(MAX_STEPS):
        turned = loadings @ rotation
        gradient = loadings.T @ (turned**3 - turned * np.mean(turned**2, axis=0))
        left, _, right = np.linalg.svd(gradient)
        steps = [left @ right, rotation @ _best_plane_rotation(turned)]
        gains = [_criterion(loadings @ step) - best for step in steps]
        if max(gains) <= SETTLED * np.mean(turned**4):
            return rotation
        chosen = int(gains[1] > STALLED * gains[0])
        rotation, best = steps[chosen], best + gains[chosen]
    raise _unsettled("varimax")


def _unsettled(method: str) -> ValueError:
    return ValueError(f"{method} did not settle in {MAX_STEPS:,} steps. Keep fewer components.")


def _criterion(loadings: Matrix) -> float:
    return float(np.var(loadings**2, axis=0).sum())


def _best_plane_rotation(loadings: Matrix) -> Matrix:
    """Rotate the pair of columns that gains most, by Kaiser's closed form."""
    (d, k), squares = loadings.shape, loadings**2
    fourths, skew = squares.T @ squares, (squares * loadings).T @ loadings
    sums, products = squares.sum(axis=0), 2 * loadings.T @ loadings
    differences, own = sums[:, None] - sums, np.diag(fourths)
    sine = 4 * (skew - skew.T) - 2 * differences * products / d
    cosine = own[:, None] + own - 6 * fourths - (differences**2 - products**2) / d
    gains = np.triu(np.hypot(sine, cosine) - cosine, 1)
    i, j = np.unravel_index(gains.argmax(), gains.shape)
    angle = np.arctan2(sine[i, j], cosine[i, j]) / 4 * (i != j)
    turn = np.eye(k)
    turn[j, i], turn[i, j] = np.sin(angle), -np.sin(angle)
    turn[i, i] = turn[j, j] = np.cos(angle)
    return turn


def promax(loadings: Matrix) -> Matrix:
    """Regress on sharpened loadings (Hendrickson and White), and rescale."""
    target = loadings * abs(loadings) ** (PROMAX_POWER - 1)
    mix = np.linalg.lstsq(loadings, target / abs(target).max(axis=0))[0]
    return np.asarray(mix * np.linalg.norm(np.linalg.pinv(mix), axis=1))


def oblimin(loadings: Matrix) -> Matrix:
    """Minimise the products of squared loadings across columns (Jennrich and Sampson, 1966).

    A step adds a little of each score to each other, and rescales them to variance 1. Each such
    amount is its gradient over its own curvature, so that small columns move as fast as large ones.
    """
    rotation = identity = np.eye(loadings.shape[1])
    for _ in range(MAX_STEPS):
        turned, correlations = loadings @ rotation, correlations_after(rotation)
        squares = turned**2
        others = squares @ (1 - identity)
        moments, curvatures = (turned * others).T @ turned, others.T @ squares
        gradient = (correlations * np.diag(moments) - moments) * (1 - identity)
        curvatures += np.diag(moments)
        step = -gradient / np.where(curvatures > 0, curvatures, 1)
        # These are the criterion, and how far the whole step would lower it if it were linear.
        best, gain = np.trace(moments), -4 * np.vdot(gradient, step)
        while gain > SETTLED * best and abs(step).max() > SETTLED:
            mix = identity + step
            lengths = np.sqrt(np.diag(mix.T @ correlations @ mix))
            trial = rotation @ np.linalg.inv(mix / lengths).T
            squares = (loadings @ trial) ** 2
            if np.vdot(squares, squares @ (1 - identity)) < best - gain / 4:
                break
            step, gain = step / 2, gain / 2
        else:
            return rotation
        rotation = trial
    raise _unsettled("oblimin")


def correlations_after(rotation: Matrix) -> Matrix:
    """Return the correlations of the rotated scores, and raise if those depend on one another."""
    mixes = np.linalg.pinv(rotation)
    mixes /= np.linalg.norm(mixes, axis=1, keepdims=True)
    if not np.linalg.svd(mixes, compute_uv=False)[-1] ** 2 > LEAST_EIGENVALUE:
        raise ValueError(
            "Some of the rotated components coincide, as they can where a few features hold nearly "
            'all the variance. Pass normalize=True or "varimax", or fit with scale=True.'
        )
    return np.asarray(np.clip(mixes @ mixes.T, -1, 1))
