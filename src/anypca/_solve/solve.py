"""PCA in five steps, paying for precision only when the data asks."""

from __future__ import annotations

from .._platform.standard import Array
from .dense import refine
from .judge import Verdict, judge
from .moments import Moments
from .plan import plan
from .route import LARGEST_ORDER
from .second_pass import remeasured
from .settings import Settings
from .source import Source
from .spectrum import Spectrum, keep
from .standardise import Standardised, standardise


def solve(
    source: Source | Moments,
    settings: Settings,
    roots: Array | None = None,
    spare: int = 0,
) -> tuple[Standardised, Spectrum]:
    """The components of some rows, or of the moments that a stream kept of them.

    `roots` are those of the features' weights. Up to `spare` further components are
    kept too, which are not held to the accuracy.
    """
    too_coarse = None
    for attempt in plan(source, settings, roots):  # cheapest first
        if attempt.precision is too_coarse:
            continue
        moments = attempt.measure()  # rereads a part whose guessed mean or unit was off
        settings.require_fittable(moments.mass.rows, moments.width)

        data = standardise(moments, settings, roots)  # 1. Centre and scale, lazily.
        operator = attempt.operator(data)  # 2. Multiply: covariance or Gram.
        for solver in attempt.solvers:
            found = solver(operator)  # 3. Solve: Krylov, Krylov with locking, or eigh.
            match judge(operator, found, settings):
                case Verdict.COARSE:  # Measure a few pairs again, or all, in float64.
                    if (mended := remeasured(operator, found, settings)) is None:
                        too_coarse = attempt.precision
                        break
                    found = mended
                case Verdict.UNCONVERGED:  # Go on to a surer solver.
                    continue
                case Verdict.BLURRED:  # Solve again among the small variances.
                    found = refine(operator, found, settings)
            # 4. Sort, keep and sign. Step 5 is `Model.project`.
            return data, keep(operator, found, settings, spare)

    raise ValueError(
        "The Krylov route did not converge to full accuracy, and a dense route is past "
        f"the limit of {LARGEST_ORDER:,} rows or columns. Raise n_oversamples or tol. "
        "This route cannot be traced."
    )
