"""The short way for ordinary data and the general one agree, on both sides of each guard.

Weights of 1 change no answer, and send a fit the general way.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anypca import PCA

from . import datasets
from .oracle import assert_accurate, assert_close, bounds_for

N, D = 60, 8


def near_a_guard(guard, position, dtype, seed):
    """Data that is ordinary at a position of 0, and past this guard at 1."""
    X, rng = datasets.decaying(N, D, mean=1, seed=seed), np.random.default_rng(seed)
    epsilon = float(np.finfo(dtype).eps)
    largest = 1e160 if dtype == np.float64 else 1e30
    if guard in ("huge units", "tiny units"):
        return X * (largest ** (0.7 + 0.3 * position)) ** (1 if guard == "huge units" else -1)
    if guard == "a misleading sample":
        return X + 8 * position * (np.arange(N) % 3 == 0)[:, None]
    if guard == "a weak component":
        return datasets.spread(
            N, D, np.geomspace(1, epsilon ** (0.1 + 0.7 * position), D), seed=seed
        )
    if guard == "a faint tail":
        return datasets.planted(N, D, 3, epsilon ** (0.1 + 0.9 * position), seed)
    if guard == "a large mean":
        return X + epsilon ** -(0.4 + 0.45 * position)
    X[:, rng.integers(D)] = 1 + epsilon ** (0.5 + position) * rng.normal(size=N)
    return X


GUARDS = ["huge units", "tiny units", "a misleading sample", "a weak component", "a faint tail"]
GUARDS += ["a large mean", "a nearly constant column"]


@pytest.mark.parametrize("guard", GUARDS)
@settings(max_examples=25)
@given(
    position=st.floats(0, 1),
    seed=st.integers(0, 2**16),
    k=st.sampled_from([3, None, 0.9]),
    options=st.sampled_from([{}, {"scale": True}, {"center": False}]),
)
def test_both_ways_give_the_same_answers(lib, dtype, guard, position, seed, k, options):
    X = near_a_guard(guard, position, dtype, seed).astype(dtype)
    short = PCA(k, **options).fit(lib.array(X))
    general = PCA(k, **options).fit(lib.array(X), sample_weight=np.ones(N))
    assert_accurate(short, X, lib=lib)
    relative, absolute = bounds_for(dtype, lib.has_float64).deviation
    found, expected = (lib.host(x.singular_values_) for x in (short, general))
    assert_close(found, expected, rtol=relative, atol=absolute * expected[0])
    assert np.array_equal(found == 0, expected == 0)
    assert (lib.host(short.noise_variance_) == 0) == (lib.host(general.noise_variance_) == 0)
    assert_close(lib.host(short.scale_), lib.host(general.scale_), rtol=relative)


@pytest.mark.parametrize("first", [1, -1])
def test_the_first_of_two_opposite_entries_is_positive(lib, dtype, first):
    column = datasets.noise(N, 1)
    X = np.c_[first * column, -first * column, datasets.noise(N, D - 2, seed=1) * 1e-9]
    leading = lib.host(PCA(1).fit(lib.array(X, dtype)).components_)[0, :2]
    assert_close(leading, [0.5**0.5, -(0.5**0.5)], rtol=1e-5)
