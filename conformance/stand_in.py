"""A stand-in for a GPU: torch's CPU tensors, marked as being on another device.

It catches operands on mixed devices, trips through numpy and the calls that a real one
is known to refuse. It takes float32 products and `eigh` in the worst way that a real one
may, and it counts the work that a real one would be sent. It says nothing of times.
"""

import math
import os
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import array_api_compat.torch  # noqa: F401  (it must not be imported under the modes)
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from anypca._platform import device as facts

from . import gpu_arithmetic

MARK = "_stands_in"
UNREPEATABLE = ["bincount"] + ["cumsum"] * (torch.__version__ < "2.6")
PRODUCTS = ("matmul", "__matmul__", "mm", "bmm")
CARDS = {
    "consumer": SimpleNamespace(name="NVIDIA GeForce RTX 4090", major=8, minor=9),
    "data-centre": SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0),
}
# cuSOLVER is reported to take about this many values for each matrix, however small.
WORKSPACE_VALUES, FREE_BYTES = 68_000, 2**30


def leaves(tree):
    """Flatten arguments. torch's function for any kind of tree is far slower."""
    for x in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(x, (tuple, list, dict)):
            yield from leaves(x)
        else:
            yield x


def tensors_in(*trees):
    return [x for x in leaves(trees) if isinstance(x, torch.Tensor)]


def is_sparse(tensor):
    return tensor.layout != torch.strided


class StandIn(TorchFunctionMode):
    """A device such as "cuda:1". As "mps" it has no float64.

    `card` is a key of CARDS. `tf32` is None, "flag" to set torch's flag, or "hidden"
    for TF32 that no flag shows. Without `arithmetic`, products are the CPU's own,
    which is far quicker where only the work is counted.
    """

    def __init__(self, name, card="consumer", tf32=None, arithmetic=True):
        super().__init__()
        self.device, self.card = torch.device(name), CARDS[card]
        self.tf32, self.arithmetic = tf32, arithmetic
        self.free_bytes = FREE_BYTES
        self.downloaded = []  # the shapes of what went to the host

    def __enter__(self):
        self._undo = undo = ExitStack()
        undo.enter_context(
            patch.object(torch.cuda, "get_device_properties", lambda _=None: self.card)
        )
        undo.enter_context(patch.object(torch.cuda, "mem_get_info", lambda _: (self.free_bytes, 0)))
        if self.tf32 == "flag":
            torch.set_float32_matmul_precision("high")
            undo.callback(torch.set_float32_matmul_precision, "highest")
        # Each stand-in is a new device, whatever an earlier one of that name did.
        facts.probed.clear()
        undo.callback(facts.probed.clear)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._undo.close()

    @property
    def uses_tf32(self):
        flag = torch.get_float32_matmul_precision() != "highest"
        hidden = self.tf32 == "hidden" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
        return hidden or (flag and self.device.type == "cuda")

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        # A deep copy's second argument is its record of whatever was copied before.
        inputs = arguments[:1] if name == "__deepcopy__" else arguments
        operands = tensors_in(inputs, options)
        marked = [x for x in operands if hasattr(x, MARK)]
        if marked:
            if name == "__get__" and function.__self__.__name__ == "device":
                return self.device
            if name in ("cpu", "tolist"):
                self.downloaded.append(tuple(marked[0].shape))
                return marked[0].clone() if name == "cpu" else function(*arguments)
            self._require_possible(name, inputs, operands)

        lands_here = bool(marked)
        if options.get("device") is not None:
            lands_here = torch.device(options["device"]).type == self.device.type
            options["device"] = "cpu"
        result = function(*arguments, **options)
        if marked and name in PRODUCTS and self.arithmetic:
            self._round_as_a_gpu(result, *arguments)
        if marked and name == "linalg_eigh" and self.arithmetic and _has_values(result[1]):
            gpu_arithmetic.spoil_eigenvectors(*(x.detach().numpy() for x in result))
        for tensor in tensors_in(result) if lands_here else ():
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("The stand-in for MPS has no float64.")
            setattr(tensor, MARK, True)
        return result

    def _round_as_a_gpu(self, result, left, right):
        """Overwrite a product's values, which leaves its gradient as it was."""
        dense = not (is_sparse(left) or is_sparse(right))
        if result.dtype == torch.float32 and _has_values(result) and dense:
            left, right, values = (x.detach().numpy() for x in (left, right, result))
            right = right[:, None] if right.ndim == 1 else right
            found = gpu_arithmetic.product(np.atleast_2d(left), right, self.uses_tf32)
            values[...] = found.reshape(values.shape)

    def _require_possible(self, name, arguments, operands):
        if name in ("numpy", "__array__"):
            raise TypeError(f"numpy cannot read a tensor on {self.device}.")
        on_host = [x for x in operands if x.ndim and not hasattr(x, MARK)]
        if on_host or any(isinstance(x, np.ndarray) for x in leaves(arguments)):
            raise RuntimeError(f"{name} has operands on the host and on {self.device}.")
        if name in (*PRODUCTS, "_sparse_mm") and all(map(is_sparse, operands)):
            raise RuntimeError("cuSPARSE has insufficient resources for a sparse square.")
        if self.device.type == "mps":
            if name == "linalg_qr":
                raise MemoryError("MPS would allocate a square factor.")
        elif name == "linalg_eigh" and _workspace(operands[0]) > FREE_BYTES:
            raise torch.OutOfMemoryError("cuSOLVER's workspace would not fit.")
        elif name in UNREPEATABLE and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{name} has no deterministic form on CUDA.")


def _has_values(tensor):
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _workspace(stack):
    return math.prod(stack.shape[:-2]) * WORKSPACE_VALUES * stack.element_size()


class Work(TorchDispatchMode):
    """Counts each operation as one launch, though `eigh` and `sort` take many."""

    FREE = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "alias")
    READS = ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal")
    PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")

    def __init__(self, stand_in):
        super().__init__()
        self.stand_in, self.earlier_downloads = stand_in, len(stand_in.downloaded)
        self.operations, self.flops = Counter(), Counter()
        self.scalar_reads = self.bytes = self.sparse_products = 0

    @property
    def launches(self):
        return self.operations.total()

    @property
    def host_reads(self):
        downloads = len(self.stand_in.downloaded) - self.earlier_downloads
        return self.scalar_reads + downloads

    @property
    def float64_share(self):
        return self.flops[torch.float64] / self.flops.total()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result, name = (operator(*arguments, **options or {}), operator.overloadpacket.__name__)
        if name in self.READS:
            self.scalar_reads += 1
        elif not (operator.is_view or name.startswith(self.FREE)):
            operands = tensors_in(arguments, options)
            self.operations[name] += 1
            if any(map(is_sparse, [*operands, *tensors_in(result)])):
                self.sparse_products += name in self.PRODUCTS
                return result
            distinct = {(x.data_ptr(), _bytes(x)) for x in operands}
            self.bytes += sum(size for _, size in distinct)
            self.bytes += sum(map(_bytes, tensors_in(result)))
            if name.rstrip("_") in self.PRODUCTS:
                self.flops[result.dtype] += 2 * result.numel() * operands[-2].shape[-1]
        return result


def _bytes(tensor):
    """A broadcast axis is read once."""
    lengths = (
        n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(lengths) * tensor.element_size()
