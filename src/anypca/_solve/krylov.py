"""Step 3 by block Lanczos iteration, for a few leading pairs. Residuals stop it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from .._platform.backend import backend_of, namespace
from .._platform.buffers import GrowingRows
from .._platform.host import gaussian, random_basis, values
from .._platform.stages import stage
from .._platform.standard import Array
from .._platform.tracing import Tally, counted, surely, tally
from .arithmetic import divide, max_down, root, sum_across, sum_down
from .operators import Operator, Product, highest_stored_rounding
from .orthonormal import orthonormal_beyond, svqb
from .pairs import Found, Pairs, Tail, eigh
from .precision import Precision
from .standardise import Standardised

FIRST_CHECK, MOST_UNCHECKED = 3, 8  # steps
STALLED_STEPS = 40  # without a new best residual, which is then only rounding
GAP_SHARE = 0.05  # a residual under this much of the gap rules out a plateau

# The basis restarts from its best vectors when it has this many blocks, or this many
# vectors for each pair, if that is more.
MOST_BLOCKS, MOST_PER_PAIR = 16, 7

# Values that lie within this many allowed residuals of each other can pass for one.
CLUSTER_WIDTH = 10.0

# Orthonormalising divides a block's rounding along the basis by the root of this.
LEAST_INDEPENDENCE = 1e-3

# A hidden vector must have grown to this many times all the rest.
LEAST_GAIN = 10.0

# Float32 sums may take this share of the allowed residuals, on so many random mixes.
NOISE_SHARE, NOISE_PROBES = 0.4, 4


class Search(NamedTuple):
    """What to look for, and at what cost."""

    k: int
    pairs: int  # to return, of which k are held to the accuracy
    block: int  # vectors in each product
    most_steps: int
    tol: float
    seed: int
    least: float = 0.0  # pairs below this share of the first are left unconverged
    measures_noise: bool = False  # for products whose rounding has no model


class Subspace:
    """Orthonormal rows Q, of which all but the last block have been multiplied.

    The products are not kept, since they equal `coefficients @ Q`.
    """

    def __init__(
        self, random: Array, probes: Array, guesses: Array | None, most_rows: int
    ) -> None:
        """`random` is orthonormal, and `probes @ random` holds normal deviates."""
        xp, start = namespace(random), random
        if guesses is not None:
            start = xp.concat([random, orthonormal_beyond(random, guesses)], axis=0)
        self.block, self.probes = start.shape[0], probes
        self.rows = GrowingRows(start, most_rows + self.block)
        self.coupled = self.block  # the last rows, along which the next image is large
        self.last = self.rows.array
        self.coefficients = backend_of(start).full((0, self.block), 0.0)

    def extend(self, operator: Product) -> None:
        basis = self.rows.array
        image = operator.times(self.last)
        coefficients, rest, new, is_orthogonal = _next_block(
            self.coefficients, image, basis, self.coupled
        )
        if not surely(is_orthogonal):
            new = orthonormal_beyond(basis, new)
            coefficients = _with_last_block(coefficients, rest, new)
        self.rows.append(new)
        self.coefficients, self.last = coefficients, new
        self.coupled = 2 * self.block

    def ritz(self) -> Pairs:
        return _ritz(self.coefficients)

    def restart(self, ritz: Pairs) -> None:
        """Keep only these Ritz vectors, and the block that is next."""
        (values, mix), basis, xp = ritz, self.rows.array, namespace(ritz.values)
        kept = xp.concat(
            [mix @ basis[: -self.block, :], basis[-self.block :, :]], axis=0
        )
        self.rows.replace(kept)
        self.coupled = kept.shape[0]
        within = values * backend_of(mix).identity(mix.shape[0])
        self.coefficients = xp.concat(
            [within, mix @ self.coefficients[:, -self.block :]], axis=1
        )


@stage
def _next_block(
    coefficients: Array, image: Array, basis: Array, coupled: int
) -> tuple[Array, ...]:
    """New coefficients, the image's rest, rows that span it, and whether they will do.

    But for rounding, the image lies along only the last rows (the Lanczos recurrence).
    With those taken out first, one projection on the whole basis is usually enough.
    """
    xp, recent, older = namespace(image), basis[-coupled:, :], basis.shape[0] - coupled
    large = image @ recent.mT
    image = image - large @ recent
    small = image @ basis.mT
    rest = image - small @ basis
    along = xp.concat([small[:, :older], small[:, older:] + large], axis=1)
    new, independence, lengths = svqb(rest)
    kept = xp.min(divide(lengths.mT, root(sum_across(image * image))))
    new, rows = svqb(new)[0], xp.concat([coefficients, along], axis=0)
    coefficients = _with_last_block(rows, rest, new)
    return coefficients, rest, new, independence * kept**2 > LEAST_INDEPENDENCE


@stage
def _with_last_block(coefficients: Array, rest: Array, new: Array) -> Array:
    """Set the columns for the new rows, along which only the last image has a part."""
    backend, m, block = backend_of(rest), coefficients.shape[0], new.shape[0]
    border = [backend.full((m - block, block), 0.0), rest @ new.mT]
    return backend.xp.concat(
        [coefficients[:, :m], backend.xp.concat(border, axis=0)], axis=1
    )


@stage
def _ritz(coefficients: Array) -> Pairs:
    square = coefficients[:, : coefficients.shape[0]]
    return eigh((square + square.mT) / 2)


def by_krylov(search: Search, operator: Operator, start: Array | None = None) -> Found:
    trace = sum_across(operator.diagonal())
    found = lanczos(search, operator, trace, start)
    sound = found.converged and _stands_clear(search.k, operator, found.pairs, trace)
    return found._replace(converged=sound)


def lanczos(
    search: Search, operator: Product, trace: Array, start: Array | None = None
) -> Found:
    """It may give up. Any `start` takes the place of some of the random vectors."""
    block, count, order = search.block, search.pairs, operator.order
    most_rows = min(max(MOST_BLOCKS * block, MOST_PER_PAIR * count), order - block)
    relative = max(operator.precision.relative, search.tol)
    precision = replace(operator.precision, relative=relative)
    others = None  # of the spectrum, which can be read only before the first restart
    progress: list[tuple[int, float]] = []
    step, ahead = 0, FIRST_CHECK * math.ceil(count / block)
    random = block if start is None else block - start.shape[0]
    with operator.iterating(block):
        basis = random_basis(backend_of(trace), (random, order), search.seed)
        space = Subspace(*basis, start, most_rows)
        while ahead:
            for _ in range(ahead):
                if space.coefficients.shape[0] + block > most_rows:
                    ritz = space.ritz()
                    others = others or _other_eigenvalues(ritz, space.probes, count)
                    space.restart(ritz.leading(max(count, most_rows // 3)))
                space.extend(operator)
            step += ahead
            ritz = space.ritz()
            allowed, checks = _check(
                space.coefficients, ritz, trace, order, search, precision
            )
            excess, repeated = values(checks) or (math.inf, False)
            if (
                random < block
                and excess <= 1
                and not surely(
                    _hides_nothing(space.coefficients, ritz, search, random / order)
                )
            ):
                excess = 2.0  # which asks for one more step
            progress.append((step, excess))
            ahead = _steps_to_next_check(progress, search)

        converged = excess <= 1
        if converged and search.measures_noise:
            converged = _noise_is_small(space, ritz, allowed, operator, search)
    if converged and repeated:  # There may be more copies than the block could find.
        del space
        return lanczos(search._replace(block=count), operator, trace)
    pairs = _in_full(ritz.leading(count), space.rows.array)
    beyond = _tail(
        *others or _other_eigenvalues(ritz, space.probes, count), pairs, trace
    )
    return Found(pairs, "krylov", beyond, converged)


@stage
def _in_full(ritz: Pairs, basis: Array) -> Pairs:
    return Pairs(ritz.values, ritz.vectors @ basis[: ritz.vectors.shape[-1], :])


@stage
def _check(
    coefficients: Array,
    ritz: Pairs,
    trace: Array,
    order: int,
    search: Search,
    precision: Precision,
) -> tuple[Array, Array]:
    """The promised residuals, the worst excess, and whether a value fills a block."""
    xp, k, block = namespace(trace), max(search.k, 1), search.block
    values, mix = ritz.leading(k)
    residual = _residuals(coefficients, Pairs(values, mix))
    deviations = root(values)
    promised = (
        precision.relative * values
        + precision.absolute * deviations * deviations[:1, :]
    )
    # Each value is short by about residual² / value, which ends up in the tail.
    tail = xp.maximum(trace - sum_down(values), search.least * trace)
    allowed = xp.minimum(promised, deviations * root(precision.relative * tail / k))
    # A plateau that is wider than the block can hide a larger value just above it.
    # That shows in the residual only through its weight in the random start.
    gap = values - ritz.values[search.pairs - 1 : search.pairs, :]
    weight = math.sqrt(block / order) / 2
    allowed = xp.minimum(allowed, xp.maximum(GAP_SHARE * gap, weight * allowed))
    excess = xp.where(allowed > 0, residual / allowed, math.inf)
    wanted = values > search.least * values[:1, :]
    excess = max_down(xp.where(wanted, excess, 0.0) if search.least else excess)

    repeated = xp.zeros_like(excess)
    if block < k:
        first = slice(k - block + 1)
        close = (
            values[first, :] - values[block - 1 :, :]
            < CLUSTER_WIDTH * promised[first, :]
        )
        repeated = max_down(xp.astype(close & wanted[first, :], excess.dtype))
    return promised, xp.concat([excess, repeated], axis=1)


def _residuals(coefficients: Array, ritz: Pairs) -> Array:
    (values, mix), image = ritz, ritz.vectors @ coefficients
    within, beyond = image[:, : mix.shape[-1]], image[:, mix.shape[-1] :]
    return root(sum_across((within - values * mix) ** 2) + sum_across(beyond**2))


def _hides_nothing(
    coefficients: Array, ritz: Pairs, search: Search, share: float
) -> Array:
    """Whether a larger value that the guesses missed would have shown by now.

    It has this `share` of the random vectors' squares. The steps have raised that by a
    Chebyshev polynomial (Kaniel and Paige), and its Ritz value may still be the next.
    """
    k, values, steps = search.k, ritz.values, coefficients.shape[0] // search.block
    last, first_other = values[k - 1 : k, :], values[k : k + 1, :]
    x = 2 * last / values[search.pairs - 1 : search.pairs, :] - 1
    gain = (x + root(x * x - 1)) ** (steps - 1) / 2
    residual = _residuals(coefficients, ritz.leading(k + 1))[k:, :]
    shown: Array = gain * math.sqrt(share) > LEAST_GAIN
    return shown & (first_other + residual < last)


def _noise_is_small(
    space: Subspace, ritz: Pairs, allowed: Array, operator: Product, search: Search
) -> bool:
    """Repeat the products in float64, on random mixes of the converged vectors.

    Each mix has about the sum of their squared errors, in units of what is allowed.
    """
    backend, k, basis = backend_of(allowed), allowed.shape[0], space.rows.array
    draws = gaussian(backend, (NOISE_PROBES, k), search.seed + 1) / allowed.mT
    mix = draws @ ritz.vectors[:k, :]
    exact = operator.projected(mix @ basis[: -search.block, :])[0]
    squares = sum_down(sum_across((exact - mix @ space.coefficients @ basis) ** 2))
    return surely(squares < NOISE_PROBES * NOISE_SHARE**2)


def _steps_to_next_check(progress: list[tuple[int, float]], search: Search) -> int:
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
    ahead = min(int(remaining), MOST_UNCHECKED)
    # A narrow block makes little progress until the basis holds all the pairs.
    if search.block < search.pairs and step < search.most_steps / 2:
        return ahead
    return 0 if step + remaining > search.most_steps else ahead


@stage
def _other_eigenvalues(ritz: Pairs, probes: Array, pairs: int) -> tuple[Array, Array]:
    """The Ritz values, and how many eigenvalues beyond the pairs each stands for.

    The basis starts with random vectors, so their weight on each Ritz vector is an
    estimate of that number (Lanczos quadrature).
    """
    xp, random = namespace(ritz.values), probes.shape[0]
    counts = sum_across((ritz.vectors[:, :random] @ probes.mT) ** 2) / random
    beyond = xp.clip(xp.cumulative_sum(counts, axis=0) - pairs, min=0.0)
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
