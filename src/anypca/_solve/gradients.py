"""First and second derivatives through a fit.

`eigh`'s own derivative is NaN when any two eigenvalues tie. So the fit runs on constant
data, and Newton steps for the kept components are added, as terms whose value is 0.
Each step makes one more order of derivative right.

Tied components have no derivative, but the space that they span has. So they do not
turn toward each other, and the covariances that appear among them are kept instead.
"""

from __future__ import annotations

from .._platform.backend import backend_of, namespace, widen
from .._platform.standard import Array
from .._platform.tracing import stop_gradient
from .arithmetic import diagonal, divide, root, sum_across, sum_down
from .pairs import Tail
from .rank import count_kept
from .settings import Settings
from .source import Block
from .spectrum import Spectrum
from .standardise import Standardised

ORDERS = 2


def _change(x: Array) -> Array:
    return x - stop_gradient(x)


def attach(
    rows: Block, data: Standardised, whole: Spectrum, settings: Settings
) -> tuple[Standardised, Spectrum]:
    """Cut a spectrum of all components to size, and tie it to the rows' graph."""
    values, basis = whole.variances, widen(whole.axes)
    backend, count = backend_of(values), count_kept(values, data, settings)
    variances, axes, xp = values[..., :count, :], basis[..., :count, :], backend.xp
    cells, shares, data = _working_cells(rows, data, settings)
    total = _change(sum_across(sum_down(shares * cells * cells)))
    # This has no third derivative, so that a third one is NaN and never wrong.
    cells = cells + xp.abs(total) ** (ORDERS + 0.5)

    # A narrower gap counts as a tie: dividing by it would leave under a quarter of the
    # digits, in sums where those terms cancel.
    gaps, identity = variances - values.mT, backend.identity(count)
    apart = xp.abs(gaps) > data.moments.epsilon[:, :1] ** 0.75 * variances
    tied, gaps = ~apart[..., :count], xp.where(apart, gaps, float("inf"))

    for _ in range(ORDERS):
        image = ((cells @ axes.mT) * shares).mT @ cells
        among = xp.where(tied, image @ axes.mT, 0.0)
        residual = _change(image - among @ axes)
        along = residual @ basis.mT
        axes = axes + (along / gaps) @ basis
        if basis.shape[-2] < basis.shape[-1]:  # all other directions have variance 0
            axes = axes + divide(residual - along @ basis, variances)
        axes = axes - _change(axes @ axes.mT) @ axes / 2

    growth = _change(diagonal(among).mT)
    tail = Tail.of(values[..., count:, :], whole.tail)
    rest = xp.where(tail.total > 0, total - sum_down(growth), 0.0)
    variances = variances + xp.where(variances > 0, growth, 0.0)
    deviations = root(variances)
    covariances = _change(among) * (1 - identity)
    return data, Spectrum(
        variances,
        axes,
        tail._replace(total=tail.total + rest),
        whole.solver,
        divide(divide(covariances, deviations), deviations.mT),
    )


def _working_cells(
    rows: Block, data: Standardised, settings: Settings
) -> tuple[Array, Array, Standardised]:
    """Cells and shares with covariance `(cells * shares).mT @ cells`, on the graph."""
    xp, freedom = namespace(rows.cells), data.freedom
    shares: Array | float = 1 / rows.cells.shape[-2]
    unit = 1.0 if data.moments.unit is None else data.moments.unit
    cells = widen(rows.cells) / unit - data.mean - data.mean_low
    if rows.weights is not None:
        total = sum_down(rows.weights)
        shares = rows.weights / total
        freedom += _change(total / xp.clip(sum_down(shares * rows.weights), max=1.0))
        # A dropped row still gives its weight a gradient.
        cells = xp.where((rows.weights > 0) | xp.isfinite(cells * cells), cells, 0.0)
    if settings.center:
        drift = _change(sum_down(shares * cells))
        cells, data = cells - drift, data._replace(mean=data.mean + drift)

    weights = shares * (1 + 1 / freedom) + 0 * data.rank
    # A constant column has no factor, yet the components move when it does.
    cells = cells * unit if data.scale is None else cells * unit / data.scale
    cells = divide(cells, data.working_unit)
    if settings.scale and data.scale is not None:
        cells = xp.where(data.factor > 0, cells, 0.0)
        change = _change(sum_down(weights * cells * cells))
        growth, own = xp.sqrt(1 + divide(change, data.variances)), data.own_scale
        cells, own = cells / growth, None if own is None else own * growth
        data = data._replace(scale=data.scale * growth, own_scale=own)
    return cells, weights, data._replace(freedom=freedom)
