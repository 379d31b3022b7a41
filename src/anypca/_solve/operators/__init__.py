"""The covariance or the Gram matrix, formed or known only through its products.

`base` is the interface that the eigensolvers see, and `covariance` and `gram` implement it.
`whole` has their quicker forms for data that fits in one block.
"""

from __future__ import annotations

from ..moments.moments import Moments
from ..moments.standardise import Standardised
from ..precision import Precision, precision_for
from ..source import Source
from .base import Operator
from .covariance import Covariance, ExplicitCovariance
from .gram import Gram
from .whole import WholeCovariance, WholeGram, can_take_whole


def operator_for(
    source: Source | Moments, data: Standardised, precision: Precision, gram: bool, explicit: bool
) -> Operator:
    if isinstance(source, Moments) or precision.scatter_only:
        return ExplicitCovariance(precision, data)
    whole = (gram or not explicit) and can_take_whole(source, precision)
    if whole:
        precision = precision._replace(is_dithered=False)
    if gram:
        return (WholeGram if whole else Gram)(source, explicit, precision, data)
    return (WholeCovariance if whole else Covariance)(source, precision, data)


def matrix_free(operator: Covariance | Gram) -> Operator:
    """Return the same operator, with each product a pass over the data in the widest float."""
    source, data = operator.source, operator.data
    precision = precision_for(source.backend, source.dtype, source.backend.widest_float)
    data = data._replace(moments=data.moments._replace(scatter=None))
    return operator_for(source, data, precision, isinstance(operator, Gram), explicit=False)
