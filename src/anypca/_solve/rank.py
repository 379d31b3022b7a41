"""How many components to keep."""

from __future__ import annotations

import math

from .._platform.backend import backend_of, namespace
from .._platform.host import host_float64
from .._platform.standard import Array
from .._platform.tracing import needed_value
from .parallel import are_clearly_unequal, chance_variances
from .settings import Settings
from .standardise import Standardised

# Variances this close count as tied, in every type, so that all types agree.
TIE = 1e-5


def share_to_exceed(fraction: float) -> float:
    """A fraction that is met exactly is not exceeded, whichever way the sums round."""
    return fraction + TIE * (1 - fraction)


def reported(variances: Array, settings: Settings) -> Array:
    """Flags for the variances (..., m, 1) that are kept, or that a rule will weigh."""
    backend, rule, m = backend_of(variances), settings.n_components, variances.shape[-2]
    if isinstance(rule, float):
        sums = backend.xp.cumulative_sum(variances, axis=-2, include_initial=True)
        return sums[..., :-1, :] <= share_to_exceed(rule) * sums[..., -1:, :]
    return backend.positions(m) < (rule if isinstance(rule, int) else m)


def count_kept(variances: Array, data: Standardised, settings: Settings) -> int:
    """Apply `n_components` to the variances, largest first."""
    rule, most = settings.n_components, min(data.moments.mass.rows, data.moments.width)
    if rule is None or isinstance(rule, int):
        return most if rule is None else rule

    def read(scalar: Array) -> int:
        return int(needed_value(scalar, f"n_components={rule!r}"))

    xp = namespace(variances)
    if isinstance(rule, float):
        return min(read(xp.count_nonzero(reported(variances, settings))), most)

    variances = variances[:, 0]
    # Constant columns and the direction lost to centring say nothing about noise.
    rank, live = read(data.rank[0, 0]), read(xp.count_nonzero(variances))
    n = float(data.freedom) + 1
    if rule == "mle":
        if live < rank or rank < 2:  # without noise, the likelihood has no bound
            return max(live, 1)
        evidence = _minka_evidence(variances[:rank] / variances[0], n)
        return read(xp.argmax(evidence)) + 1
    if rank == 0:
        return 0
    if rule == "parallel":
        return _above_chance(variances[:rank], data, settings)
    d = read(xp.count_nonzero(data.factor))
    deviations = xp.sqrt(variances[:rank])
    median = (deviations[(rank - 1) // 2] + deviations[rank // 2]) / 2
    threshold = _gavish_donoho_factor(min(n, d) / max(n, d)) * median
    return read(xp.count_nonzero(deviations > threshold))


def _above_chance(variances: Array, data: Standardised, settings: Settings) -> int:
    """The leading run that beats independent columns. It is drawn on the host."""
    found, columns = host_float64(variances), host_float64(data.variances)
    freedom = max(round(float(data.freedom)) + (not data.centred), 1)
    chance = chance_variances(columns, freedom, settings.scale, settings.seed)
    count = min(found.shape[0], chance.shape[0])
    beaten = (float(found[i]) <= (1 + TIE) * float(chance[i]) for i in range(count))
    kept = next((i for i, fails in enumerate(beaten) if fails), count)
    if kept == 0 and not settings.scale and are_clearly_unequal(columns, freedom):
        raise ValueError(
            'n_components="parallel" is for columns on one scale, and these have very '
            "unequal variances, which hide any correlation from it. Pass scale=True."
        )
    return kept


def _gavish_donoho_factor(aspect: float) -> float:
    """Gavish and Donoho's (2014) cubic for the optimal threshold over the median."""
    return ((0.56 * aspect - 0.95) * aspect + 1.82) * aspect + 1.43


def _minka_evidence(variances: Array, n: float) -> Array:
    """Minka's (2000) log evidence for each k from 1 to d - 1, up to a constant."""
    backend, xp, d = backend_of(variances), namespace(variances), variances.shape[0]
    k = backend.positions(d)[1:, 0]
    kept, logs = variances[:-1], xp.log(variances[:-1])
    noise = xp.flip(xp.cumulative_sum(xp.flip(variances)))[1:] / (d - k)
    likelihood = -n / 2 * (xp.cumulative_sum(logs) + (d - k) * xp.log(noise))

    halves = [(d - i) / 2 for i in range(d - 1)]
    spheres = [math.lgamma(h) - h * math.log(math.pi) - math.log(2) for h in halves]
    areas = xp.asarray(spheres, dtype=backend.wide, device=backend.device)
    angles = d * k - k * (k + 1) / 2
    prior = xp.cumulative_sum(areas) + (angles + k) / 2 * math.log(2 * math.pi / n)

    # The Hessian has a factor (λᵢ - λⱼ)(1/λⱼ - 1/λᵢ) for each kept i and later j,
    # with the noise for a discarded λⱼ in its second half. Within a tie the data
    # does not fix the angle, and the factor is held at the prior's own width.
    def log_gap(larger: Array, smaller: Array) -> Array:
        gap = larger - smaller
        return xp.log(xp.where(gap > TIE * larger, gap, larger * n**-0.5))

    i, j = backend.positions(d - 1), backend.positions(d).mT
    gaps = xp.where(i < j, log_gap(kept[:, None], variances[None, :]), 0.0)
    among_kept = xp.where(i < j[:, :-1], gaps[:, :-1] - logs[:, None] - logs, 0.0)
    to_noise = log_gap(kept[:, None], noise[None, :]) - logs[:, None] - xp.log(noise)
    hessian = xp.cumulative_sum(xp.sum(gaps, axis=1) + xp.sum(among_kept, axis=0))
    hessian = hessian + (d - k) * xp.sum(xp.where(i < k, to_noise, 0.0), axis=0)

    splits_a_tie = kept - variances[1:] <= TIE * kept
    return xp.where(splits_a_tie, -math.inf, likelihood + prior - hessian / 2)
