"""Every rank runs these tests in step. `test_distributed.py` starts them."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from anypca import PCA, analysis
from anypca.distributed import all_reduce
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate

from .processes import join_group

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
RANK = join_group()
MESH = init_device_mesh("cpu", (3,))
SPLITS = {"uneven": [170, 200], "first empty": [0, 120], "one has all": [0, 300]}
X = datasets.decaying(300, 12) + 1e6 * (np.arange(300) >= 200)[:, None]


@pytest.fixture(scope="module", autouse=True)
def leave_the_group():
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def no_pickles_and_no_gathering(monkeypatch):
    for name in ("all_gather_object", "broadcast_object_list", "all_gather"):
        monkeypatch.delattr(dist, name)


def own(rows, edges=SPLITS["uneven"]):
    return torch.tensor(np.split(rows, edges)[RANK])


def sharded(rows, edges=SPLITS["uneven"]):
    whole = torch.tensor(rows)
    return DTensor.from_local(
        own(rows, edges), MESH, [Shard(0)], shape=whole.shape, stride=whole.stride()
    )


def assert_same_on_all_ranks(pca):
    assert type(pca.components_) is torch.Tensor
    largest = pca.components_.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    assert torch.equal(largest, pca.components_)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("unit", [1.0, 1e-145])
def test_all_reduce_is_the_fit_of_all_rows(split, weighted, unit):
    weights, edges = np.arange(300) % 4 * 0.5 if weighted else None, SPLITS[split]
    pca = PCA(3).partial_fit(
        own(X * unit, edges), sample_weight=own(weights, edges) if weighted else None
    )
    for _ in range(2):
        whole = all_reduce(pca)
        assert_one_read_accurate(whole.to(np), X * unit, weights)
        assert_same_on_all_ranks(whole)


def test_a_running_stream_is_reduced_again_without_counting_rows_twice():
    pca = PCA(3)
    for start in (0, 150):
        pca.partial_fit(own(X[start : start + 150], [50, 100]))
        assert all_reduce(pca).n_samples_ == start + 150
    assert pca.n_samples_ == 100


def test_a_rank_without_rows_gets_the_library_and_the_labels():
    frame = pd.DataFrame(X, columns=pd.date_range("2020", periods=12))
    whole = all_reduce(PCA(3).fit_batches([frame] * (RANK == 1)))
    assert whole.label(whole.mean_).index.equals(frame.columns)
    assert_one_read_accurate(whole, X)
    assert not hasattr(all_reduce(PCA(3)), "components_")


def test_a_group_of_some_ranks():
    group = dist.new_group([1, 2])
    if RANK:
        assert_one_read_accurate(all_reduce(PCA(3).fit(own(X)), group).to(np), X[170:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda odd: PCA(3).fit(own(X[:, odd:])), "equal width"),
        (lambda odd: PCA(3, scale=odd).fit(own(X)), "scale=False and True"),
        (lambda odd: PCA(3 + odd).fit_batches([own(X)] * (not odd)), "n_components"),
        (lambda odd: PCA(3).fit(own(X)).truncate() if odd else PCA(3).fit(own(X)), "no moments"),
        (lambda odd: None if odd else PCA(3), "takes a PCA"),
        (lambda odd: PCA(3, feature_weight=2) if odd else PCA(3).fit(own(X)), "feature_weight"),
        (
            lambda odd: PCA(3).fit(pd.DataFrame(X).iloc[:, :: -1 if odd else 1] if RANK else X),
            "another order",
        ),
    ],
)
def test_an_error_in_all_reduce_is_raised_on_all(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        all_reduce(make(RANK == 2))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("weights_as", ["none", "sharded", "whole"])
def test_a_dtensor_is_fitted_where_it_lies(split, how, weights_as):
    weights = None if weights_as == "none" else np.arange(300) % 4
    given = sharded(weights, SPLITS[split]) if weights_as == "sharded" else weights
    rows = sharded(X, SPLITS[split])
    pca = getattr(PCA(3), how)(rows, sample_weight=given)
    (assert_accurate if how == "fit" else assert_one_read_accurate)(pca.to(np), X, weights)
    assert_same_on_all_ranks(pca)
    scores = pca.transform(rows)
    assert (scores.shape, scores.placements) == ((300, 3), rows.placements)
    for result, expected in [
        (scores, pca.transform(local := rows.to_local())),
        (pca.inverse_transform(scores), local - pca.residuals(local)),
        (pca.q_residuals(rows), pca.q_residuals(local)),
    ]:
        assert_close(result.to_local().numpy(), expected.numpy(), atol=1e-6)


@pytest.mark.parametrize("shape", [(1500, 1400), (60, 400)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_krylov_and_wide_data(shape, dtype):
    data = datasets.decaying(*shape).astype(dtype)
    pca = PCA(5, svd_solver="krylov", random_state=RANK).fit(sharded(data, [0, 40]))
    assert pca.solver_ == "krylov"
    assert_accurate(pca.to(np), data)
    assert_same_on_all_ranks(pca)


@pytest.mark.parametrize("option", ["skip", "impute", "impute by factors", "half_life"])
def test_options_over_ranks(option):
    data = datasets.planted(300, 100 if "factors" in option else 12, 3, 0.3)
    parameters = {"half_life": 50} if option == "half_life" else {"missing": option.split()[0]}
    if option != "half_life":
        data = datasets.with_holes(data, 0.1 * ("impute" in option))
        data[:, 2] = data[250] = np.nan
    parameters["feature_weight"] = np.arange(data.shape[1])
    given = sharded(data.reshape(30, 10, -1), [0, 12])
    pca = PCA(3, scale=True, sample_axes=(0, 1), **parameters)
    scores = pca.fit_transform(given).to_local().numpy()
    alone = PCA(3, scale=True, **parameters).fit(data)
    expected = np.split(alone.transform(data).reshape(30, 10, 3), [0, 12])[RANK]
    np.testing.assert_allclose(scores, expected, atol=1e-7)
    assert_close(pca.score(given), alone.score(data), rtol=1e-9)


@pytest.mark.parametrize("how", ["fit", "partial_fit", "fit_transform"])
@pytest.mark.parametrize("fault", ["nan", "weight", "parameter", "bad parameter"])
def test_an_error_in_one_ranks_shard_is_raised_on_all(how, fault):
    pca, data, weights = PCA(3).partial_fit(sharded(X)), X.copy(), np.ones(300)
    data[180, 4], weights[250] = (np.nan if fault == "nan" else 0, -1 if fault == "weight" else 1)
    if "parameter" in fault:
        pca = PCA(3, scale=RANK == 1 and (fault == "parameter" or "yes"))
    message = {"nan": "NaN or infinity in column 4", "weight": "negative"}.get(fault, "scale")
    with pytest.raises(ValueError, match=message):
        getattr(pca, how)(sharded(data), sample_weight=sharded(weights))
    assert "parameter" in fault or pca.n_samples_ == 300


def test_a_score_that_fails_on_one_rank_fails_on_all():
    pca, data = PCA(3).fit(sharded(X)), X.copy()
    data[180, 4] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity in column 4"):
        pca.score(sharded(data))
    assert_close(pca.score(sharded(X)), pca.score(torch.tensor(X)), rtol=1e-9)


def test_other_placements_and_what_they_advise():
    replicated = distribute_tensor(torch.tensor(X), MESH, [Replicate()])
    pca = PCA(3).fit(replicated)
    assert_accurate(pca.to(np), X)
    assert pca.transform(replicated).placements == replicated.placements

    by_columns = replicated.redistribute(placements=[Shard(1)])
    with pytest.raises(ValueError, match=r"redistribute.*Shard\(dim=1\)"):
        PCA(3).fit(by_columns)
    by_rows = by_columns.redistribute(placements=[Shard(0)])
    assert_accurate(PCA(3, svd_solver="auto").fit(by_rows).to(np), X)
    with pytest.raises(ValueError, match='svd_solver="auto"'):
        PCA(3, svd_solver="gram_eigh").fit(by_rows)
    with pytest.raises(TypeError, match="full_tensor"):
        analysis.correlations(pca, by_rows, by_rows)
    found = analysis.correlations(pca, whole := by_rows.full_tensor(), whole)
    assert_close(
        abs(found[0, 0].item()), abs(np.corrcoef(X[:, 0], X @ SVD(X).axes[0])[0, 1]), rtol=1e-9
    )


def test_a_sharded_stack_is_refused_with_advice_that_works():
    stack = sharded(X.reshape(6, 50, 12), [2, 4])
    with pytest.raises(ValueError, match="to_local"):
        PCA(3, batched=True).fit(stack)
    found = PCA(3, batched=True).fit(stack.to_local()).explained_variance_[0]
    assert_close(found.numpy(), SVD(X[100 * RANK :][:50]).variances[:3], rtol=1e-7)


def test_a_sharded_dtensor_gives_no_gradients():
    with pytest.raises(TypeError, match="full_tensor"):
        PCA(3, differentiable=True).fit(sharded(X))


@pytest.mark.parametrize("resumed", [False, True])
def test_rows_that_all_ranks_share_are_counted_once(resumed):
    pca = PCA(3)
    for stop in (100, 200, 300):
        pca.partial_fit(own(X[stop - 100 : stop], [0, 30]))
        pca = all_reduce(PCA().load_state_dict(pca.state_dict()) if resumed else pca)
        assert_one_read_accurate(pca.to(np), X[:stop])
    assert all_reduce(pca).n_samples_ == pca.merge(pca).n_samples_ == 300


@pytest.mark.parametrize("placed", [sharded, lambda x: distribute_tensor(torch.tensor(x), MESH)])
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_a_model_of_dtensors_and_of_own_rows_can_be_reduced(placed, how):
    pca = getattr(PCA(3), how)(placed(X[:100]))
    pca.partial_fit(own(X[100:200], [0, 30])).partial_fit(placed(X[200:]))
    assert_one_read_accurate(all_reduce(pca).to(np), X)
    assert pca.partial_fit(placed(X[200:])).n_samples_ == 300 + [0, 30, 70][RANK]


def test_shared_parts_that_differ_are_different_rows():
    first, second = (all_reduce(PCA(3).partial_fit(own(x, [50, 100]))) for x in np.split(X, 2))
    assert_one_read_accurate(all_reduce([first, second, first.merge(second)][RANK]).to(np), X)


def test_a_shared_part_takes_the_mean_of_its_decays():
    rows, counts = datasets.decaying(130, 12), np.array([0, 10, 20])
    pca = PCA(3, half_life=20).fit(sharded(rows[:100], [30, 60]))
    whole = all_reduce(pca.partial_fit(own(rows[100:], [0, 10])))
    ages = [0.5 ** (np.arange(n)[::-1] / 20) for n in (100, *counts)]
    weights = np.concatenate([ages[0] * np.mean(0.5 ** (counts / 20)), *ages[1:]])
    assert_one_read_accurate(whole.to(np), rows, weights)


def test_edits_stay_behind_in_all_reduce():
    pca = PCA(3).partial_fit(own(X))
    pca.mean_[:] = 0
    assert_one_read_accurate(all_reduce(pca).to(np), X)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_weights_on_one_rank_are_an_error_on_all(how):
    with pytest.raises(ValueError, match="one kind of sample_weight"):
        getattr(PCA(3), how)(sharded(X), sample_weight=np.ones(300) if RANK == 1 else None)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_manuals_way_through_a_distributed_checkpoint(tmp_path, monkeypatch):
    from torch.distributed import checkpoint

    monkeypatch.undo()  # torch's checkpoints gather their plans.
    stateful = runpy.run_path(str(EXAMPLES / "distributed_checkpoint.py"))["StatefulPCA"]
    dist.broadcast(text := torch.tensor([*bytes(tmp_path).ljust(500)]), 0)
    folder = bytes(text.tolist()).decode().strip()
    pca = PCA(3).partial_fit(own(X[:200], [0, 30]))
    checkpoint.save({"pca": stateful(pca)}, checkpoint_id=folder)
    checkpoint.load({"pca": stateful(resumed := PCA())}, checkpoint_id=folder)
    assert_one_read_accurate(all_reduce(resumed.partial_fit(own(X[200:], [50, 60]))).to(np), X)
