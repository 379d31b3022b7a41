"""Real activations on each kind of device, against a float64 SVD."""

import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from anypca import PCA
from conformance.library import Library
from conformance.oracle import SVD, bounds_for

from .. import emulated_cupy
from . import data
from .workloads import Budget

K = 16
ROWS, BATCH = 20_000, 4000  # The imitations of a GPU's arithmetic are slow.
STAND_INS = {
    "a consumer card": {"name": "cuda:0"},
    "a consumer card under TF32": {"name": "cuda:0", "tf32": "hidden"},
    "a data-centre card": {"name": "cuda:0", "card": "data-centre"},
    "MPS": {"name": "mps"},
}


def share_of_the_bound(lib, rows):
    """The largest error in σ or in the noise, as a percentage of the promised.

    It is over a fit and a stream, each of all components and by a search for K of them.
    """
    variances, worst = SVD(rows).variances, 0.0
    relative, absolute = bounds_for(rows.dtype, lib.has_float64).deviation
    for k, solver in [(None, "auto"), (K, "krylov")]:
        batches = map(lib.array, np.split(rows, len(rows) // BATCH))
        fit = PCA(k, svd_solver=solver).fit(lib.array(rows))
        for pca in (fit, PCA(k, svd_solver=solver).fit_batches(batches)):
            found, expected = lib.host(pca.explained_variance_), variances[:k]
            if k:
                assert pca.solver_ == "krylov"
                found = np.r_[found, lib.host(pca.noise_variance_)]
                expected = np.r_[expected, variances[k:].mean()]
            found, expected = np.sqrt(found, dtype=float), np.sqrt(expected)
            allowed = relative * expected + absolute * expected[0]
            worst = max(worst, np.max(abs(found - expected) / allowed))
    return 100 * worst


def real_activations():
    import torch

    from conformance.stand_in import StandIn

    def budget(place, share):
        name = f"distilgpt2, {ROWS:,}×768, fitted and streamed on {place}"
        return Budget(name, share, 100, "% of the error allowed", for_developers=True)

    rows, places = data.activations(ROWS), {"numpy": ("numpy", None, nullcontext())}
    places["JAX"] = ("jax", None, nullcontext())
    if torch.cuda.is_available():
        places[torch.cuda.get_device_name()] = ("torch", "cuda", nullcontext())
    for name, kind in STAND_INS.items():
        places[f"the stand-in for {name}"] = ("torch", kind["name"], StandIn(**kind))
    for place, (library, device, context) in places.items():
        with context:
            share = share_of_the_bound(Library(library, device), rows)
        yield budget(place, share)

    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "rows.npy", rows)
        cards = [] if emulated_cupy.why_unavailable() else ["consumer", "data-centre"]
        for device, card in enumerate(cards):
            command = [sys.executable, "-c", ON_THE_EMULATOR, path, str(device)]
            share = float(subprocess.check_output(command))
            yield budget(f"emulated CuPy's {card} card", share)


ON_THE_EMULATOR = """
from tests import emulated_cupy
emulated_cupy.start()

import sys, numpy
from conformance.library import Library
from tests.benchmarks.activations import share_of_the_bound

print(share_of_the_bound(Library("cupy", sys.argv[2]), numpy.load(sys.argv[1])))
"""
