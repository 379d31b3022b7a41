"""The contract between `solve` and its eigensolvers."""

import numpy as np
import pytest

from anypca._solve.eigensolvers.contract import SolverResult
from anypca._solve.eigensolvers.eigenpairs import eigh


def test_some_pairs_without_a_tail_cannot_pass_for_the_whole_spectrum():
    pairs = eigh(np.diag([5.0, 4, 3, 2, 1]))
    assert SolverResult(pairs, "trial").is_whole
    with pytest.raises(AssertionError, match="3 of 5 eigenpairs, and no tail"):
        SolverResult(pairs.leading(3), "trial")
