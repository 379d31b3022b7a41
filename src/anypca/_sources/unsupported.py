"""What cannot work, why, and what to do instead. The manual shows the same table."""

from __future__ import annotations

from typing import NamedTuple


class Unsupported(NamedTuple):
    case: str
    reason: str
    advice: str
    kind: type[Exception] = ValueError

    def error(self, detail: str = "") -> Exception:
        text = f"{self.case} {self.reason}. {self.advice}. {detail}".strip()
        return self.kind(text.replace("`", ""))


_IN_A_STREAM = "needs all rows at once, which streams and merges do not give"
_FIT_INSTEAD = "Call `fit`, which also reads files, Dask arrays and lazy frames"

IMPUTING_STREAM = Unsupported('`missing="impute"`', _IN_A_STREAM, _FIT_INSTEAD)
GRAM_STREAM = Unsupported('`svd_solver="gram_eigh"`', _IN_A_STREAM, 'Pass `svd_solver="auto"`')
BATCHED_STREAM = Unsupported(
    "`batched=True`",
    _IN_A_STREAM,
    "Stream the whole stack through `anypca.functional`, as `F.moments` and `F.merge`",
)
DIFFERENTIABLE_STREAM = Unsupported(
    "`differentiable=True`", _IN_A_STREAM, "Concatenate the batches and call `fit`"
)
DIFFERENTIABLE_STORAGE = Unsupported(
    "`differentiable=True`",
    "cannot reach into a file, a lazy collection or a sparse matrix",
    "Load the data into a dense torch or JAX array",
    TypeError,
)
DIFFERENTIABLE_IMPUTING = Unsupported(
    "`differentiable=True`",
    'cannot follow the rounds of `missing="impute"`',
    "Fill X with the `impute` of another PCA, and fit that",
)
BATCHED_RULE = Unsupported(
    "`batched=True`",
    "keeps the same number of components for all matrices, unlike a fraction or a rule",
    "Pass an int or None as `n_components`",
)
DATASET_WITHOUT_NAMES = Unsupported(
    "An xarray Dataset",
    "has no order of axes",
    'Name the dimensions that count rows, as in `sample_axes="time"`',
    TypeError,
)
ANNDATA = Unsupported(
    "An AnnData object", "holds several matrices", "Pass its `.X`, or one of its layers", TypeError
)
NESTED_TENSOR = Unsupported(
    "A nested tensor",
    "has no common length for its results",
    "Pass all its rows, as `torch.cat(X.unbind())`",
    TypeError,
)
PLACEMENT = Unsupported(
    "A DTensor",
    "must be replicated, or sharded over one mesh dimension by rows on axis 0",
    "Call `X.redistribute(placements=[Shard(0)])`",
)
GRAM_ON_SHARDS = Unsupported(
    '`svd_solver="gram_eigh"`',
    "needs whole columns, which rows on several devices do not give",
    'Pass `svd_solver="auto"`',
)
ALL_ROWS_OF_RANKS = Unsupported(
    "A sharded DTensor",
    "gives no gradients through a fit, and no plots, `correlations` or analysis that fits again",
    "Pass `X.full_tensor()`",
    TypeError,
)
STACK_ON_RANKS = Unsupported(
    "`batched=True`",
    "cannot take a stack whose matrices are on several ranks",
    "Fit each rank's own matrices, `X.to_local()`",
)
SEVERAL_HOSTS = Unsupported(
    "A JAX array on several hosts",
    "is not read",
    "Stream each host's shards, and `merge` the models",
    TypeError,
)
ITERATOR = Unsupported(
    "An iterator or a reader of batches",
    "can be read only once",
    "Pass it to `fit_batches`",
    TypeError,
)
