"""What an ordinary fit costs beyond its arithmetic, in counts."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from anypca import PCA
from conformance import datasets

from .test_precision import counted

DIGITS_LIKE = datasets.decaying(1797, 64).astype(np.float32)


@pytest.mark.parametrize(
    ("pca", "most"),
    [(PCA(10), 40), (PCA(10, scale=True, whiten=True), 50), (PCA(0.9), 50)],
    ids=repr,
)
def test_an_ordinary_fit_takes_few_launches(pca, most):
    with counted(DIGITS_LIKE, card="data-centre") as (X, work):
        pca.fit(X)
    assert work.launches <= most


@pytest.mark.parametrize("trouble", ["a null", "a weak component"])
def test_a_guard_that_fails_hands_its_products_on(trouble):
    last = DIGITS_LIKE[:, :1] + (trouble != "a null") * 3e-6 * datasets.noise(1797, 1)
    with counted(np.c_[DIGITS_LIKE, last], card="data-centre") as (X, work):
        PCA().fit(X)
    assert work.flops.total() < 1.5 * 2 * 1797 * 65**2


@pytest.mark.parametrize(
    ("d", "share"), [(768, 0.7), pytest.param(2048, 0.65, marks=pytest.mark.slow)]
)
def test_a_gpu_multiplies_little_more_than_half_of_a_symmetric_product(d, share):
    rows = np.zeros((2**25 // d * 2, d), np.float32)
    with counted(rows, card="data-centre") as (X, work):
        assert PCA().partial_fit(X).n_samples_ == len(rows)
    assert work.flops.total() < share * 2 * rows.size * d


def test_a_pickle_from_a_gpu_holds_each_array_once():
    X = datasets.decaying(700, 600).astype(np.float32)
    with counted(X, card="data-centre") as (on_gpu, _):
        assert len(pickle.dumps(PCA(2).fit(on_gpu))) < 2 * len(pickle.dumps(PCA(2).fit(X)))


COUNT_CALLS = """
import sys
import numpy as np
from anypca import PCA

def note(frame, event, _):
    if event == "call" and frame.f_globals["__name__"].startswith("anypca"):
        called.append(frame.f_code)

X, called = np.random.default_rng(0).normal(size=(150, 4)), []
PCA(2).fit(X).transform(X)
sys.setprofile(note)
PCA(2).fit(X).transform(X)
print(len(called), len(set(called)))
"""


def test_a_small_fit_and_its_scores_take_few_calls():
    calls, functions = map(
        int, subprocess.check_output([sys.executable, "-c", COUNT_CALLS]).split()
    )
    assert calls <= 280
    assert functions <= 140
