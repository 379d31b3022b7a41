"""Fitting a model's parameters again, to some of the rows of X."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._labels.reading import Input
from .._model.decay import with_decay_weights
from .._model.fit import Fit
from .._model.fitting import model_of, read_more_training_data, without_skipped
from .._platform.host import to_host
from .._solve.model import Model
from .._solve.source import ROWS
from .._sources.base import BaseSource

Numbers = NDArray[np.float64]


class TrainingRows(NamedTuple):
    """The rows of X, prepared as those of a fit were."""

    fit: Fit
    data: Input
    source: BaseSource  # It has weights, and lacks the skipped features.
    complete: bool  # No value needs imputing.
    sample_weight: Any  # This is as the user gave it.

    @classmethod
    def of(cls, fit: Fit, X: Any, weights: Any = None) -> TrainingRows:
        had_weights = fit.lightest is not None or (fit.weighted and not fit.settings.half_life)
        if had_weights and weights is None:
            raise ValueError(
                "This PCA was fitted with weights, and fitting it again without them would give "
                "another model. Pass sample_weight, which is 1 to count all rows alike."
            )
        data = read_more_training_data(X, fit.features, fit.settings, fit.backend)
        data.samples.require_all_here()
        source, features, complete = without_skipped(
            fit.settings, data.weighted(weights), fit.features
        )
        if source is None:
            raise ValueError("X has no values in any row of positive weight.")
        if features.empty is not None and source.shape[-1] != fit.width:
            lacking = (
                features.empty
                if fit.features.empty is None
                else features.empty ^ fit.features.empty
            )
            raise ValueError(
                f"X has no values at {features.name(int(lacking.argmax()))}, which the fit had."
            )
        source = with_decay_weights(source, fit.settings.half_life)
        return cls(fit, data, source.with_row_count().detached(), complete, weights)

    def weights(self) -> Numbers:
        """Return each row's weight on the host. A row without values has 0."""
        given = self.source.weights
        return np.ones(self.source.shape[ROWS]) if given is None else to_host(given)[:, 0] * 1.0

    def weighted(self, weights: Any) -> BaseSource:
        return self.source.weighted(weights).with_row_count()

    def model(self, count: int, rows: BaseSource) -> Model:
        """Fit so many components to other rows, or to a stack of them."""
        stacked, fit = len(rows.shape) > 2, self.fit
        settings = replace(fit.settings, n_components=count, differentiable=False, batched=stacked)
        return model_of(rows, settings, fit.features, self.complete)[0]

    def model_with(self, count: int, weights: Any) -> Model:
        """Fit with other weights: so many components, or as many as those rows allow."""
        most = min(int(np.count_nonzero(weights)), self.source.shape[-1])
        return self.model(min(count, most), self.weighted(weights))

    def of_features(self, are_kept: NDArray[np.bool_]) -> TrainingRows:
        """Skip more features. The flags are for those that are not skipped yet."""
        if are_kept.all():
            return self
        features = self.fit.features
        skipped = np.ones(features.width, bool)
        skipped[np.arange(features.width)[features.kept].ravel()[are_kept]] = False
        features = replace(features, empty=skipped)
        source = features.kept_of(self.data.source).detached().weighted(self.weights())
        fit = replace(self.fit, features=features)
        return self._replace(fit=fit, source=source.with_row_count())
