"""scikit-learn's estimator protocol, without depending on its base classes."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

import numpy as np

from .._labels.reading import Input
from .._model.fit import Fit
from .._model.parameters import one_of
from .._platform.releases import too_old

Output = Literal["default", "pandas", "polars"]


def defaults_of(cls: type[Any]) -> dict[str, Any]:
    """Return a constructor's defaults, and its parent's too if it takes `**options`."""
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)
    parents = [each for each in cls.__bases__ if issubclass(each, Transformer)]
    inherited = defaults_of(parents[0]) if passes_on and parents else {}
    return inherited | {p.name: p.default for p in named}


class Transformer:
    """Parameters, output containers and metadata routing."""

    _output: str | None = None
    _weight_requests: Mapping[str, bool | str | None] = {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters.

        Parameters
        ----------
        deep : bool, default=True
            Ignored, since no parameter is an estimator.

        Returns
        -------
        dict
            The current value of each parameter, by name.
        """
        return {name: getattr(self, name) for name in defaults_of(type(self))}

    def set_params(self, **params: Any) -> Self:
        """Change parameters. All but the whitening wait for the next fit or batch.

        Parameters
        ----------
        **params
            New values, by the constructor's names.

        Returns
        -------
        PCA
            This model.
        """
        for name in params:
            one_of("A parameter's name", name, defaults_of(type(self)))
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = defaults_of(type(self))
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name])
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_clone__(self) -> Self:
        new = type(self)(**copy.deepcopy(self.get_params()))
        for name in vars(self).keys() & {"_output", "_weight_requests"}:
            setattr(new, name, getattr(self, name))
        return new

    def __sklearn_tags__(self) -> Any:
        try:
            from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags
        except ImportError as error:
            raise too_old("scikit-learn") from error

        impute = getattr(self, "missing", None) == "impute"
        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(sparse=True, allow_nan=impute),
        )

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Say whether scikit-learn's metadata routing passes weights to `fit`.

        Parameters
        ----------
        sample_weight : bool, str or None
            True to take them, False to ignore them, None to raise if they are given, or
            the name that they have in the meta-estimator's call.

        Returns
        -------
        PCA
            This model.
        """
        self._weight_requests = {**self._weight_requests, "fit": sample_weight}
        return self

    def set_partial_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Say whether metadata routing passes weights to `partial_fit`.

        Parameters
        ----------
        sample_weight : bool, str or None
            As in `set_fit_request`.

        Returns
        -------
        PCA
            This model.
        """
        self._weight_requests = {**self._weight_requests, "partial_fit": sample_weight}
        return self

    def get_metadata_routing(self) -> Any:
        """Tell scikit-learn's meta-estimators which metadata to pass on.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRequest
            The choices made with `set_fit_request` and `set_partial_fit_request`.
        """
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=type(self).__name__)
        for method in ("fit", "partial_fit"):
            alias = self._weight_requests.get(method)
            getattr(request, method).add_request(param="sample_weight", alias=alias)
        return request

    def set_output(self, *, transform: Output | None = None) -> Self:
        """Choose between arrays and data frames as results.

        This applies to `transform`, `fit_transform`, `residuals` and `impute`.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            ``"default"`` gives arrays, and None changes nothing.

        Returns
        -------
        PCA
            This model.
        """
        if transform is not None:
            self._output = one_of("transform", transform, get_args(Output))
        return self

    def _asked_library(self, result: Any) -> str | None:
        """Name the frame library that `set_output` or scikit-learn asks for."""
        output = self._output
        could_be_a_frame = type(result) is np.ndarray and result.ndim == 2
        if output is None and could_be_a_frame and "sklearn" in sys.modules:
            output = sys.modules["sklearn"].get_config()["transform_output"]
        return None if output == "default" else output

    def _scores_as_asked(self, scores: Any, fit: Fit, data: Input) -> Any:
        """Make a frame of the scores, if one was asked for."""
        if (library := self._asked_library(scores)) is None:
            return scores
        if getattr(scores, "ndim", None) != 2:
            raise ValueError(
                f"A {library} frame has rows, then columns, and the scores have other "
                'axes. Use set_output(transform="default").'
            )
        if fit.settings.whiten == "zca":
            return self._data_as_asked(scores, fit, data)
        return data.samples.frame(library, scores, self._score_names(scores.shape[-1]))

    def _data_as_asked(self, result: Any, fit: Fit, data: Input) -> Any:
        """Make a frame of a 2-D result in the data's layout, if one was asked for."""
        library, samples = self._asked_library(result), data.samples
        if library is None or len(samples.shape) != 1 or getattr(result, "ndim", None) != 2:
            return result
        result = result.transpose(*samples.dims, ...) if samples.by_name else result
        return samples.frame(library, result, data.feature_names(fit.features), as_data=True)

    def _score_names(self, count: int) -> list[str]:
        return [f"{type(self).__name__.lower()}{index}" for index in range(count)]
