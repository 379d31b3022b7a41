"""Changing a fit's parameters without reading the data again."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from .._labels.features import Features
from .._platform.backend import backend_of
from .._platform.context import outside_inference_mode
from .._platform.host import to_host
from .._solve.eigensolvers.accuracy import Verdict, check_accuracy
from .._solve.eigensolvers.dense import refine, solve_by_eigh
from .._solve.moments.moments import Moments
from .._solve.moments.standardise import standardise
from .._solve.operators.covariance import ExplicitCovariance
from .._solve.precision import precision_of_moments
from .._solve.rank import share_to_exceed
from .._sources.values import take
from .batch import Float32History
from .fit import WHO_HAS_MOMENTS, Fit
from .parameters import Parameters
from .stream import Stream, as_fit
from .truncation import truncated
from .unknown import known

CHANGEABLE = ("n_components", "whiten", "whiten_ridge", "center", "scale")


def refit(fit: Fit, settings: Parameters, features: Features, recount: bool) -> Fit:
    """Truncate the model if its components suffice, or else solve from the moments.

    `recount` says that `n_components` was given, even if as it was.
    """
    old = fit.settings
    reweighted = features is not fit.features
    same_axes = (old.center, old.scale, reweighted) == (settings.center, settings.scale, False)
    with outside_inference_mode():
        may_truncate = same_axes and fit.solved
        count = _count_among_kept(fit, settings, recount) if may_truncate else None
        if count is not None:
            model = truncated(fit.model, count)
            new = Fit.of(settings, features, fit.moments, model, fit.weighted)
            return replace(new, parts=fit.parts, lightest=fit.lightest)

        if fit.moments is None:
            lacks = "more components" if same_axes else "another centring or scaling"
            raise ValueError(
                f"refit lacks the moments that {lacks} would take: this PCA holds only "
                f"its {fit.model.components.shape[-2]} components. {WHO_HAS_MOMENTS} "
                "Fit again, or use fit_batches."
            )
        fit = fit.with_moments(partial(_of_features, old=fit.features, new=features))
        settings.require_fittable(fit.count, fit.width)
        return with_settings(replace(fit, features=features, history=Float32History()), settings)


def with_settings(fit: Fit, settings: Parameters) -> Fit:
    """Change the settings of a fit that has moments, which are then solved anew."""
    last_read = None if settings.half_life is None else fit.components_last_read
    new = replace(fit, settings=settings, solved=[], last_read=last_read)
    if new.ready and new.moments is not None:
        _require_precision(new.moments, settings, fit.features)
    return new


def with_parameters(fit: Fit, settings: Parameters) -> Fit:
    """Bring into a fit that has moments those of a model's parameters that can change."""
    changes = {name: getattr(settings, name) for name in CHANGEABLE}
    wanted = replace(fit.settings, **changes)
    return fit if wanted == fit.settings or not fit.moments else with_settings(fit, wanted)


def in_step_with(
    stream: Stream | None, settings: Parameters, feature_weight: Any, seeded: bool
) -> Stream | None:
    """Bring changed parameters into a stream before its next batch, or raise if they cannot be.

    Unless `seeded`, `random_state` is a generator, which others may have advanced.
    """
    if stream is None:
        return None
    if isinstance(stream, Fit):
        stream.require_moments()
    old, features = stream.settings, stream.features
    weights: Any = (features.with_weights(feature_weight).weights, features.weights)
    if weights[0] is not weights[1] and not np.array_equal(*weights):
        _raise_changed("another feature_weight")
    if old.seed != settings.seed and seeded and not as_fit(stream).parts:  # Ranks share one seed.
        _raise_changed(f"random_state={old.seed} and {settings.seed}")
    if old is settings or old == settings:
        return stream
    if differences := old.differences_from(settings, *CHANGEABLE):
        _raise_changed(differences)
    return with_settings(as_fit(stream), replace(settings, seed=old.seed))


def _raise_changed(what: str) -> NoReturn:
    raise ValueError(
        f"The stream's earlier rows and this batch have different parameters: {what}. Only "
        "n_components, center, scale and the whitening can change during a stream. Set it back, "
        "or start afresh with fit or a new PCA."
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
    precision = precision_of_moments(backend)._replace(is_mixed=True, in_float32=True)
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
