"""The .npz format."""

import io
import json
import os
import struct
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_iris

from anypca import PCA, NotFittedError, analysis
from anypca._interop.format import PARAMETERS
from conformance.oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate, signed

from .counting import allocating_less_than

X = load_iris().data
FIXTURES = Path(__file__).parent / "saved_models"


@pytest.fixture
def path(tmp_path):
    PCA(2).fit(X).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


def rewrite(path, change):
    with np.load(path, allow_pickle=False) as archive:
        entries = dict(archive)
    header = json.loads(entries["anypca"].item())
    change(header, entries)
    np.savez(path, **entries | {"anypca": json.dumps(header)})


def test_a_version_1_file_opens_whole():
    """PCA(2, whiten=True, scale=True), fitted on the iris frame. Never rewrite it."""
    pca = PCA.load(FIXTURES / "version_1.npz")
    assert pca.get_params() == PCA(2, whiten=True, scale=True).get_params()
    assert list(pca.feature_names_in_) == load_iris().feature_names
    assert (pca.n_samples_, pca.solver_) == (150, "covariance_eigh")
    assert_close(np.sqrt(pca.explained_variance_), [1.7083611, 0.9560494], atol=1e-7)
    fresh = PCA(2, whiten=True, scale=True).fit(X)
    for method in ("transform", "score_samples", "outliers"):
        found, expected = (getattr(model, method)(X) * 1.0 for model in (pca, fresh))
        assert_close(found, expected, atol=1e-10)
    assert_one_read_accurate(pca.partial_fit(X + 1), np.vstack([X, X + 1]))


def test_a_version_1_stream_is_solved_and_goes_on():
    """One weighted batch of iris, in units so small that the moments have their own."""
    pca, tiny = PCA.load(FIXTURES / "version_1_stream.npz"), X * 2.0**-470
    weights = 1 + np.arange(150) % 3
    assert pca.get_params() == PCA(3, random_state=7).get_params()
    assert pca.n_samples_ == 150
    assert_one_read_accurate(pca, tiny, weights)
    pca.partial_fit(3 * tiny)
    assert_one_read_accurate(pca, np.r_[tiny, 3 * tiny], np.r_[weights, [1] * 150])


def test_a_version_1_stack_opens_whole():
    """One model for each species of iris, in float32."""
    pca = PCA.load(FIXTURES / "version_1_stack.npz")
    assert pca.get_params() == PCA(2, batched=True, whiten=True).get_params()
    stack = X.reshape(3, 50, 4).astype(np.float32)
    scores = pca.transform(stack)
    assert (pca.components_.dtype, pca.n_samples_) == (np.float32, 50)
    for index, svd in enumerate(map(SVD, stack)):
        axes, kept = signed(svd.axes[:2]), svd.variances[:2]
        for found, expected in [
            (pca.components_, axes),
            (pca.mean_, svd.mean),
            (pca.explained_variance_, kept),
            (pca.explained_variance_ratio_, kept / svd.variances.sum()),
            (pca.singular_values_, np.sqrt(49 * kept)),
            (pca.noise_variance_, svd.variances[2:].mean()),
            (scores, svd.standardised @ axes.T / np.sqrt(kept)),
        ]:
            assert_close(found[index], expected, rtol=1e-6, atol=1e-6)


def test_a_version_1_krylov_fit_opens_whole():
    """Rows 1 ± diag(0.9 ** j), truncated, and then given other parameters."""
    pca, steps = PCA.load(FIXTURES / "version_1_krylov.npz"), 0.9 ** np.arange(80)
    assert pca.get_params() == PCA(5, svd_solver="krylov").get_params()
    assert (pca.solver_, pca.n_components_) == ("krylov", 2)
    rows = 1 + np.r_[np.diag(steps), -np.diag(steps)]
    assert_accurate(pca.set_params(n_components=2, whiten=False), rows)
    assert_close(pca.transform(rows), rows[:, :2] - 1, atol=1e-7)

    # The estimated tail sets the limit of Q: about 2.4 times its mean, at 0.5%.
    mean_q = 2 * np.sum(steps[2:] ** 2) / 159
    probes = 1 + np.sqrt(mean_q * np.array([[2], [3]])) * np.eye(80)[-1]
    assert list(pca.outliers(probes)) == [False, True]


def test_a_version_1_imputed_fit_opens_whole():
    """Iris without every seventh cell. No closed form, so the file is the oracle."""
    path = FIXTURES / "version_1_imputed.npz"
    pca = PCA.load(path)
    with np.load(path) as archive:
        stored = {name.removeprefix("model."): x for name, x in archive.items()}
    assert pca.get_params() == PCA(2, missing="impute", scale=True).get_params()
    for name, found in {
        "components": pca.components_,
        "mean": pca.mean_,
        "scale": pca.scale_,
        "variances": pca.explained_variance_,
        "ratios": pca.explained_variance_ratio_,
        "singular_values": pca.singular_values_,
        "noise_variance": pca.noise_variance_,
    }.items():
        assert np.array_equal(found, stored[name])
    scores = (X - stored["mean"]) / stored["scale"] @ stored["components"].T
    assert_close(pca.transform(X)[["pca0", "pca1"]].to_numpy(), scores, atol=1e-12)


@pytest.mark.parametrize("old", sorted(FIXTURES.glob("*.npz")), ids=lambda p: p.stem)
def test_saving_a_loaded_file_loses_nothing(old, path):
    PCA.load(old).save(path)
    with np.load(old) as before, np.load(path) as after:
        assert sorted(before) == sorted(after)
        old, new = (json.loads(file["anypca"].item()) for file in (before, after))
        if old["version"] >= 3:
            old["arrays"], new["arrays"] = sorted(old["arrays"]), sorted(new["arrays"])
            assert old | {"version": 4} == {key: new[key] for key in old}
            assert all(np.array_equal(before[name], after[name]) for name in old["arrays"])
            return
        if old.pop("version") == 1 and (moments := old["moments"]):
            was, now = moments.pop("mass"), new["moments"].pop("mass")
            total = now["heaviest"] + now["others"]
            typical = (now["heaviest"] + now["other_squares"]) * now["heaviest"] / total
            assert_close([now["rows"], total, typical], list(was.values()), rtol=1e-15)
        old["parameters"]["whiten"] = old["settings"]["whiten"]
        if grid := old.get("layout", {}).pop("grid", None):
            now, weights = (new["layout"]["grid"], old["parameters"].pop("feature_weight"))
            assert now["variables"][0]["dims"] == grid["dims"]
            for was, kept in zip(grid["coordinates"], now["coordinates"], strict=True):
                assert was.items() <= kept.items()
            saved_weights = new["parameters"]["feature_weight"]["data"]
            assert saved_weights == np.ravel(weights["data"]).tolist()
        del old["arrays"]  # compared above
        for key, held in old.items():
            kept = {name: new[key][name] for name in held} if type(held) is dict else new[key]
            assert kept == held
        for name in set(before) - {"anypca"}:
            np.testing.assert_array_equal(after[name], before[name], strict=True)


def test_the_schema_names_every_parameter():
    """A new parameter needs a new version, since older releases would refuse it."""
    assert set(PARAMETERS) == set(PCA().get_params())


@pytest.mark.parametrize(
    "pca",
    [
        PCA(np.int64(2), random_state=np.random.RandomState(0)),
        PCA(0.9, center=False).set_output(transform="pandas"),
        PCA(0),
        PCA(2, missing="impute"),
        PCA(2, batched=True),
    ],
)
def test_every_kind_of_model_round_trips(tmp_path, pca):
    data = X.reshape(3, 50, 4) if pca.batched else X * 1e-200
    scores = pca.fit_transform(data)
    pca.save(str(tmp_path / "no suffix"))
    loaded = PCA.load(tmp_path / "no suffix").transform(data)
    assert type(loaded) is type(scores)
    assert np.array_equal(loaded, scores)


@pytest.mark.parametrize("size", [np.float32(1e25), 1e200])
def test_an_overflowed_variance_round_trips(path, size):
    PCA(2).fit(X.astype(type(size)) * size).save(path)
    pca = PCA.load(path)
    assert np.all(np.isposinf([*pca.explained_variance_, pca.noise_variance_]))
    assert_accurate(pca, X.astype(type(size)) * size)


def test_a_truncated_model_whose_deviations_overflow_round_trips(path):
    rows = np.float32(3.3e38) * np.array([[1, 1], [-1, -1]], np.float32)
    PCA(2).fit(rows).truncate(1).save(path)
    assert_close(PCA.load(path).components_, [[0.5**0.5] * 2], atol=1e-7)


def test_parameters_set_after_the_fit_are_judged_by_the_next_fit(path):
    changed = {"n_components": 99, "scale": "no", "tol": [-1], "random_state": -1}
    PCA(2).fit(X).set_params(**changed).save(path)
    pca = PCA.load(path)
    assert pca.get_params() == PCA(**changed).get_params()
    with pytest.raises(ValueError, match="scale must be"):
        pca.fit(X)
    svd = SVD(X)
    assert_close(pca.transform(X), svd.standardised @ signed(svd.axes[:2]).T, atol=1e-9)


class Tagged(PCA):
    def __init__(self, n_components=None, tag=""):
        super().__init__(n_components)
        self.tag = tag


def test_a_subclass_keeps_its_own_parameters(path):
    Tagged(2, tag="iris").fit(X).save(path)
    assert Tagged.load(path).get_params() == {"n_components": 2, "tag": "iris"}
    with pytest.raises(ValueError, match=r"unknown parameters.*tag"):
        PCA.load(path)


def test_save_refuses_what_load_would(path):
    before, spoilt = path.read_bytes(), PCA(2).fit(X)
    spoilt.components_[0, 0] = np.nan
    with pytest.raises(ValueError, match=r"cannot be saved: model\.components"):
        spoilt.save(path)
    with pytest.raises(ValueError, match="cannot be saved: JSON cannot hold"):
        PCA(2).fit(X).set_params(tol={1}).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        PCA(3).fit(X).save(path)
    with pytest.raises(NotFittedError):
        PCA(3).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_permissions_and_links(path):
    path.chmod(0o600)
    link = path.with_name("latest.npz")
    link.symlink_to(path)
    PCA(3).fit(X).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert PCA.load(path).n_components_ == 3


@pytest.mark.parametrize("kept", [0, 2, 100, -30, -1])
def test_a_cut_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut short"):
        PCA.load(path)


def test_no_changed_byte_gives_a_wrong_model(path):
    whole, scores, messages = path.read_bytes(), PCA.load(path).transform(X), []
    for index in range(0, len(whole), 7):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 4]) + whole[index + 1 :])
        try:
            loaded = PCA.load(path)
        except ValueError as error:
            messages.append(str(error))
        else:  # a byte that zip does not use
            assert np.array_equal(loaded.transform(X), scores)
    assert sum(" is corrupt" in message for message in messages) > 0.95 * len(messages) > 0


@pytest.mark.parametrize(
    "change",
    [
        lambda header, entries: entries.pop("model.mean"),
        lambda header, entries: entries.update({"model.scale": np.ones(3)}),
        lambda header, entries: entries.update({"model.mean": np.array([{}] * 4)}),
        lambda header, entries: header.pop("settings"),
    ],
)
def test_a_file_whose_parts_do_not_fit(path, change):
    rewrite(path, change)
    with pytest.raises(ValueError, match="is corrupt"):
        PCA.load(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("version", 0),
        ("version", "1"),
        ("version", True),
        ("output", "colorsys"),  # transform imports the module of this name
        ("names", list("abcde")),
        ("names", "abcd"),
        ("names", [[1], [2], [3], [4]]),
        ("parameters", []),
        ("parameters.colour", "red"),
        ("settings.colour", "red"),
        ("settings.whiten", "no"),
        ("settings.n_components", 5),
        ("settings.n_components", 1.5),
        ("settings.tol", float("nan")),
        ("model.whiten", "no"),
        ("model.whiten", 1),
        ("model.solver", "guess"),
        ("model.n_samples", 1),
        ("moments", None),
        ("moments.mass.heaviest", 0.0),
        ("moments.mass.others", -1.0),
        ("moments.mass.other_squares", -1.0),
        ("moments.mass.rows", -150),
        ("weighted", None),
        ("layout.library", "colorsys"),
        ("layout.by_name", True),
        ("moments.result_bits", 16),
        ("arrays", []),
    ],
)
def test_a_header_value_outside_the_schema(path, key, value):
    *parents, last = key.split(".")
    named = "" if key == "version" else last
    rewrite(path, lambda head, _: reduce(dict.get, parents, head).update({last: value}))
    with pytest.raises(ValueError, match=rf"is corrupt \(.*{named}"):
        PCA.load(path)


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("moments.mass.total", -150.0, "total cannot be"),
        ("moments.mass.typical", -1.0, "typical cannot be"),
        ("moments.mass.count", -150, "count cannot be"),
        ("settings.whiten", "zca", "whiten cannot be"),
        ("settings.missing", "skip", "missing cannot be"),
        ("settings.whiten_ridge", 0.0, "unknown keys"),
        ("layout", None, "unknown keys"),
    ],
)
def test_a_version_1_file_is_held_to_version_1(path, key, value, fault):
    path.write_bytes((FIXTURES / "version_1.npz").read_bytes())
    *parents, last = key.split(".")
    rewrite(path, lambda head, _: reduce(dict.get, parents, head).update({last: value}))
    with pytest.raises(ValueError, match=fault):
        PCA.load(path)


def keys_in(record, parents=()):
    for key, value in record.items() if isinstance(record, dict) else enumerate(record):
        if isinstance(record, dict):
            yield (*parents, key)
        if isinstance(value, dict | list) and key not in ("parameters", "attrs"):
            yield from keys_in(value, (*parents, key))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_no_key_may_be_absent(path, version):
    path.write_bytes((FIXTURES / f"version_{version}.npz").read_bytes())
    whole, keys = path.read_bytes(), []
    rewrite(path, lambda header, _: keys.extend(keys_in(header)))
    assert ("settings", "scale") in keys
    for *parents, last in keys:
        path.write_bytes(whole)
        rewrite(path, lambda x, _, p=parents, k=last: reduce(getitem, p, x).pop(k))
        with pytest.raises(ValueError, match="is corrupt"):
            PCA.load(path)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("model.components", np.full((2, 4), np.nan)),
        ("model.components", np.full((2, 4), np.inf)),
        ("model.components", np.ones((1, 2, 4))),
        ("model.variances", np.array([1, np.nan])),
        ("model.variances", np.array([1.0, -1])),
        ("model.mean", np.ones(4, np.float32)),
        ("model.mean", np.ones(4, int)),
        ("model.noise_variance", np.ones(1)),
        ("model.colour", np.ones(4)),
        ("moments.scatter", np.ones((4, 3))),
        ("moments.squares", -np.ones((1, 4))),
        ("moments.unit", np.zeros((1, 4))),
    ],
)
def test_an_array_outside_the_schema(path, name, array):
    def change(header, entries):
        entries[name] = array
        header["arrays"] = list(entries.keys() - {"anypca"})

    rewrite(path, change)
    with pytest.raises(ValueError, match=rf"is corrupt .*{name}"):
        PCA.load(path)


def test_a_file_from_a_big_endian_machine(path):
    def swap(header, entries):
        entries |= {name: entries[name].astype(">f8") for name in header["arrays"]}

    rewrite(path, swap)
    assert_accurate(PCA.load(path), X)


def assert_refused_in_little_memory(path, message):
    with allocating_less_than(2**20), pytest.raises(ValueError, match=message):
        PCA.load(path)


def with_tail(path, cells, content, compression=zipfile.ZIP_STORED):
    """Declare this many discarded variances, a size that no other array contradicts."""
    start = io.BytesIO()
    layout = {"descr": "<f8", "fortran_order": False, "shape": (cells,)}
    np.lib.format.write_array_header_1_0(start, layout)
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if name.startswith("model.tail_"):
                new.writestr(name, start.getvalue() + content, compression)
            else:
                new.writestr(name, old.read(name))
    return start.tell()


def test_a_small_file_that_declares_a_huge_array(path):
    with_tail(path, 10**12, bytes(16))
    assert_refused_in_little_memory(path, r"is corrupt .*shape \(1000000000000,\)")


def test_a_zip_directory_that_backs_the_false_size(path):
    start = with_tail(path, 10**8, bytes(24))
    true, false = (struct.pack("<2I", *[start + size] * 2) for size in (24, 8 * 10**8))
    path.write_bytes(path.read_bytes().replace(true, false))
    assert_refused_in_little_memory(path, "is corrupt .*the entries claim")


def test_a_deflated_entry(path):
    with_tail(path, 10**6, bytes(8 * 10**6), zipfile.ZIP_DEFLATED)
    assert_refused_in_little_memory(path, "is corrupt .*is compressed")


def test_shapes_are_compared_before_any_array_is_read(path):
    rewrite(path, lambda _, entries: entries.update({"model.mean": np.ones(10**6)}))
    assert_refused_in_little_memory(path, r"is corrupt .*model\.mean\w* has shape")


@pytest.mark.parametrize(("start", "message"), [(b"", "foreign"), (b"PK\3\4", "cut short")])
def test_a_large_file_that_is_no_zip(path, start, message):
    path.write_bytes(start)
    os.truncate(path, 2**26)
    assert_refused_in_little_memory(path, f"is (a )?{message}")


def test_a_newer_file(path):
    rewrite(path, lambda header, entries: header.update(version=5))
    with pytest.raises(ValueError, match=r"version 5.*newer.*Upgrade"):
        PCA.load(path)


@pytest.mark.parametrize("write", [np.save, np.savez, np.savetxt])
def test_a_foreign_file(path, write):
    with path.open("wb") as file:
        write(file, X)
    with pytest.raises(ValueError, match="foreign file:"):
        PCA.load(path)


def test_file_objects_that_hold_no_single_model():
    PCA(2).fit(X).save(file := io.BytesIO())
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        PCA.load(file)
    with pytest.raises(TypeError, match="BytesIO"):
        PCA.load(file.getvalue())
    PCA(3).fit(X).save(file)
    with pytest.raises(ValueError, match="another archive"):
        PCA.load(io.BytesIO(file.getvalue()))


def test_a_version_2_file_opens_whole():
    """Iris on a 2×3 grid with an empty column and area weights. Never rewrite it."""
    pca, weights = PCA.load(FIXTURES / "version_2.npz"), np.array([1.0, 1, 2, 2])
    assert (pca.sample_axes, pca.missing, pca.whiten_ridge) == ("flower", "skip", 0.01)
    svd = SVD(SVD(X, scale=True).standardised * np.sqrt(weights))
    V, field = signed(svd.axes[:2]), np.full((150, 2, 3), np.nan)
    field[:, :, :2] = X.reshape(150, 2, 2)
    ridged = np.sqrt(svd.variances[:2] + 0.01 * svd.variances[0])
    expected = (svd.standardised @ V.T / ridged @ V).reshape(150, 2, 2)
    assert_close(pca.transform(field)[:, :, :2], expected, atol=1e-10)
    assert_close(pca.scale_[[0, 1, 3, 4]], X.std(axis=0, ddof=1), rtol=1e-12)
    assert list(pca.label(pca.mean_).part.values) == ["sepal", "petal"]
    whole = pca.partial_fit(field).refit(n_components=None)
    assert_close(whole.explained_variance_, svd.variances, rtol=1e-9)


def loaded_as_a_state_dict(path):
    """A state dict is a file's entries, and an array that names the device."""
    with np.load(path) as file:
        state = dict(file, anypca=file["anypca"].item(), device=np.zeros(0, "f4"))
    return PCA().load_state_dict(state)


@pytest.mark.parametrize("load", [PCA.load, loaded_as_a_state_dict])
class TestVersion3OpensWhole:
    def test_a_weighted_dataset(self, load):
        """Three of iris's columns, as two variables."""
        pca, svd = (load(FIXTURES / "version_3.npz"), SVD(X[:, :3], np.arange(150) % 3, scale=True))
        assert_close(pca.components_, signed(svd.axes[:2]), atol=1e-10)
        assert_close(pca.explained_variance_, svd.variances[:2], rtol=1e-10)
        mean = pca.label(pca.mean_)
        assert_close(mean.sepal.sel(side="width").item(), svd.mean[1], rtol=1e-12)
        assert (list(mean), mean.sepal.units) == (["sepal", "petal_length"], "cm")

    def test_an_unsolved_stream_with_a_half_life(self, load):
        """Iris with months for names. The first sign was flipped after 100 rows."""
        pca = load(FIXTURES / "version_3_stream.npz")
        svd = SVD(X, 0.5 ** (np.arange(150)[::-1] / 60))
        assert_close(pca.components_[0], -signed(svd.axes[:1])[0], atol=1e-10)
        assert_close(pca.explained_variance_, svd.variances[:2], rtol=1e-10)
        assert pca.label(pca.mean_).index.freqstr == "M"

    def test_a_model_from_arrays(self, load):
        pca = load(FIXTURES / "version_3_converted.npz")
        assert_close(pca.transform([[4.0, 5.0]]), [[5.0]], rtol=1e-12)
        assert not hasattr(pca, "explained_variance_")


@pytest.mark.parametrize("load", [PCA.load, loaded_as_a_state_dict])
class TestVersion4OpensWhole:
    def test_a_singular_model_with_survey_weights(self, load):
        """Iris and its rows' totals, with weights in thousands."""
        pca, table = load(FIXTURES / "version_4.npz"), np.c_[X, X.sum(axis=1)]
        weights = 1000.0 * (1 + np.arange(150) % 3)
        assert_close(pca.explained_variance_, SVD(table, weights).variances[:4], rtol=1e-10)
        assert np.isfinite(pca.score_samples(table)).all()
        assert pca.outliers(table + 1e-9 * np.eye(5)[4]).all()
        n = weights.sum() ** 2 / np.sum(weights**2)
        textbook = 4 * (n - 1) * (n + 1) / (n * (n - 4)) * stats.f.isf(0.01, 4, n - 4)
        assert_close(analysis.monitor(pca, table).t2_limit[0], textbook, rtol=0.01)

    def test_edits_and_the_rows_behind_them(self, load):
        """A stream of iris, with two components swapped, one flipped, and the mean zeroed."""
        pca, svd = load(FIXTURES / "version_4_edited.npz"), SVD(X)
        assert_close(pca.transform(X), X @ signed(svd.axes[[1, 0]]).T * [-1, 1], atol=1e-10)
        assert_close(pca.explained_variance_, svd.variances[[1, 0]], rtol=1e-10)
        assert_one_read_accurate(pca.refit(n_components=4), X)

    def test_rows_that_ranks_share(self, load):
        """100 rows of iris were reduced, and the other 50 are the rank's own."""
        pca = load(FIXTURES / "version_4_shared.npz")
        assert_one_read_accurate(pca, X)
        assert_one_read_accurate(pca.merge(pca), np.r_[X, X[100:]])


@pytest.mark.parametrize(
    "change",
    [
        lambda header, entries: header["layout"].update(shape=[3, 3]),
        lambda header, entries: header["layout"].update(sample_axes=[7]),
        lambda header, entries: header["layout"]["grid"].update(features=["a", "b"]),
        lambda header, entries: header["layout"]["grid"]["coordinates"][0].update(type="O"),
        lambda header, entries: header["layout"]["grid"]["coordinates"][0]["values"].pop(),
        lambda header, entries: header["settings"].update(whiten_ridge=-1.0),
        lambda header, entries: entries.update({"layout.empty": np.zeros(6)}),
        lambda header, entries: entries.update({"layout.weights": -np.ones(6)}),
    ],
)
def test_a_layout_that_does_not_fit(path, change):
    path.write_bytes((FIXTURES / "version_2.npz").read_bytes())
    rewrite(path, change)
    with pytest.raises(ValueError, match="is corrupt"):
        PCA.load(path)
