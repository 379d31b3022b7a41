"""How many components to keep, by each rule that `n_components` can name."""

from __future__ import annotations

import math

from .._platform.backend import backend_of, namespace
from .._platform.host import host_float64, random_chi, random_normal
from .._platform.linalg import linalg
from .._platform.standard import Array
from .._platform.tracing import require_scalar
from .arithmetic import column_sums, indicator
from .moments.standardise import Standardised
from .settings import Settings

# Variances within this relative distance are tied. The same value serves every float
# type, so that all types keep the same number.
TIE = 1e-5

# Parallel analysis keeps what exceeds this percentile of its random draws.
PERCENTILE = 0.95

# Larger matrices vary less from draw to draw, so fewer draws do.
MIN_DRAWS, MAX_DRAWS, OPERATIONS = 20, 400, 1e10
VALUES_AT_ONCE = 2**21


def share_to_exceed(fraction: float) -> float:
    """Raise a fraction slightly, so that an equal sum never rounds above it."""
    return fraction + TIE * (1 - fraction)


def is_reported(variances: Array, settings: Settings) -> Array:
    """Flag the variances (..., m, 1) that are kept, or that a rule will examine."""
    backend, rule, m = backend_of(variances), settings.n_components, variances.shape[-2]
    if isinstance(rule, float):
        sums = backend.xp.cumulative_sum(variances, axis=-2, include_initial=True)
        return sums[..., :-1, :] <= share_to_exceed(rule) * sums[..., -1:, :]
    return backend.index_column(m) < (rule if isinstance(rule, int) else m)


def count_kept(variances: Array, data: Standardised, settings: Settings) -> int:
    """Apply `n_components` to the variances, which are sorted largest first."""
    if isinstance(rule := settings.n_components, int):
        return rule
    most = min(data.moments.weight_sums.most_rows, data.moments.width)
    if rule is None:
        return most

    def read(scalar: Array) -> int:
        return int(require_scalar(scalar, f"n_components={rule!r}"))

    xp = namespace(variances)
    if isinstance(rule, float):
        return min(read(xp.count_nonzero(is_reported(variances, settings))), most)

    variances = variances[:, 0]
    # Constant columns and the direction lost to centring say nothing about noise.
    rank, live = read(data.rank[0, 0]), read(xp.count_nonzero(variances))
    if rule == "mle" and (live < rank or rank < 2):
        return max(live, 1)  # Without any noise, the likelihood has no maximum.
    if rank == 0:
        return 0
    variances, sums = variances[:rank], data.moments.weight_sums
    n, d = float(sums.kish_size), read(xp.count_nonzero(data.factor))
    if rule == "mle":
        count = read(xp.argmax(_minka_evidence(variances / variances[0], n))) + 1
    elif rule == "parallel":
        count = _above_chance(variances, n, data, settings)
    else:
        deviations = xp.sqrt(variances)
        median = (deviations[(rank - 1) // 2] + deviations[rank // 2]) / 2
        threshold = _gavish_donoho_factor(min(n, d) / max(n, d)) * median
        count = read(xp.count_nonzero(deviations > threshold))
    share = float(sums.heaviest / sums.total)
    if share * n > 1 + TIE:  # The weights are unequal.
        count = min(count, read(_above_one_row(variances, d, share, count)))
    return max(count, int(rule == "mle"))


def _above_one_row(variances: Array, d: int, share: float, count: int) -> Array:
    """Find the last of `count` variances that one row with this share of the weight cannot explain.

    The rules take all rows to be alike. But the noise of a heavy row is a component by itself, with
    its share of a χ² of d degrees of freedom. That is taken three deviations above its mean.
    """
    backend, xp = backend_of(variances), namespace(variances)
    places = backend.index_column(variances.shape[0])[:, 0]
    noise = xp.flip(xp.cumulative_sum(xp.flip(variances))) / (d - places)
    above = variances > noise * (1 + share * (d + 3 * math.sqrt(2 * d)))
    return xp.max(xp.where(above & (places < count), places + 1, 0.0))


def _above_chance(variances: Array, n: float, data: Standardised, settings: Settings) -> int:
    """Count the leading variances that exceed chance (Horn's parallel analysis)."""
    found, columns = host_float64(variances), host_float64(data.variances)
    dof = max(round(n) - data.centred, 1)
    chance = chance_variances(columns, dof, settings.scale, settings.seed)
    count = min(found.shape[0], chance.shape[0])
    beaten = (float(found[i]) <= (1 + TIE) * float(chance[i]) for i in range(count))
    kept = next((i for i, is_beaten in enumerate(beaten) if is_beaten), count)
    if kept == 0 and not settings.scale and are_clearly_unequal(columns, dof):
        raise ValueError(
            'n_components="parallel" is for columns on one scale, and these have very '
            "unequal variances, which hide any correlation from it. Pass scale=True."
        )
    return kept


def _gavish_donoho_factor(aspect: float) -> float:
    """Return the optimal hard threshold over the median singular value.

    This is the cubic approximation of Gavish and Donoho (2014).
    """
    return ((0.56 * aspect - 0.95) * aspect + 1.82) * aspect + 1.43


def _minka_evidence(variances: Array, n: float) -> Array:
    """Return Minka's (2000) log evidence for k from 1 to d - 1, up to a constant."""
    backend = backend_of(variances)
    xp = namespace(variances)
    d = variances.shape[0]
    k = backend.index_column(d)[1:, 0]
    kept, logs = variances[:-1], xp.log(variances[:-1])
    noise = xp.flip(xp.cumulative_sum(xp.flip(variances)))[1:] / (d - k)
    likelihood = -n / 2 * (xp.cumulative_sum(logs) + (d - k) * xp.log(noise))

    halves = [(d - i) / 2 for i in range(d - 1)]
    spheres = [math.lgamma(h) - h * math.log(math.pi) - math.log(2) for h in halves]
    areas = xp.asarray(spheres, dtype=backend.widest_float, device=backend.device)
    angles = d * k - k * (k + 1) / 2
    prior = xp.cumulative_sum(areas) + (angles + k) / 2 * math.log(2 * math.pi / n)

    # The Hessian has a factor (λᵢ - λⱼ)(1/λⱼ - 1/λᵢ) for each kept i and later j,
    # with the noise for a discarded λⱼ in its second half. Within a tie the data
    # does not fix the angle, and the factor is held at the prior's own width.
    def log_gap(larger: Array, smaller: Array) -> Array:
        gap = larger - smaller
        return xp.log(xp.where(gap > TIE * larger, gap, larger * n**-0.5))

    i, j = backend.index_column(d - 1), backend.index_column(d).mT
    gaps = xp.where(i < j, log_gap(kept[:, None], variances[None, :]), 0.0)
    among_kept = xp.where(i < j[:, :-1], gaps[:, :-1] - logs[:, None] - logs, 0.0)
    to_noise = log_gap(kept[:, None], noise[None, :]) - logs[:, None] - xp.log(noise)
    hessian = xp.cumulative_sum(xp.sum(gaps, axis=1) + xp.sum(among_kept, axis=0))
    hessian = hessian + (d - k) * xp.sum(xp.where(i < k, to_noise, 0.0), axis=0)

    splits_a_tie = kept - variances[1:] <= TIE * kept
    return xp.where(splits_a_tie, -math.inf, likelihood + prior - hessian / 2)


def chance_variances(variances: Array, dof: int, scaled: bool, seed: int) -> Array:
    """Simulate the eigenvalues of independent Gaussian columns of these variances.

    Returns the 95th percentile of each one, largest first.
    """
    xp, d = backend_of(variances).xp, variances.shape[-1]
    order = min(dof, d)
    draws = int(min(max(OPERATIONS / (d * order**2), MIN_DRAWS), MAX_DRAWS))
    group = max(VALUES_AT_ONCE // (order * d), 1)
    matrices = (
        _drawn(min(group, draws - start), variances, dof, scaled, (seed, start))
        for start in range(0, draws, group)
    )
    values = xp.concat([linalg.eigvalsh(each) for each in matrices], axis=0)
    ranked = xp.sort(xp.sort(values, axis=1), axis=0)
    return xp.flip(ranked[math.ceil(PERCENTILE * (draws + 1)) - 1, :])


def are_clearly_unequal(variances: Array, dof: int) -> bool:
    """Tell whether the largest variance is surely over twice the lower quartile."""
    xp = backend_of(variances).xp
    d = int(float(xp.sum(indicator(variances > 0))))
    ranked = xp.sort(variances[0, :], axis=0)[-d:]
    # The largest of d Gaussians is about √(2 log d) deviations out, and the logarithm
    # of a variance has the deviation √(2 / dof). Three more deviations cover the
    # quartile.
    by_chance = math.exp((math.sqrt(2 * math.log(d)) + 3) * math.sqrt(2 / dof))
    return bool(ranked[-1] > 2 * by_chance * ranked[(d - 1) // 4])


def _drawn(count: int, variances: Array, dof: int, scaled: bool, seed: tuple[int, int]) -> Array:
    """Draw covariance matrices of such columns, or smaller Gram matrices."""
    backend, d = backend_of(variances), variances.shape[-1]

    def sized(draws: Array, own: Array) -> Array:
        squares = column_sums(draws * draws) if scaled else float(dof)
        return draws * backend.xp.sqrt(own / squares)

    if d <= dof:  # Bartlett's decomposition draws the same matrix from only d rows.
        above = indicator(backend.index_column(d) < backend.index_column(d).mT)
        lengths = random_chi(backend, [[[dof - i for i in range(d)]]] * count, (*seed, 1))
        draws = random_normal(backend, (count, d, d), (*seed, 2)) * above
        draws = sized(draws + lengths * backend.identity(d), variances)
        return draws.mT @ draws
    grams = backend.full((count, dof, dof), 0.0)
    step = max(VALUES_AT_ONCE // dof, 1)
    for start in range(0, d, step):
        own = variances[:, start : min(start + step, d)]
        draws = random_normal(backend, (count, dof, own.shape[-1]), (*seed, start))
        draws = sized(draws, own)
        grams += draws @ draws.mT
    return grams
