"""A framework-neutral retrieval index with a PCA inside.

Embeddings often share a few loud directions that drown out the ones that tell items
apart. Whitening levels them before the cosine is taken.
"""

from typing import Any, NamedTuple

from array_api_compat import array_namespace

from anypca import functional as F


class Index(NamedTuple):
    """Nothing but arrays, so it passes through `jax.jit` and `torch.compile` as it is."""

    model: F.Model
    directions: Any


def build(corpus, dimensions):
    model = F.fit(corpus, dimensions)
    scores = F.transform(model, corpus, whiten=True)
    lengths = array_namespace(scores).linalg.vector_norm(scores, axis=-1, keepdims=True)
    return Index(model, scores / lengths)


def nearest(index, queries):
    """The position of each query's nearest corpus row, in the arrays' own library."""
    similarities = F.transform(index.model, queries, whiten=True) @ index.directions.mT
    return array_namespace(similarities).argmax(similarities, axis=-1)
