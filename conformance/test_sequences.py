"""Random sequences of calls, against an oracle that keeps every row."""

import copy
import io
import pickle
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_close

ROWS, D, STEPS = 20, 8, 12
PROBE = datasets.decaying(ROWS, D, mean=10, seed=999)
ASSIGNABLE = ("components_", "mean_", "explained_variance_")
CHANGEABLE = ("n_components", "center", "scale")


@dataclass
class Oracle:
    """What a model should be. It shares no code with anypca."""

    options: dict  # those in effect
    rows: np.ndarray
    weights: np.ndarray
    has_moments: bool = True
    edits: dict = field(default_factory=dict)  # by attribute
    is_turned: bool = False  # The components are not those of the variances.
    cut: int | None = None  # Leading rows of the components were assigned.

    def added(self, rows, weights):
        """Under a half-life, each row's weight halves with the rows that follow it."""
        half_life = self.options["half_life"] or np.inf
        later = np.cumsum(weights[::-1] > 0)[::-1] - (weights > 0)
        earlier = self.weights * 0.5 ** (np.count_nonzero(weights) / half_life)
        both = np.r_[earlier, weights * 0.5 ** (later / half_life)]
        return Oracle(self.options, np.r_[self.rows, rows], both)

    def without_edits(self, **options):
        return Oracle(self.options | options, self.rows, self.weights, self.has_moments)

    @property
    def k(self):
        return self.options["n_components"] if self.cut is None else self.cut

    def svd(self):
        center, scale = self.options["center"], self.options["scale"]
        return SVD(self.rows, self.weights, center=center, scale=scale)


class Run:
    """A model and its oracle, and the steps that can be taken on both."""

    def __init__(self, lib, dtype, rng):
        self.lib, self.dtype, self.rng, self.left_behind = lib, dtype, rng, []
        self.close = 3e-3 if dtype == np.float32 else 1e-7
        options = {
            "n_components": int(rng.integers(2, 5)),
            "center": bool(rng.random() < 0.8),
            "scale": bool(rng.random() < 0.3),
            "whiten": bool(rng.random() < 0.4),
            "half_life": 40.0 if rng.random() < 0.3 else None,
        }
        self.pca, self.asked = PCA(**options), dict(options)
        self.oracle = self.empty()
        (self.fit if rng.random() < 0.5 else self.batch)()

    def empty(self):
        return Oracle(dict(self.asked), np.empty((0, D), self.dtype), np.empty(0))

    def draw(self):
        scores = self.rng.normal(size=(ROWS, D)) * 0.6 ** np.arange(D) * 8
        rows = (scores @ datasets.rotation(D, D) + 10).astype(self.dtype)
        weighted = self.rng.random() < 0.3
        weights = self.rng.choice([0, 1, 1, 2, 3.0], ROWS) if weighted else None
        return rows, weights

    def feed(self, method, oracle):
        rows, weights = self.draw()
        method(self.lib.array(rows), sample_weight=weights)
        return oracle.added(rows, np.ones(ROWS) if weights is None else weights)

    def go_on_with(self, pca, oracle):
        """The earlier model must stay as it is, whatever becomes of the new one."""
        self.left_behind = [*self.left_behind[-1:], (self.pca, self.oracle)]
        self.pca, self.oracle = pca, replace(oracle, edits=dict(oracle.edits))

    # Rows

    def fit(self):
        self.oracle = self.feed(self.pca.fit, self.empty())

    def batch(self):
        in_effect = self.oracle.options
        if not self.oracle.has_moments:
            with pytest.raises(ValueError, match="no moments"):
                self.feed(self.pca.partial_fit, self.oracle)
        elif self.asked["half_life"] != in_effect["half_life"]:
            with pytest.raises(ValueError, match="half_life"):
                self.feed(self.pca.partial_fit, self.oracle)
        else:
            oracle = self.oracle.without_edits(**self.asked)
            self.oracle = self.feed(self.pca.partial_fit, oracle)

    def failed_batch(self):
        bad = self.lib.array(np.full((ROWS, D), np.nan), self.dtype)
        with pytest.raises(ValueError, match=r"NaN|no moments|half_life"):
            (self.pca.partial_fit if self.rng.random() < 0.7 else self.pca.fit)(bad)

    def merge(self):
        if not self.oracle.has_moments:
            return None
        own = self.oracle.without_edits(**{x: self.asked[x] for x in CHANGEABLE})
        other = PCA(**own.options)
        if self.rng.random() < 0.7:
            theirs = self.feed(other.partial_fit, replace(self.empty(), options=own.options))
            own.rows = np.r_[own.rows, theirs.rows]
            own.weights = np.r_[own.weights, theirs.weights]
        if self.rng.random() < 0.5:
            return self.go_on_with(self.pca.merge(other), own)
        self.asked = dict(own.options)
        return self.go_on_with(other.merge(self.pca), own)

    # Parameters

    def refit(self):
        most = 5 if self.oracle.has_moments else self.oracle.options["n_components"]
        changes = {"n_components": int(self.rng.integers(1, most + 1))}
        if self.oracle.has_moments and self.rng.random() < 0.5:
            name = str(self.rng.choice(["center", "scale"]))
            changes[name] = not self.oracle.options[name]
        oracle = self.oracle.without_edits(**changes)
        self.asked |= changes
        self.go_on_with(self.pca.refit(**changes), oracle)

    def truncate(self):
        k, old = int(self.rng.integers(1, self.oracle.k + 1)), self.oracle
        edits = {name: x if name == "mean_" else x[:k] for name, x in old.edits.items()}
        self.asked["n_components"], options = k, old.options | {"n_components": k}
        oracle = replace(old, options=options, has_moments=False, edits=edits, cut=None)
        oracle.is_turned = old.is_turned
        self.go_on_with(self.pca.truncate(k), oracle)

    def change_a_parameter(self):
        name = str(self.rng.choice([*self.asked], p=[0.3, 0.2, 0.2, 0.2, 0.1]))
        self.asked[name] = {
            "n_components": int(self.rng.integers(2, 5)),
            "half_life": None if self.asked[name] else 40.0,
        }.get(name, not self.asked[name])
        self.pca.set_params(**{name: self.asked[name]})
        if name == "whiten":  # Only this takes effect at once.
            self.oracle.options = self.oracle.options | {name: self.asked[name]}

    # Edits

    def write(self, name, values):
        """Assign the values, or write them in place where the library allows that."""
        array = self.lib.array(values, self.dtype)
        in_place = self.rng.random() < 0.5 and "jax" not in self.lib.xp.__name__
        if in_place and getattr(self.pca, name).shape == array.shape:
            with self.lib.current():
                getattr(self.pca, name)[...] = array
        else:
            setattr(self.pca, name, array)
        self.oracle.edits[name] = np.array(values, self.dtype)

    def read(self, name):
        return np.array(self.lib.host(getattr(self.pca, name)))

    def flip(self):
        signs = self.rng.choice([-1, 1], (self.oracle.k, 1))
        self.write("components_", self.read("components_") * signs)

    def move_the_mean(self):
        self.write("mean_", self.read("mean_") + self.rng.normal(size=D))

    def change_the_variances(self):
        self.write("explained_variance_", self.read("explained_variance_") * 4)
        self.oracle.is_turned = False

    def turn(self):
        """Other components, while the variances are still those of the fit."""
        if "explained_variance_" not in self.oracle.edits:
            self.write("components_", np.roll(self.read("components_"), 1, axis=1))
            self.oracle.is_turned = True

    def keep_the_leading_rows(self):
        k, edits = int(self.rng.integers(1, self.oracle.k + 1)), self.oracle.edits
        self.pca.components_ = self.pca.components_[:k, :]
        self.oracle.cut = k
        edits |= {name: x[:k] for name, x in edits.items() if name != "mean_"}

    # Copies

    def duplicate(self):
        def saved(pca):
            pca.save(file := io.BytesIO())
            return moved(PCA.load(io.BytesIO(file.getvalue())))

        def moved(pca):
            return pca.to(np).to(self.lib.module, device=self.lib.device)

        ways = [copy.copy, copy.deepcopy, saved, moved]
        ways += [lambda pca: pickle.loads(pickle.dumps(pca))]
        ways += [lambda pca: PCA().load_state_dict(pca.state_dict())]
        with self.lib.current():
            twin = ways[self.rng.integers(len(ways))](self.pca)
        self.go_on_with(twin, self.oracle)

    # The check

    def check(self, pca, oracle):
        svd, k, host = oracle.svd(), oracle.k, self.lib.host
        X, probe = self.lib.array(PROBE, self.dtype), PROBE.astype(self.dtype)
        # The methods come first, since reading an attribute must not matter to them.
        scores = host(pca.transform(X))
        found = {name: host(getattr(pca, name)) for name in ASSIGNABLE}
        axes = svd.axes[:k] * np.sign(np.sum(svd.axes[:k] * found["components_"], 1))[:, None]
        fitted = dict(zip(ASSIGNABLE, (axes, svd.mean, svd.variances[:k]), strict=True))
        if "components_" not in oracle.edits and not oracle.options["half_life"]:
            assert np.all(axes.max(axis=1) > -0.99 * axes.min(axis=1)), "signs"
        expected = fitted | oracle.edits
        for name in ASSIGNABLE:
            assert_close(found[name], expected[name], rtol=self.close, atol=self.close)
        assert pca.n_components_ == k
        assert pca.n_samples_ == np.count_nonzero(oracle.weights)
        shares = svd.variances[:k] / svd.variances.sum()
        assert_close(host(pca.explained_variance_ratio_), shares, rtol=self.close)

        axes, mean, variances = (expected[name] for name in ASSIGNABLE)
        plain = (probe - mean) / svd.scale @ axes.T
        wanted = plain / np.sqrt(variances) if oracle.options["whiten"] else plain
        assert_close(scores, wanted, atol=self.close * abs(wanted).max())
        if oracle.is_turned:
            with pytest.raises(ValueError, match="Assign explained_variance_"):
                pca.hotelling_t2(X)
        else:
            t2 = np.sum(plain**2 / variances, axis=1)
            assert_close(host(pca.hotelling_t2(X)), t2, atol=self.close * t2.max())


STEPS_TO_TAKE = [
    *(Run.fit, Run.batch, Run.batch, Run.failed_batch, Run.merge),
    *(Run.refit, Run.truncate, Run.change_a_parameter, Run.change_a_parameter),
    *(Run.flip, Run.move_the_mean, Run.change_the_variances, Run.turn),
    *(Run.keep_the_leading_rows, Run.duplicate, Run.duplicate, Run.duplicate),
]


@pytest.mark.parametrize("seed", range(40))
def test_a_sequence_of_calls(lib, dtype, seed):
    rng = np.random.default_rng(seed)
    run = Run(lib, dtype, rng)
    for step in rng.choice(STEPS_TO_TAKE, STEPS):
        print(step.__name__)  # pytest shows these if the test fails.
        step(run)
        if rng.random() < 0.5:  # Unread batches stay in their buffer.
            run.check(run.pca, run.oracle)
    for pca, oracle in [(run.pca, run.oracle), *run.left_behind]:
        run.check(pca, oracle)
