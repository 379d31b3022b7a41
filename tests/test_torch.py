"""Ambient settings, gradients and the module. They use CUDA too, where there is one."""

import copy
import gc
import io
import tracemalloc
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from anypca import PCA
from anypca._platform import backend
from anypca.nn import Projection
from conformance import datasets
from conformance.library import Library
from conformance.oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate, signed
from conformance.stand_in import StandIn
from conformance.test_singular import ridge_zca

DATA = datasets.decaying(3000, 100).astype(np.float32)


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def lib(request):
    return Library("torch", request.param)


def test_autocast_changes_nothing_and_is_left_on(lib):
    X = lib.array(DATA)
    expected = PCA(5).fit_transform(X)
    with torch.autocast(lib.device.type):
        assert torch.equal(PCA(5).fit_transform(X), expected)
        assert PCA(5).partial_fit(X).transform(X).dtype == torch.float32
        assert torch.is_autocast_enabled(lib.device.type)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_lowered_matmul_precision_is_made_up_for_and_left_as_found(lib, precision):
    X = lib.array(DATA)
    expected = PCA(5).fit_transform(X)
    torch.set_float32_matmul_precision(precision)
    try:
        pca = PCA(5)
        scores = pca.fit_transform(X)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_accurate(pca, DATA, lib=lib)
    assert_close(lib.host(scores), lib.host(expected), atol=1e-4)


def test_an_interrupt_during_the_probe_for_float64_is_raised(monkeypatch):
    X, probes, empty = torch.asarray(DATA).double(), [], torch.empty

    def interrupted_once(size, **options):
        if size in (0, (0,)):
            probes.append(options)
            if len(probes) == 1:
                raise KeyboardInterrupt
        return empty(size, **options)

    backend._torch_has_float64.cache_clear()
    backend._by_place.clear()
    monkeypatch.setattr(torch, "empty", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        PCA(5).fit(X)
    assert_accurate(PCA(5).fit(X), X.numpy())
    assert len(probes) == 2


@pytest.mark.parametrize(
    "parameters", [{"missing": "impute"}, {"n_components": 0.9}, {"svd_solver": "krylov"}], ids=str
)
def test_deterministic_algorithms_on_cuda(parameters):
    X = datasets.decaying(400, 8 if "missing" in parameters else 300)
    X = datasets.with_holes(X, 0.1 * ("missing" in parameters))
    pca = PCA(**{"n_components": 3} | parameters)
    expected = pca.fit(X).explained_variance_
    torch.use_deterministic_algorithms(True)
    try:
        with nullcontext() if torch.cuda.is_available() else StandIn("cuda:0"):
            found = pca.fit(torch.asarray(X, device="cuda:0")).explained_variance_.cpu()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(found.numpy(), expected, rtol=1e-8)


def test_transforming_keeps_no_memory():
    X = torch.asarray(DATA[:8])
    pca = PCA(2).fit(X)
    pca.transform(X)
    tracemalloc.start()
    for _ in range(500):
        pca.transform(X)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 50_000  # array-api-compat before 1.16 kept 810 bytes a call


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_activations_that_require_grad(lib, dtype):
    X = (lib.array(DATA) * 100 + 2500).to(dtype).requires_grad_()
    pca = PCA(5).fit(X, sample_weight=X[:, 0] * 0 + 1)
    assert_accurate(pca, lib.host(X.float()), lib=lib)
    assert not pca.components_.requires_grad
    assert X.grad is None
    pca.transform(X)[:, 0].sum().backward()
    assert torch.equal(X.grad[7], pca.components_[0].to(dtype))


def test_a_fit_in_inference_mode_still_transforms_with_gradients(lib):
    with torch.inference_mode():
        fits = [PCA(5).fit(lib.array(DATA)), PCA(5).partial_fit(lib.array(DATA))]
        assert fits[1].n_components_ == 5
    for pca in fits:
        X = lib.array(DATA[:4]).requires_grad_()
        pca.transform(X)[:, 0].sum().backward()
        assert torch.allclose(X.grad[0], pca.components_[0])


def test_a_data_loader_with_labels_and_a_bar(capsys):
    loader = DataLoader(TensorDataset(torch.asarray(DATA), torch.arange(3000)), 700)
    pca = PCA(5).fit_batches(loader, progress=True)
    assert_one_read_accurate(pca, DATA, lib=Library("torch", "cpu"))
    assert "5/5" in capsys.readouterr().err


def outputs(X, weights=None, **parameters):
    pca = PCA(2, differentiable=True, **parameters)
    scores = pca.fit_transform(X, sample_weight=weights)
    names = "components_ mean_ scale_ explained_variance_ explained_variance_ratio_"
    names += " singular_values_ noise_variance_"
    parts = [scores, pca.score_samples(X), *(getattr(pca, n) for n in names.split())]
    return torch.cat([part.reshape(-1) for part in parts])


@pytest.mark.parametrize("shape", [(9, 5), (5, 9), (2, 7, 4)])
@pytest.mark.parametrize(
    "parameters", [{}, {"scale": True, "whiten": True}, {"center": False, "scale": True}]
)
def test_gradcheck(lib, shape, parameters):
    X = lib.array(datasets.noise(*shape) + 3).requires_grad_()
    weights = lib.array(np.linspace(0.2, 1.1, shape[-2])).requires_grad_()
    parameters = parameters | {"batched": len(shape) > 2}
    assert torch.autograd.gradcheck(lambda x: outputs(x, **parameters), X)
    assert torch.autograd.gradcheck(lambda *x: outputs(*x, **parameters), (X, weights))


@pytest.mark.parametrize("shape", [(7, 4), (4, 6)])
@pytest.mark.parametrize("parameters", [{}, {"scale": True, "whiten": True}])
def test_second_derivatives(lib, shape, parameters):
    X = lib.array(datasets.noise(*shape) + 3).requires_grad_()
    weights = lib.array(np.linspace(0.2, 1.1, shape[0])).requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda *x: outputs(*x, **parameters), (X, weights), fast_mode=True
    )


def test_a_third_derivative_is_not_a_wrong_number(lib):
    X = lib.array(datasets.noise(7, 4)).requires_grad_()
    result = PCA(2, differentiable=True).fit(X).explained_variance_[0]
    for order in (1, 2, 3):
        (result,) = torch.autograd.grad(result.sum() ** 2, X, create_graph=True)
        assert result.isfinite().all() == (order < 3)
        result = result[0, 0]


def free_of_the_basis(X, k, **parameters):
    pca = PCA(k, differentiable=True, **parameters).fit(X)
    pca.components_ = pca.components_ * torch.tensor([-1.0] + [1] * (k - 1))[:, None].to(X)
    new = torch.asarray(datasets.noise(3, 4, seed=5)).to(X)
    parts = [pca.get_covariance(), pca.get_precision(), pca.score_samples(new)]
    parts += [pca.hotelling_t2(new), pca.q_residuals(new)]
    parts += [pca.inverse_transform(pca.transform(new))]
    return torch.cat([part.reshape(-1) for part in parts])


@pytest.mark.parametrize(
    ("deviations", "k"), [([2, 2, 1, 1], 2), ([3, 2, 2, 1], 3), ([1, 1, 1, 1], 4)]
)
def test_derivatives_at_ties(lib, deviations, k):
    X = lib.array(datasets.exact(9, 4, deviations)).requires_grad_()
    function = partial(free_of_the_basis, k=k, whiten=True)
    assert torch.autograd.gradcheck(function, X, fast_mode=True)
    # A smaller step would leave gaps so narrow that rounding rules the differences.
    assert torch.autograd.gradgradcheck(function, X, eps=1e-4, fast_mode=True)


def test_the_gradient_of_a_tied_covariance(lib):
    X = lib.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).requires_grad_()
    entry = PCA(differentiable=True).fit(X).get_covariance()[0, 1]
    found, expected = (torch.autograd.grad(y, X)[0] for y in (entry, X.T.cov()[0, 1]))
    assert torch.allclose(found, expected)


@pytest.mark.parametrize("saved", [{"whiten": True}, {"scale": True}, {}])
@pytest.mark.parametrize("built", [{"whiten": True, "scale": True}, {}])
def test_a_state_dict_holds_all_that_decides_the_output(saved, built):
    pca, module = (PCA(5, **saved).fit(DATA), PCA(5, **built).fit(DATA[:50]).as_torch_module())
    module.load_state_dict(pca.as_torch_module().state_dict())
    assert_close(module(torch.asarray(DATA)).numpy(), pca.transform(DATA), atol=1e-4)


@pytest.mark.parametrize("whiten", [False, True])
def test_a_state_dict_of_the_first_release_loads(whiten):
    svd, keys = SVD(DATA, scale=True), "mean mean_low scale components deviations"
    deviations = np.sqrt(svd.variances[:5])
    arrays = [svd.mean, 0 * svd.mean, svd.scale, svd.axes[:5], deviations]
    state = {f"0.{key}": torch.asarray(x) for key, x in zip(keys.split(), arrays, strict=True)}
    module = PCA(5, whiten=whiten, scale=True).fit(DATA[:50]).as_torch_module()
    torch.nn.Sequential(module).load_state_dict(state)
    expected = svd.standardised @ svd.axes[:5].T / (deviations if whiten else 1)
    assert_close(module(torch.asarray(DATA)).numpy(), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_masked_tensor():
    X = torch.asarray(DATA[:200, :10])
    masked = torch.masked.masked_tensor(X, X < 5.5)
    with pytest.raises(ValueError, match="masked"):
        PCA(2).fit(masked)
    found = PCA(2, missing="impute").fit_transform(masked)
    holed = torch.where(X < 5.5, X, torch.nan)
    assert torch.equal(found, PCA(2, missing="impute").fit_transform(holed))


def test_the_gradient_of_a_weight_of_zero(lib):
    X, weights = lib.array(datasets.noise(9, 4)), lib.array(np.arange(9.0))
    step = 1e-7 * (weights == 0).double()
    expected = (outputs(X, weights + step) - outputs(X, weights))[0] / 1e-7
    outputs(X, weights.requires_grad_())[0].backward()
    assert_close(float(weights.grad[0]), float(expected), rtol=1e-4)


def test_a_list_of_tensors_with_gradients_says_what_to_do():
    with pytest.raises(TypeError, match="stack"):
        PCA().fit(list(torch.ones(3, 2, requires_grad=True)))


@pytest.mark.parametrize("kind", ["dead columns", "tied discarded"])
def test_gradcheck_where_eigh_gives_nan(lib, kind):
    data = datasets.exact(9, 5, [3, 2, 1, 1, 1])
    if kind == "dead columns":
        data[:, 3:] = 0
    assert torch.autograd.gradcheck(outputs, lib.array(data).requires_grad_())


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("deviations", [[1, 1, 1], [1], []])
def test_gradients_stay_finite_with_kept_ties_and_nulls(lib, scale, deviations):
    X = lib.array(datasets.exact(9, 5, deviations) * [1, 1, 1, 1, 0]).requires_grad_()
    outputs(X, scale=scale, whiten=True).sum().backward()
    assert X.grad.isfinite().all()


def test_a_differentiable_fit_has_the_same_values_and_can_be_copied(lib):
    X = lib.array(DATA).requires_grad_()
    pca = PCA(0.5, differentiable=True).fit(X)
    assert pca.components_.requires_grad
    assert_accurate(copy.deepcopy(pca), DATA, lib=lib)


@pytest.mark.parametrize("fitted_in", [np.asarray, torch.asarray])
def test_the_module(fitted_in):
    pca = PCA(5, whiten=True, scale=True).fit(fitted_in(DATA))
    module, X = pca.as_torch_module(), torch.asarray(DATA[:600])
    expected = torch.asarray(pca.transform(fitted_in(DATA[:600])))
    assert list(module.parameters()) == []

    saved = io.BytesIO()
    torch.save(module.state_dict(), saved)
    other = PCA(5, whiten=True, scale=True).fit(DATA[:50]).as_torch_module()
    other.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    rows = {"x": {0: torch.export.Dim("rows", min=2)}}
    for run in (
        module,
        other,
        torch.vmap(module),
        torch.compile(module, fullgraph=True, backend="aot_eager"),
        torch.export.export(module, (X[:9],), dynamic_shapes=rows).module(),
    ):
        assert torch.allclose(run(X), expected, atol=1e-5)
    assert module.to(torch.float64)(X).dtype == torch.float64
    module.components.zero_()
    assert pca.components_.any()


def test_fit_under_vmap():
    X = torch.asarray(datasets.noise(3, 40, 6))
    scores = torch.vmap(lambda x: PCA(2).fit_transform(x))(X)
    assert torch.allclose(scores, PCA(2, batched=True).fit_transform(X))


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ((60, 8), {"whiten": True, "whiten_ridge": 0.1, "scale": True}),
        ((60, 2, 4), {"sample_axes": 0, "whiten": "zca"}),
        ((3, 8, 4, 5), {"sample_axes": (0, 2, 3), "feature_weight": np.arange(8)}),
        ((2, 30, 8), {"batched": True, "whiten": "zca"}),
    ],
)
def test_a_projection_from_its_state_alone(shape, parameters):
    X = torch.asarray(datasets.noise(*shape), dtype=torch.float32)
    pca = PCA(3, **parameters).fit(X)
    torch.save(pca.as_torch_module().state_dict(), saved := io.BytesIO())
    module = Projection.from_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    scores, close = pca.transform(X), {"atol": 1e-5, "equal_nan": True}
    for run in (
        module,
        torch.compile(module, fullgraph=True, backend="aot_eager"),
        torch.export.export(module, (X,)).module(),
        torch.fx.symbolic_trace(module),
    ):
        assert torch.allclose(run(X), scores, **close)
    assert torch.allclose(module.inverse(scores), pca.inverse_transform(scores), **close)
    with pytest.raises(ValueError, match="features of shape"):
        module(X[:1, :1] if "sample_axes" in parameters else X[..., :1])
    with pytest.raises(ValueError, match="lacks mean"):
        Projection.from_state_dict({})


def test_a_zca_state_turns_a_plain_module_into_zca():
    pca, module = PCA(5, whiten="zca").fit(DATA), PCA(5).fit(DATA).as_torch_module()
    module.load_state_dict(pca.as_torch_module().state_dict())
    assert_close(module(torch.asarray(DATA)).numpy(), pca.transform(DATA), atol=1e-4)


@pytest.mark.parametrize("deviations", [[3, 2, 2, 1], [1, 1, 1, 1], [4, 3, 2, 1]])
def test_zca_has_the_derivatives_of_an_inverse_square_root(lib, deviations):
    X = lib.array(datasets.exact(9, 4, deviations)).requires_grad_()
    ridge = 0.1 * (deviations[0] > deviations[1])  # a tied λ₁ has no derivative

    def whitened(X):
        pca = PCA(whiten="zca", whiten_ridge=ridge, differentiable=True)
        return torch.cat([pca.fit_transform(X), pca.inverse_transform(X)])

    assert torch.autograd.gradcheck(whitened, X, fast_mode=True)
    assert torch.autograd.gradgradcheck(whitened, X, eps=1e-4, fast_mode=True)


@pytest.mark.parametrize("scale", [False, True])
def test_gradients_through_axes_and_feature_weights(lib, scale):
    X = lib.array(datasets.noise(3, 5, 4)).requires_grad_()
    parameters = {"sample_axes": (0, 2), "feature_weight": [1, 2, 3, 4, 5], "scale": scale}
    assert torch.autograd.gradcheck(lambda x: outputs(x, **parameters), X, fast_mode=True)


@pytest.mark.parametrize("missing", ["raise", "skip"])
def test_an_ignored_row_of_nan_spoils_no_gradient(missing):
    X, mask = torch.asarray(datasets.noise(7, 4)), torch.arange(7) > 0
    X[0], gradients = torch.nan, []
    for rows, weights in [(X, None if missing == "skip" else mask), (X[1:], None)]:
        rows = rows.clone().requires_grad_()
        pca = PCA(2, missing=missing, differentiable=True)
        pca.fit_transform(rows, sample_weight=weights)[-6:].pow(3).sum().backward()
        gradients.append(rows.grad[-6:])
    assert torch.allclose(*gradients)


def test_a_projection_survives_a_cast_of_every_buffer():
    pca = PCA(2, whiten=True).fit(DATA)
    module, X = pca.as_torch_module().type(torch.float64), torch.asarray(DATA)
    for run in (module, Projection.from_state_dict(module.state_dict())):
        assert_close(run(X).numpy(), pca.transform(DATA), atol=1e-4)
    with pytest.raises(ValueError, match=r"shape \(1,\), not \(2,\)"):
        module.inverse(X[:, :1])


@pytest.mark.parametrize("k", [1, 2])
def test_float32_gradients_across_a_narrow_gap(k):
    sizes, gradients = torch.tensor([1.0001, 1, 0.5]).diag(), []
    for dtype in (torch.float32, torch.float64):
        X = torch.cat([sizes, -sizes]).to(dtype).requires_grad_()
        PCA(k, differentiable=True).fit(X).components_[0, 1].backward()
        gradients.append(X.grad.abs().max().item())
    assert_close(gradients, 1 / (2 * (1.0001**2 - 1)), rtol=1e-3)


@pytest.mark.parametrize("with_labels", [False, True])
def test_columns_that_a_loader_collated_are_not_taken_for_rows(with_labels):
    X = datasets.decaying(120, 60)
    rows = [(row, 0) for row in X.tolist()] if with_labels else X.tolist()
    loader, pca = torch.utils.data.DataLoader(rows, 60), PCA(2)
    with pytest.raises(ValueError, match=r"torch.stack\(batch, dim=1\)"):
        pca.fit_batches(loader)
    pca.fit_batches(torch.stack(x[0] if with_labels else x, dim=1) for x in loader)
    assert_close(pca.explained_variance_.numpy(), SVD(X).variances[:2], rtol=1e-9)


def test_the_module_of_a_stack_with_several_sample_axes():
    X = datasets.decaying(180, 8).reshape(3, 3, 20, 8)
    given = torch.tensor(X).transpose(2, 3)
    layer = PCA(batched=True, sample_axes=(1, 3)).fit(given).as_torch_module()
    svd = SVD(X[1].reshape(60, 8))
    expected = abs(svd.standardised @ svd.axes.T).reshape(3, 20, 8)
    assert_close(abs(layer(given)[1].numpy()), expected, atol=1e-9)
    assert_close(layer.inverse(layer(given)).numpy(), given.numpy(), atol=1e-9)


def test_a_stream_goes_through_a_safe_checkpoint(tmp_path):
    X = datasets.decaying(120, 8)
    torch.save({"pca": PCA(3).partial_fit(torch.tensor(X[:50])).state_dict()}, tmp_path / "a.pt")
    pca = PCA().load_state_dict(torch.load(tmp_path / "a.pt", weights_only=True)["pca"])
    found = pca.partial_fit(torch.tensor(X[50:])).explained_variance_
    assert_close(found.numpy(), SVD(X).variances[:3], rtol=1e-9)


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_vmap_over_single_rows(whiten):
    X = torch.tensor(datasets.decaying(60, 8))
    pca = PCA(whiten=whiten).fit(X)
    scores = torch.vmap(pca.transform)(X)
    assert_close(scores.numpy(), pca.transform(X).numpy(), atol=1e-12)
    assert_close(torch.vmap(pca.inverse_transform)(scores).numpy(), X.numpy(), atol=1e-9)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("whiten", "ridge"), [(False, 0.0), (True, 0.0), ("zca", 0.1)])
def test_the_module_runs_in_onnxruntime(tmp_path, whiten, ridge):
    onnxruntime = pytest.importorskip("onnxruntime")
    X = datasets.decaying(60, 8).astype(np.float32)
    layer = PCA(3, whiten=whiten, whiten_ridge=ridge).fit(X).as_torch_module().eval()
    rows, path = {0: torch.export.Dim("rows")}, tmp_path / "pca.onnx"
    torch.onnx.export(layer, (torch.asarray(X[:5]),), path, dynamic_shapes=(rows,), verbose=False)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": X})

    svd = SVD(X)
    axes, variances = signed(svd.axes[:3]), svd.variances[:3]
    expected = svd.standardised @ axes.T
    expected = expected / np.sqrt(variances + ridge * variances[0]) if whiten else expected
    assert_close(found, expected @ axes if whiten == "zca" else expected, atol=1e-4)


def test_ridge_zca_of_few_rows_as_a_module_and_compiled():
    rows, new = np.split(datasets.decaying(40, 60), [20])
    pca = PCA(whiten="zca", whiten_ridge=1e-3).fit(torch.tensor(rows))
    expected, module = ridge_zca(rows, new, 1e-3, False), pca.as_torch_module()
    released = {key: x for key, x in module.state_dict().items() if key != "discarded"}
    compiled = torch.compile(pca.transform, fullgraph=True, backend="aot_eager")
    for run in (module, Projection.from_state_dict(released), compiled):
        assert_close(run(torch.tensor(new)).numpy(), expected, atol=1e-8)
    assert_close(module.inverse(torch.tensor(expected)).numpy(), new, atol=1e-8)
