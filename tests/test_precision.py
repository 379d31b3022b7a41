"""Which products each kind of device is given, and those that make up for one."""

from contextlib import contextmanager
from types import SimpleNamespace

import array_api_strict
import jax
import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from anypca import PCA
from anypca._platform import device
from anypca._platform.backend import Backend, backend_of
from anypca._solve.products import square_in_slices
from conformance import datasets, gpu_arithmetic
from conformance.folded_casts import folding_casts
from conformance.library import Library
from conformance.oracle import SVD, assert_accurate, assert_close
from conformance.stand_in import StandIn, Work

ACTIVATIONS = datasets.like_activations(8192, 288)


@contextmanager
def counted(X, name="cuda:0", **kind):
    """X on a stand-in, and the work that is done on it."""
    with StandIn(name, arithmetic=False, **kind) as gpu:
        X = torch.asarray(X, device=gpu.device)
        with Work(gpu) as work:
            yield X, work


@pytest.mark.parametrize(
    ("name", "major", "minor", "fast"),
    [
        ("NVIDIA H100 80GB HBM3", 9, 0, True),
        ("NVIDIA H200", 9, 0, True),
        ("NVIDIA A100-SXM4-40GB", 8, 0, True),
        ("Tesla V100-SXM2-16GB", 7, 0, True),
        ("NVIDIA B200", 10, 0, True),
        ("NVIDIA H20", 9, 0, False),
        ("NVIDIA H20-3e", 9, 0, False),
        ("NVIDIA H800", 9, 0, False),
        ("NVIDIA H800 PCIe", 9, 0, False),
        ("GRID H800XM-80C", 9, 0, False),
        ("NVIDIA A800-SXM4-80GB", 8, 0, True),
        ("NVIDIA B300", 10, 3, False),
        ("NVIDIA GeForce RTX 4090", 8, 9, False),
        ("Tesla T4", 7, 5, False),
        ("AMD Radeon RX Vega", 9, 0, False),
        (None, 9, 0, False),  # Its properties cannot be read.
    ],
)
def test_the_kind_of_card_is_read_from_its_properties(name, major, minor, fast):
    with counted(ACTIVATIONS) as (X, work):
        work.stand_in.card = SimpleNamespace(name=name, major=major, minor=minor)
        PCA(4).fit(X)
    assert work.float64_share == 1 if fast else work.float64_share < 0.1
    # Sampling takes a QR, and a dither takes sines.
    assert bool(work.operations["linalg_qr"] + work.operations["sin"]) != fast
    card = SimpleNamespace(device_kind=name, compute_capability=f"{major}.{minor}")
    in_jax = Backend(jax.numpy, card, jax.numpy.float64, is_gpu=True)
    assert device.has_fast_float64(in_jax) == fast


JOBS = {
    "fit_transform": lambda X: PCA().fit_transform(X),
    "narrow": lambda X: PCA().fit(X[:, :100] * X[:, :100].std(0) ** -1 + 9 * X[:, :1]),
    "wide": lambda X: PCA(20).fit(X.mT),
    "stream": lambda X: PCA().fit_batches(X.bfloat16().split(100)).components_,
    "stack": lambda X: PCA(batched=True).fit(X.reshape(-1, 256, 32)),
}


@pytest.mark.parametrize("tf32", [None, "flag", "hidden"])
@pytest.mark.parametrize("job", JOBS)
def test_a_consumer_card_is_given_few_float64_products(job, tf32):
    with counted(ACTIVATIONS, tf32=tf32) as (X, work):
        JOBS[job](X)
    assert work.float64_share < 0.1


def test_float64_rows_get_float64_on_any_card():
    with counted(ACTIVATIONS.astype(float)) as (X, work):
        PCA(4).partial_fit(X).transform(X)
    assert work.float64_share == 1


def test_a_device_is_probed_once_for_each_state_of_its_flags():
    with counted(ACTIVATIONS[:1]) as (row, work):
        backend = backend_of(row)
        assert [device.operand_bits(backend) for _ in range(3)] == [24] * 3
        torch.set_float32_matmul_precision("high")
        try:
            assert [device.operand_bits(backend) for _ in range(3)] == [11] * 3
        finally:
            torch.set_float32_matmul_precision("highest")
        assert device.operand_bits(backend) == 24
    assert work.host_reads == 2


@pytest.mark.parametrize("bits", [24, 11, 8])
def test_a_cpu_takes_float64_only_if_it_honours_a_lowered_precision(monkeypatch, bits):
    types, matmul = [], torch.Tensor.__matmul__

    def rounded(x):
        unit = 2.0 ** (torch.frexp(x)[1] - bits)
        return torch.round(x / unit) * unit

    def rounding(left, right):
        types.append(left.dtype)
        if left.dtype == torch.float64:
            return matmul(left, right)
        return matmul(rounded(left).double(), rounded(right).double()).float()

    X = datasets.decaying(3000, 100).astype(np.float32)
    monkeypatch.setattr(torch.Tensor, "__matmul__", rounding)
    monkeypatch.setattr(device, "probed", {})
    torch.set_float32_matmul_precision("medium")
    try:
        scores = (pca := PCA(5)).fit_transform(torch.asarray(X))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (torch.float32 in types[1:]) == (bits == 24)  # The first is the probe.
    svd = assert_accurate(pca.to(np), X)
    assert_close(abs(scores.numpy()), abs(svd.standardised @ svd.axes[:5].T), atol=1e-4)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_tf32_on_a_device_without_float64(how):
    X = datasets.like_activations(2000, 64)
    with StandIn("mps", tf32="hidden"):
        lib = Library("torch", "mps")
        pca = getattr(PCA(), how)(lib.array(X)).partial_fit(lib.array(X))
        svd = assert_accurate(pca, np.r_[X, X], lib=lib)
        scores = lib.host(pca.transform(lib.array(X)))
    assert_close(scores[:, :9].var(axis=0, ddof=0.5), svd.variances[:9], rtol=2e-5)


@pytest.mark.parametrize("tf32", [None, "hidden"])
@pytest.mark.parametrize("rows", [1, 1000, 1024, 2053])
def test_products_of_slices_are_exact(tf32, rows):
    """Columns that are hardest on the slices' bounds, and an exact dependence."""
    rng = np.random.default_rng(0)
    spike = np.r_[2047.9, np.full(rows - 1, 1e-3)]
    halves = np.full(rows, 33 + 127.5 / 256)  # Both later slices are at their largest.
    X = np.c_[spike, halves, rng.normal(size=(rows, 4)) * [1e-9, 1, 1, 1e9], 0 * spike]
    X = np.c_[X, 4 * X[:, 3]].astype(np.float32)
    with StandIn("cuda", tf32=tf32) as gpu:
        found = square_in_slices(torch.asarray(X, device=gpu.device))[0].cpu().numpy()
    with StandIn("cuda", arithmetic=False) as gpu:
        in_another_order = square_in_slices(torch.asarray(X, device=gpu.device))[0].cpu()
    assert np.array_equal(found, in_another_order)
    exact = X.astype(float).T @ X
    sizes = np.sqrt(np.outer(*[np.diag(exact)] * 2))
    assert np.all(abs(found - exact) <= 4 * 2.0**-23 * sizes)
    assert np.array_equal(found[-1], 4 * found[3])


def test_the_imitation_rounds_as_it_claims():
    terms = np.r_[2.0**24, np.ones(4095)].astype("f4")[None]
    assert gpu_arithmetic.product(terms, np.ones((4096, 1), "f4")) == 2**24
    left = np.float32([[1 + 2**-10, 2**-12 + 2**-23]])
    assert gpu_arithmetic.product(left, np.eye(2, dtype="f4"), True).tolist() == [
        [1 + 2**-10, 2**-12 + 2**-22]
    ]
    truncated = gpu_arithmetic.product(np.float32([[2**24, 3]]), np.ones((2, 1), "f4"), True)
    assert truncated == 2**24 + 2


def test_a_fit_inside_jit_where_casts_are_folded():
    X = (8 * datasets.decaying(60, 8, mean=0) + 1e5).astype(np.float32)
    with jax.enable_x64(True), folding_casts():
        rounding = jax.jit(lambda x: x - jax.jit(lambda x: x.astype("f4"))(x).astype("f8"))
        assert rounding(jax.numpy.float64(0.1)) == 0, "the imitation does not fold"
        scores = jax.jit(lambda x: PCA(3).fit_transform(x))(jax.numpy.asarray(X))
    svd = SVD(X)
    assert_close(abs(np.asarray(scores)), abs(svd.standardised @ svd.axes[:3].T), atol=1e-5)


def test_traced_jax_arrays_count_as_being_on_its_gpu(monkeypatch):
    """Inside `jit`, an array names no device."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    X = datasets.like_activations(2048, 96)
    with jax.enable_x64(True):
        fit = jax.jit(lambda x: PCA().partial_fit(x).singular_values_)
        assert "f32[2,96,96]" in str(fit.trace(X).jaxpr), "no slices were taken"
        found, svd = np.asarray(fit(X)), SVD(X)
    expected = np.sqrt(svd.variances * 2047)
    assert_close(found, expected, rtol=5e-5, atol=1e-6 * expected[0])


@pytest.mark.parametrize("rows", [100, 1000, 4096])
def test_a_stream_without_float64_sends_only_square_results_to_the_host(rows):
    with StandIn("mps", arithmetic=False) as gpu:
        lib = Library("torch", "mps")
        pca = PCA().fit_batches(lib.array(ACTIVATIONS).split(rows))
        assert pca.n_samples_ == 8192
        assert max(map(np.prod, gpu.downloaded)) == 288**2
        assert_accurate(pca, ACTIVATIONS, lib=lib)


def test_so_does_one_in_jax(monkeypatch):
    sizes, asarray = [], np.asarray

    def recording(x, *arguments, **options):
        sizes.append(x.size if isinstance(x, jax.Array) else 0)
        return asarray(x, *arguments, **options)

    batches = [jax.numpy.asarray(x) for x in np.split(ACTIVATIONS, 2)]
    monkeypatch.setattr(np, "asarray", recording)
    pca = PCA().fit_batches(batches)
    assert max(sizes) == 288**2
    assert_accurate(pca, ACTIVATIONS, lib=Library("jax", None))


def test_a_float32_eigh_that_gives_up_is_repeated_on_the_host(monkeypatch):
    def failing(matrix):
        raise np.linalg.LinAlgError("too many repeated eigenvalues")

    monkeypatch.setattr(array_api_strict.linalg, "eigh", failing)
    lib = Library("array_api_strict", "no_float64")
    X = datasets.decaying(60, 8).astype(np.float32)
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


@pytest.mark.parametrize(
    ("release", "order", "calls"), [("2.11.0", 32, 2), ("2.11.0", 33, 0), ("2.12.0", 33, 2)]
)
def test_a_stack_goes_to_the_host_where_torch_would_loop(monkeypatch, release, order, calls):
    monkeypatch.setattr(torch, "__version__", TorchVersion(release))
    stack = datasets.noise(1000, 40, order)
    with counted(stack) as (X, work):
        found = PCA(2, batched=True).fit(X).singular_values_
        assert found.device.type == "cuda"
    assert work.operations["_linalg_eigh"] == calls  # The workspace takes two chunks.
    expected = np.linalg.svd(stack - stack.mean(axis=1, keepdims=True), compute_uv=False)
    assert_close(found.numpy(), expected[:, :2], rtol=1e-9)


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 40), (40, 1), (2, 2), (70, 33)])
def test_the_imitated_product_adds_its_terms_in_order(stack, m, n):
    left, right = (datasets.noise(*stack, 700, x, seed=x).astype("f4") for x in (m, n))
    in_order = np.cumsum(left[..., None] * right[..., None, :], axis=-3)[..., -1, :, :]
    assert np.array_equal(gpu_arithmetic.product(left.mT, right), in_order)
