"""Step 3 by block Lanczos iteration, for a few leading pairs. Residuals stop it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from .._platform.backend import backend_of, namespace
from .._platform.host import gaussian
from .._platform.stages import stage
from .._platform.standard import Array
from .._platform.tracing import Tally, counted, tally, value
from .arithmetic import divide, root, sum_across, sum_down
from .operators import Operator, Product, highest_stored_rounding
from .orthonormal import orthonormal_beyond
from .pairs import Found, Pairs, Tail, eigh
from .precision import Precision
from .standardise import Standardised

FIRST_CHECK, MOST_UNCHECKED = 3, 8  # steps
STALLED_STEPS = 40  # without a new best residual, which is then only rounding
GAP_SHARE = 0.05  # a residual under this much of the gap rules out a plateau
MOST_BLOCKS = 16  # in the basis; it then restarts from its best vectors


class Search(NamedTuple):
    """What to look for, and at what cost."""

    k: int
    block: int
    most_steps: int
    tol: float
    seed: int
    least: float = 0.0  # pairs below this share of the first are left unconverged


class Subspace(NamedTuple):
    basis: Array  # orthonormal rows
    image: Array  # basis @ matrix
    projected: Array  # image @ basis.mT

    @stage
    def extended(self, block: Array, image: Array) -> Subspace:
        xp, known = namespace(block), self.basis.shape[0]
        basis = xp.concat([self.basis, block], axis=0)
        border = image @ basis.mT
        projected = xp.concat([self.projected, border[:, :known].mT], axis=1)
        projected = xp.concat([projected, border], axis=0)
        return Subspace(basis, xp.concat([self.image, image], axis=0), projected)

    @stage
    def restricted(self, ritz: Pairs) -> Subspace:
        values, mix = ritz
        projected = values * backend_of(mix).identity(mix.shape[0])
        return Subspace(mix @ self.basis, mix @ self.image, projected)


def by_krylov(search: Search, operator: Operator) -> Found:
    trace = sum_across(operator.diagonal())
    found = lanczos(search, operator, trace)
    sound = found.converged and _stands_clear(search.k, operator, found.pairs, trace)
    return found._replace(converged=sound)


def lanczos(search: Search, operator: Product, trace: Array) -> Found:
    """A block of pairs, of which k are held to the accuracy. It may give up."""
    size, order, backend = search.block, operator.order, backend_of(trace)
    most_rows = min(MOST_BLOCKS * size, order - size)
    precision = operator.precision
    precision = replace(precision, relative=max(precision.relative, search.tol))
    empty = backend.full((0, order), 0.0)
    space = Subspace(empty, empty, backend.full((0, 0), 0.0))
    image = gaussian(backend, (size, order), search.seed)
    others = None  # of the spectrum, which can be read only before the first restart
    progress: list[tuple[int, float]] = []
    step, ahead = 0, FIRST_CHECK
    with operator.iterating(size):
        while ahead:
            for _ in range(ahead):
                block = orthonormal_beyond(space.basis, image)
                if space.basis.shape[0] + size > most_rows:
                    ritz = eigh(space.projected)
                    others = others or _other_eigenvalues(ritz, size, order)
                    space = space.restricted(ritz.leading(max(size, most_rows // 3)))
                image = operator.times(block)
                space = space.extended(block, image)
            step += ahead
            ritz, pairs, excess = _rayleigh_ritz(space, trace, search, precision)
            progress.append((step, value(excess, math.inf)))
            ahead = _steps_to_next_check(progress, search.most_steps)

    beyond = _tail(*others or _other_eigenvalues(ritz, size, order), pairs, trace)
    return Found(pairs, "krylov", beyond, converged=progress[-1][1] <= 1)


@stage
def _rayleigh_ritz(
    space: Subspace, trace: Array, search: Search, precision: Precision
) -> tuple[Pairs, Pairs, Array]:
    """The Ritz pairs, a block of them in full, and the worst residual's excess."""
    xp, ritz, k = namespace(trace), eigh(space.projected), max(search.k, 1)
    values, mix = ritz.leading(search.block)
    pairs = Pairs(values, mix @ space.basis)
    values, vectors = pairs.leading(k)
    residual = xp.sqrt(sum_across((mix[:k, :] @ space.image - values * vectors) ** 2))
    deviations = root(values)
    allowed = precision.relative * values
    allowed = allowed + precision.absolute * deviations * deviations[:1, :]
    # Each value is short by about residual² / value, which ends up in the tail.
    tail = xp.maximum(trace - sum_down(values), search.least * trace)
    allowed = xp.minimum(allowed, deviations * root(precision.relative * tail / k))
    # A plateau that is wider than the block can hide a larger value just above it.
    # That shows in the residual only through its weight in the random start.
    gap = values - pairs.values[-1:, :]
    weight = math.sqrt(search.block / vectors.shape[-1]) / 2
    allowed = xp.minimum(allowed, xp.maximum(GAP_SHARE * gap, weight * allowed))
    excess = xp.where(allowed > 0, residual / allowed, math.inf)
    if search.least:
        excess = xp.where(values > search.least * values[:1, :], excess, 0.0)
    return ritz, pairs, xp.max(excess)


def _steps_to_next_check(progress: list[tuple[int, float]], most_steps: int) -> int:
    """0 once the residuals have converged, or would take too long to."""
    step, excess = progress[-1]
    best_step = min(progress, key=lambda check: check[1])[0]
    if not 1 < excess < math.inf or step > best_step + STALLED_STEPS:
        return 0
    remaining = 1.0
    if len(progress) > 1:  # A low estimate, as convergence speeds up as it goes.
        earlier_step, earlier = progress[-2]
        rate = math.log(earlier / excess) / (step - earlier_step)
        remaining = max(0.75 * math.log(excess) / max(rate, 0.05), 1)
    return 0 if step + remaining > most_steps else min(int(remaining), MOST_UNCHECKED)


@stage
def _other_eigenvalues(ritz: Pairs, size: int, order: int) -> tuple[Array, Array]:
    """The Ritz values, and how many eigenvalues beyond the first block each stands for.

    The basis starts with random vectors, so their weight on each Ritz vector is an
    estimate of that number (Lanczos quadrature).
    """
    xp, counts = (
        namespace(ritz.values),
        sum_across(ritz.vectors[:, :size] ** 2) * (order / size),
    )
    beyond = xp.clip(xp.cumulative_sum(counts, axis=0) - size, min=0.0)
    return xp.clip(ritz.values, min=0.0), xp.minimum(counts, beyond)


@stage
def _tail(values: Array, counts: Array, pairs: Pairs, trace: Array) -> Tail:
    """Tilt the counts until they give the right number of values, and the right sum."""
    xp, (size, order) = namespace(trace), pairs.vectors.shape
    total, shares = (
        xp.clip(trace - sum_down(pairs.values), min=0.0),
        divide(counts, sum_down(counts)),
    )
    values = xp.minimum(values, xp.clip(pairs.values[-1:, :], min=0.0))
    offsets = values - sum_down(shares * values)
    shift = total / (order - size) - sum_down(shares * values)
    tilt = divide(shift * offsets, sum_down(shares * offsets**2))
    counts = shares * xp.clip(1 + tilt, min=0.1)
    return Tail(values, counts * divide(total, sum_down(counts * values)), total)


def _stands_clear(k: int, operator: Operator, pairs: Pairs, trace: Array) -> bool:
    """Whether no kept pair is null, and the tail, a difference, has kept its digits."""
    facts = (k, pairs, trace, operator.data, operator.precision)
    if counted(_clear_of(None, *facts), hidden=0):
        return True
    along = operator.rounding(pairs.leading(max(k, 1)).vectors)
    return counted(_clear_of(along, *facts), hidden=0) == 1


@stage
def _clear_of(
    along: Array | None,
    k: int,
    pairs: Pairs,
    trace: Array,
    data: Standardised,
    precision: Precision,
) -> Tally:
    """Of the rounding along each kept vector, or else of a bound on all rounding."""
    backend, (values, vectors) = backend_of(trace), pairs.leading(max(k, 1))
    xp, epsilon = backend.xp, backend.epsilon(backend.wide)
    tail, error = trace - sum_down(values[:k, :]), 8 * epsilon * trace
    others = (data.moments.width - k) * values[:1, :]
    least = xp.minimum(
        error / precision.relative, (error / precision.absolute / 2) ** 2 / others
    )
    rounding = sum_across(data.rounding**2)
    if along is None:
        along = highest_stored_rounding(data)
    else:
        rounding = xp.clip(rounding - sum_down(along[:k, :]), min=0.0)
    real = values > along + precision.floor * values[:1, :]
    overlaps = vectors @ vectors.mT - backend.identity(max(k, 1))
    return tally(real & (xp.abs(overlaps) < 256 * epsilon) & (tail > least + rounding))
