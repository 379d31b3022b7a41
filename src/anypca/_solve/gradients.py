"""Gradients through a fit.

`eigh`'s own gradient is NaN when any two eigenvalues tie. So the fit runs on constant
data, and first-order perturbation theory is added for the kept components alone, as
terms whose value is 0 and whose gradient is the true one.
"""

from __future__ import annotations

from .._platform.backend import namespace, widen
from .._platform.standard import Array
from .._platform.tracing import stop_gradient
from .arithmetic import divide, sum_across, sum_down
from .pairs import Tail
from .rank import count_kept
from .settings import Settings
from .source import Block
from .spectrum import Spectrum
from .standardise import Standardised
from .weights import Mass


def _change(x: Array) -> Array:
    return x - stop_gradient(x)


def attach(
    rows: Block, columns: Standardised, whole: Spectrum, settings: Settings
) -> tuple[Standardised, Spectrum]:
    """Cut a spectrum of all components to size, and tie it to the rows' graph."""
    xp = namespace(rows.cells)
    values, basis = whole.variances, widen(whole.axes)
    count = count_kept(values, columns, settings)
    variances, axes = values[..., :count, :], basis[..., :count, :]
    data, shares, columns = _working_data(rows, columns, settings)

    image = _change(((data @ axes.mT) * shares).mT @ data)
    coupling = image @ basis.mT
    # Within a tie no direction is singled out, so none is turned toward.
    gaps = variances - values.mT
    apart = xp.abs(gaps) > 16 * columns.moments.epsilon[:, :1] * variances
    turn = xp.where(apart, coupling / xp.where(apart, gaps, 1.0), 0.0) @ basis
    if basis.shape[-2] < basis.shape[-1]:  # all other directions have variance 0
        turn = turn + divide(image - coupling @ basis, variances)

    growth = sum_across(image * axes)
    total = _change(sum_across(sum_down(shares * data * data)))
    tail = Tail.of(values[..., count:, :], whole.tail)
    rest = xp.where(tail.total > 0, total - sum_down(growth), 0.0)
    spectrum = Spectrum(
        variances + xp.where(variances > 0, growth, 0.0),
        axes + turn,
        tail._replace(total=tail.total + rest),
        whole.solver,
    )
    return columns, spectrum


def _working_data(
    rows: Block, columns: Standardised, settings: Settings
) -> tuple[Array, Array, Standardised]:
    """Data and row shares with covariance `(data * shares).mT @ data`, on the graph."""
    xp = namespace(rows.cells)
    n, shares = columns.effective_rows, 1 / rows.cells.shape[-2]
    if rows.weights is not None:
        total = sum_down(rows.weights)
        shares = rows.weights / total
        typical = sum_down(shares * rows.weights)
        n = Mass(columns.moments.mass.rows, total, typical).effective_rows

    unit = 1.0 if columns.moments.unit is None else columns.moments.unit
    data = widen(rows.cells) / unit - columns.mean - columns.mean_low
    if rows.weights is not None:  # a dropped row still gives its weight a gradient
        data = xp.where((rows.weights > 0) | xp.isfinite(data * data), data, 0.0)
    if settings.center:
        drift = _change(sum_down(shares * data))
        data, columns = data - drift, columns._replace(mean=columns.mean + drift)

    if columns.scale is None:
        # A constant column has no factor, yet the components move when it does.
        data = divide(data * unit, columns.working_unit)
    else:
        data = xp.where(columns.factor > 0, data * unit / columns.scale, 0.0)
    shares = shares * n / (n - 1)
    if columns.scale is not None:
        growth = xp.sqrt(1 + _change(sum_down(shares * data * data)))
        data, columns = data / growth, columns._replace(scale=columns.scale * growth)
    return data, shares, columns._replace(effective_rows=n)
