"""First and second derivatives through a fit.

The derivative of `eigh` is NaN when any two eigenvalues tie. So the fit runs on
constant data, and Newton steps for the kept components are then added on the graph.
Each step has the value 0, and makes one more order of derivative right. A step is
first-order perturbation theory:

    dvᵢ = Σⱼ vⱼ (vⱼᵀ dC vᵢ) / (λᵢ - λⱼ),    dλᵢ = vᵢᵀ dC vᵢ

Tied components have no derivative, but the space that they span has one. So the terms
between them are left out, and their covariances vⱼᵀ dC vᵢ are stored instead.
"""

from __future__ import annotations

from .._platform.backend import backend_of, namespace, widen
from .._platform.standard import Array
from .._platform.tracing import stop_gradient
from .._solve.arithmetic import column_sums, diagonal, row_sums, safe_divide, safe_sqrt
from .._solve.eigensolvers.tail import Tail
from .._solve.moments.standardise import Standardised
from .._solve.rank import count_kept
from .._solve.settings import Settings
from .._solve.source import Block
from .._solve.spectrum import Spectrum

ORDERS = 2


def _change(x: Array) -> Array:
    """Return an array whose value is 0 and whose derivatives are those of x."""
    return x - stop_gradient(x)


def attach(
    rows: Block, data: Standardised, whole: Spectrum, settings: Settings
) -> tuple[Standardised, Spectrum]:
    """Keep the wanted components of a full spectrum, and give them derivatives."""
    eigenvalues, basis = whole.variances, widen(whole.axes)
    backend = backend_of(eigenvalues)
    count = count_kept(eigenvalues, data, settings)
    variances, axes, xp = eigenvalues[..., :count, :], basis[..., :count, :], backend.xp
    values, shares, data = _working_cells(rows, data, settings)
    total = _change(row_sums(column_sums(shares * values * values)))
    # The term |t|^2.5 has no third derivative at 0. It makes a third derivative of the
    # fit NaN, where that would otherwise be silently wrong.
    values = values + xp.abs(total) ** (ORDERS + 0.5)

    # A gap below ε^¾ λ counts as a tie. Terms divided by it cancel, and would leave
    # under a quarter of the digits.
    gaps, identity = variances - eigenvalues.mT, backend.identity(count)
    apart = xp.abs(gaps) > data.moments.epsilon[:, :1] ** 0.75 * variances
    tied, gaps = ~apart[..., :count], xp.where(apart, gaps, float("inf"))

    for _ in range(ORDERS):
        image = ((values @ axes.mT) * shares).mT @ values
        among = xp.where(tied, image @ axes.mT, 0.0)
        residual = _change(image - among @ axes)
        along = residual @ basis.mT
        axes = axes + (along / gaps) @ basis
        # With fewer rows than columns, all other directions have variance 0.
        if basis.shape[-2] < basis.shape[-1]:
            axes = axes + safe_divide(residual - along @ basis, variances)
        axes = axes - _change(axes @ axes.mT) @ axes / 2

    growth = _change(diagonal(among).mT)
    tail = Tail.of(eigenvalues[..., count:, :], whole.tail)
    rest = xp.where(tail.total > 0, total - column_sums(growth), 0.0)
    variances = variances + xp.where(variances > 0, growth, 0.0)
    deviations = safe_sqrt(variances)
    covariances = _change(among) * (1 - identity)
    return data, Spectrum(
        variances,
        axes,
        tail._replace(total=tail.total + rest),
        whole.solver,
        whole.null_share,
        safe_divide(safe_divide(covariances, deviations), deviations.mT),
    )


def _working_cells(
    rows: Block, data: Standardised, settings: Settings
) -> tuple[Array, Array, Standardised]:
    """Standardise the rows again, this time on the graph.

    The results satisfy `covariance = (values * weights).mT @ values`.
    """
    xp, dof = namespace(rows.values), data.dof
    shares: Array | float = 1 / rows.values.shape[-2]
    unit = 1.0 if data.moments.unit is None else data.moments.unit
    values = widen(rows.values) / unit - data.mean - data.mean_low
    if rows.weights is not None:
        total = column_sums(rows.weights)
        shares = rows.weights / total
        dof += _change(total / xp.clip(column_sums(shares * rows.weights), max=1.0))
        # A row of weight 0 stays in if it is finite, since its weight has a gradient.
        values = xp.where((rows.weights > 0) | xp.isfinite(values * values), values, 0.0)
    if settings.center:
        drift = _change(column_sums(shares * values))
        values, data = values - drift, data._replace(mean=data.mean + drift)

    weights = shares * (1 + 1 / dof) + 0 * data.rank
    # `data.factor` is 0 for a constant column, yet the components depend on that
    # column, so the scaling is redone without it.
    values = values * unit if data.scale is None else values * unit / data.scale
    values = safe_divide(values, data.working_unit)
    if settings.scale and data.scale is not None:
        values = xp.where(data.factor > 0, values, 0.0)
        change = _change(column_sums(weights * values * values))
        growth, own = xp.sqrt(1 + safe_divide(change, data.variances)), data.own_scale
        values, own = values / growth, None if own is None else own * growth
        data = data._replace(scale=data.scale * growth, own_scale=own)
    return values, weights, data._replace(dof=dof)
