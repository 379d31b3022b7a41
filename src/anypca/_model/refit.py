"""Changing a fit's parameters without reading the data again."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._labels.features import Features
from .._platform.backend import backend_of, widen
from .._platform.context import outside_inference_mode
from .._platform.host import to_host
from .._solve.eigensolvers.accuracy import Verdict, check_accuracy
from .._solve.eigensolvers.dense import refine, solve_by_eigh
from .._solve.moments.moments import Moments
from .._solve.moments.standardise import standardise
from .._solve.operators.covariance import ExplicitCovariance
from .._solve.precision import precision_of_moments
from .._solve.rank import share_to_exceed
from .._solve.spectrum import fix_signs
from .._sources.values import take
from .fit import WHO_HAS_MOMENTS, Fit
from .parameters import Parameters
from .truncation import truncated
from .unknown import Unknown, known

CHANGEABLE = ("n_components", "whiten", "whiten_ridge", "center", "scale")


def refit(fit: Fit, settings: Parameters, features: Features, recount: bool) -> Fit:
    """Truncate the model if its components suffice, or else solve from the moments.

    `recount` says that `n_components` was given, even if as it was.
    """
    old = fit.settings
    reweighted = features is not fit.features
    same_axes = (old.center, old.scale, reweighted) == (settings.center, settings.scale, False)
    steady_signs = settings.half_life is not None
    with outside_inference_mode():
        may_truncate = same_axes and fit.solved
        count = _count_among_kept(fit, settings, recount) if may_truncate else None
        if count is not None:
            model, ratios = truncated(fit.model, count), fit.model.ratios
            if not (steady_signs or isinstance(ratios, Unknown)):
                axes = fix_signs(model.components, widen(ratios)[..., None])
                model = model._replace(components=axes)
            return Fit.of(settings, features, fit.moments, model, fit.weighted)

        if fit.moments is None:
            lacks = "more components" if same_axes else "another centring or scaling"
            raise ValueError(
                f"refit lacks the moments that {lacks} would take: this PCA holds only "
                f"its {fit.model.components.shape[-2]} components. {WHO_HAS_MOMENTS} "
                "Fit again, or use fit_batches."
            )
        moments = _of_features(fit.moments, fit.features, features)
        settings.require_fittable(moments.weight_sums.rows, moments.width)
        _require_precision(moments, settings, features)
    return Fit(
        settings,
        features,
        moments,
        device_marker=fit.device_marker,
        weighted=fit.weighted,
        last_read=fit.components_last_read if steady_signs else None,
    )


def _count_among_kept(fit: Fit, settings: Parameters, recount: bool) -> int | None:
    """Return the k that `n_components` gives, or None if that takes more components."""
    rule, (k, d) = settings.n_components, fit.model.components.shape[-2:]
    # Without moments, the k that a share or a rule gave at the fit has to stand.
    settled = isinstance(rule, float | str) and fit.moments is None
    if not recount or (settled and rule == fit.settings.n_components):
        return k
    if isinstance(rule, int) and rule <= k:
        return rule
    if isinstance(rule, float):
        shares = np.cumsum(to_host(known(fit.model.ratios)))
        too_few = int(np.count_nonzero(shares <= share_to_exceed(rule)))
        count = min(too_few + 1, fit.count, d)
    elif isinstance(rule, str):
        return None
    else:
        count = min(known(fit.count), d) if rule is None else rule
        replace(settings, missing="raise").require_fittable(known(fit.count), d)
    return count if count <= k else None


def _of_features(moments: Moments, old: Features, new: Features) -> Moments:
    """Drop the features that now have a weight of 0 from the moments."""
    held, wanted = (np.arange(old.width)[x.kept].ravel() for x in (old, new))
    if len(absent := np.setdiff1d(wanted, held)):
        raise ValueError(
            f"refit lacks the moments of {old.name(int(absent[0]))}, which had a "
            "feature_weight of 0. Fit again."
        )
    if len(wanted) == len(held):
        return moments
    places = np.searchsorted(held, wanted)
    moments = moments.map(lambda array: take(array, places))
    assert moments.scatter is not None
    return moments._replace(scatter=take(moments.scatter, places, -2))


def _require_precision(moments: Moments, settings: Parameters, features: Features) -> None:
    """Check any float32 products again, since only the first fit's k was checked."""
    backend = backend_of(moments.mean)
    if not (backend.has_float64 and to_host(moments.rounding_sensitivity).any()):
        return
    precision = replace(precision_of_moments(backend), is_mixed=True)
    operator = ExplicitCovariance(
        precision, standardise(moments, settings, features.sqrt_weights_on(backend))
    )
    if (
        check_accuracy(operator, refine(operator, solve_by_eigh(operator), settings), settings)
        is Verdict.NEEDS_FLOAT64
    ):
        raise ValueError(
            "refit lacks the digits for these components: fit took float32 products, "
            "which served its own. Fit again with these parameters, or use "
            "fit_batches, whose moments serve any."
        )
