"""What an eigensolver is asked for, what it must return, and when a search may stop.

`eigh` gives the whole spectrum. A *search* gives the leading pairs, and with them a tail that
stands for all the others. It is a function of a `Search`, an operator and that operator's trace,
and returns None if it has nothing to show.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.buffers import add_to_diagonal
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..arithmetic import indicator
from ..precision import FLOAT32_EPSILON, Precision
from .eigenpairs import Eigenpairs
from .tail import Tail

# A residual below this share of the spectral gap rules out a hidden larger value.
GAP_SHARE = 0.05
# Ritz vectors that are further from orthonormal than this many ε are not trusted.
MAX_OVERLAP = 256


class Search(NamedTuple):
    """What to look for, and how much work to spend on it."""

    k: int
    # The search follows this many pairs, of which the first k are held to the accuracy.
    n_pairs: int
    block: int  # Each product takes this many vectors.
    max_steps: int
    tol: float
    seed: int
    # If this is not 0, k is a guess at the count whose variances exceed this share of the trace.
    share: float = 0.0
    # Pairs below this share of the largest eigenvalue need not converge.
    ignore_below: float = 0.0
    # The products' rounding is measured, since sparse sums have no bound on it.
    measures_rounding: bool = False
    least_residual: float = 0.0  # The products are known to err by this much.
    filters_in_float32: bool = False
    # With few rows, the outlier limits rest on small differences among the tail's variances.
    has_few_rows: bool = False
    first_check: int = 0
    steps_per_check: float = 0.0  # A check costs as much as so many steps.


@dataclass(frozen=True, slots=True)
class SolverResult:
    """A solver's name and eigenpairs, which together with the tail make up the whole spectrum."""

    pairs: Eigenpairs
    solver: str
    tail: Tail | None = None
    converged: bool = True
    kept: int = 0  # If a search was for a share, so many of its pairs make that up.
    is_refined: bool = False  # A search has measured its nulls and its tail on the data.
    values_read: Array | None = None  # A search may already have its values on the host.
    # From the products that it has taken, a search may know that with the sum of its k vectors.
    image: Array | None = None

    def __post_init__(self) -> None:
        count, order = self.pairs.vectors.shape[-2:]
        if self.tail is None and count != order:
            raise AssertionError(f"{self.solver} gave {count} of {order} eigenpairs, and no tail.")

    @property
    def is_whole(self) -> bool:
        return self.tail is None


def pair_count(k: int, oversamples: int) -> int:
    """Add the oversampling to k, and round to a multiple of 8, which is fastest."""
    return max(16, (k + max(oversamples, 4)) // 8 * 8, (k + 11) // 8 * 8)


def faintest_seen(precision: Precision) -> float:
    """Return the share of λ₁ below which a pair is no longer worth a search's products.

    In float32 their rounding hides it. In float64 it is most likely the rounding of float32 data,
    which is as flat as noise. Deflation can still find such pairs.
    """
    return FLOAT32_EPSILON if precision.in_float32 else 1e-11


def allowed_residuals(
    ritz_values: Array, trace: Array, order: int, search: Search, precision: Precision
) -> tuple[Array, Array]:
    """Return the ‖Cv - λv‖ that is promised for each of the k pairs, and that to stop at."""
    xp, k, rtol, tol = namespace(trace), max(search.k, 1), precision.rtol, search.tol
    values, last = ritz_values[..., :k, :], ritz_values[..., search.n_pairs - 1 : search.n_pairs, :]
    deviations = xp.sqrt(xp.clip(values, min=0.0))
    promised = rtol * values + precision.atol * deviations * deviations[..., :1, :]
    # Each Ritz value is too small by about residual² / gap, and the gap is taken to be about the
    # value. That error ends up in the noise variance, which has a promised accuracy too.
    # A fainter tail than the search can see is measured afterwards, on the data.
    least = max(search.ignore_below, faintest_seen(precision)) * trace
    tail = xp.maximum(trace - xp.sum(values, axis=-2, keepdims=True), least)
    for_tail = deviations * xp.sqrt(tail / k)
    limit = xp.minimum(promised, rtol**0.5 * for_tail)
    # A cluster of equal eigenvalues that is wider than the block can hide a larger one just above
    # it. That shows in the residual only in proportion to its weight in the random start, so
    # without a clear gap the limit is tightened by that weight.
    weight = math.sqrt(search.block / order) / 2
    limit = xp.minimum(limit, xp.maximum(GAP_SHARE * (values - last), weight * limit))
    if tol > rtol:
        limit = xp.maximum(limit, xp.minimum(tol * values, tol**0.5 * for_tail))
    return promised, xp.clip(limit, min=search.least_residual)


def are_unsettled(squared_residuals: Array, values: Array) -> Array:
    """Give 1 for each Ritz pair that still depends on the random start. `values` may go further."""
    gaps = values[..., : squared_residuals.shape[-2], :] - values[..., -1:, :]
    return indicator(squared_residuals > (GAP_SHARE * gaps) ** 2)


@jittable
def overlap_excess(vectors: Array, k: int) -> Array:
    """Return how many times the allowed error the k leading vectors are from orthonormal."""
    backend, leading = backend_of(vectors), vectors[..., : max(k, 1), :]
    errors = backend.xp.abs(add_to_diagonal(leading @ leading.mT, -1.0))
    allowed = MAX_OVERLAP * backend.epsilon(vectors.dtype)
    return backend.xp.max(errors, axis=(-2, -1), keepdims=True) / allowed
