"""Each entry fits X and returns the kept variances."""

import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import sklearn
from array_api_compat import array_namespace
from sklearn.decomposition import PCA as SklearnPCA

from anypca import PCA
from anypca._platform.threads import allowed_threads, fold
from anypca._solve.size_limits import MAX_ORDER

OURS, REFERENCE, LIMIT, EIGH = "anypca", "scikit-learn", "bare product", "bare eigh"
MISSING, UNSUITED = "missing", "n/a"


def ours(X, k, solver="auto"):
    return PCA(k, svd_solver=solver).fit(X).explained_variance_


def scikit_learns(k, dispatch):
    # Under dispatch it would warn that it switches to QR.
    return SklearnPCA(k, random_state=0, power_iteration_normalizer="QR" if dispatch else "auto")


def scikit_learn(X, k, dispatch):
    with sklearn.config_context(array_api_dispatch=dispatch):
        return scikit_learns(k, dispatch).fit(X).explained_variance_


def intelex(X, k):
    from sklearnex.decomposition import PCA as IntelPCA

    with warnings.catch_warnings(action="ignore"):  # about its choice of solver
        return IntelPCA(k, random_state=0).fit(X).explained_variance_


def faiss_pca(X, k):
    import faiss

    pca = faiss.PCAMatrix(X.shape[1], k)
    pca.max_points_per_d = len(X)  # it would otherwise fit a sample
    pca.train(X)
    return faiss.vector_to_array(pca.eigenvalues)[:k] / (len(X) - 1)


def pca_lowrank(X, k):
    import torch

    torch.manual_seed(0)
    q = min(k + 10, *X.shape)  # as many extra vectors as scikit-learn takes
    return torch.pca_lowrank(torch.asarray(X), q=q)[1][:k] ** 2 / (len(X) - 1)


def bare_product(X):
    """XᵀX or XXᵀ, split by rows where numpy's BLAS would barely thread it."""
    tall, workers = X if X.shape[0] >= X.shape[1] else X.T, allowed_threads()
    if isinstance(X, np.ndarray) and tall.shape[1] < 256:
        fold(lambda part: part.T @ part, np.array_split(tall, workers), np.add, workers)
    else:
        tall.T @ tall


def bare_eigh(matrix):
    array_namespace(matrix).linalg.eigh(matrix)


def entries(case, X, place):
    """Calls by name, or the reason why a peer has none."""
    k, whole, on_numpy = case.k, isinstance(case.k, int), place.name == "numpy"

    def peer(module, function, suited):
        if find_spec(module) is None:
            return MISSING
        return partial(function, X, k) if suited else UNSUITED

    found = {
        OURS: partial(ours, X, k),
        REFERENCE: partial(scikit_learn, X, k, dispatch=not on_numpy),
    }
    if on_numpy:
        # intelex forms a d×d matrix whatever the shape, and faiss takes minutes to
        # solve a large one.
        found["intelex"] = peer("sklearnex", intelex, case.d <= 2 * case.n)
        suited = whole and case.dtype == "float32" and min(case.n, case.d) < 4096
        found["faiss"] = peer("faiss", faiss_pca, suited)
    if place.name != "cupy":
        found["pca_lowrank"] = peer("torch", pca_lowrank, whole and case.dtype != "uint8")
    xp = array_namespace(X)
    floats = X if case.dtype != "uint8" else xp.astype(X, xp.float32)
    found[LIMIT] = partial(bare_product, floats)
    if place.on_gpu:
        tall = xp.astype(X if case.n >= case.d else X.T, xp.float64)
        found[EIGH] = partial(bare_eigh, tall.T @ tall)
    return found


def routes(case, X):
    """Each route by name, where it applies and is not absurd."""
    orders = {"covariance_eigh": case.d, "gram_eigh": case.n}
    most = min(1.25 * min(case.n, case.d), MAX_ORDER)
    names = [name for name, order in orders.items() if order <= most]
    names += ["krylov"] * isinstance(case.k, int)
    return {name: partial(ours, X, case.k, name) for name in names}
