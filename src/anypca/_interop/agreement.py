"""Checking that all ranks have the same settings and features, before they add rows."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._labels.features import Features
from .._model.parameters import Parameters
from .format import LAYOUT, VERSION
from .rules import Record, checked
from .saved_labels import from_features, to_features, with_tuples

if TYPE_CHECKING:
    from .._sources.ranks import Ranks


def agree_across_ranks(
    ranks: Ranks, settings: Parameters, features: Features | None, extra: Any = None
) -> tuple[Parameters, Features | None, Any]:
    """Share the first rank's settings and features, and raise if this rank's differ.

    The first rank is the first that has labels, or else features. They travel as JSON,
    in the terms of the saved format, and `extra` travels with them.
    """
    text = None
    if features is not None:
        header, arrays = from_features(features)
        content = {"settings": vars(settings), "extra": extra, "arrays": arrays} | header
        text = json.dumps(content, default=lambda x: x.tolist())
    # Labels are only checked if they are compared with a rank that has some.
    labelled = features is not None and bool(features.names or features.grid)
    if (text := ranks.first_text(text, preferred=labelled)) is None:
        return settings, None, None

    content = json.loads(text)
    content["layout"] = checked("layout", content["layout"], Record(LAYOUT), VERSION)
    arrays = {name: np.array(x) for name, x in content["arrays"].items() if x is not None}
    first = Parameters(**with_tuples(content["settings"]))
    theirs = to_features(content, arrays)
    if differences := first.differences_from(settings):
        raise ValueError(f"All ranks need equal parameters; got {differences}.")
    joined = theirs if features is None else features.joined(theirs, "A fit over ranks")
    return replace(settings, seed=first.seed), joined, content["extra"]
