"""A stand-in for a GPU: torch's CPU tensors, marked as being on another device.

It catches operands on mixed devices, trips through numpy and the calls that a real one
is known to refuse, and it counts the work that a real one would be sent.
It says nothing of times, or of a GPU's own arithmetic.
"""

import math
from collections import Counter

import array_api_compat.torch  # noqa: F401  (it must not be imported under the modes)
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MARK = "_stands_in"
UNREPEATABLE = ["bincount"] + ["cumsum"] * (torch.__version__ < "2.6")


def tensors_in(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


class StandIn(TorchFunctionMode):
    """A device such as "cuda:1". As "mps" it has no float64 and no `eigh`."""

    def __init__(self, name):
        super().__init__()
        self.device, self.downloads = torch.device(name), 0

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
                self.downloads += 1
                return marked[0].clone() if name == "cpu" else function(*arguments)
            self._require_possible(name, inputs, operands)

        lands_here = bool(marked)
        if options.get("device") is not None:
            lands_here = torch.device(options["device"]).type == self.device.type
            options["device"] = "cpu"
        result = function(*arguments, **options)
        made = list(result) if isinstance(result, tuple) else result
        for tensor in tensors_in(made) if lands_here else ():
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("The stand-in for MPS has no float64.")
            setattr(tensor, MARK, True)
        return result

    def _require_possible(self, name, arguments, operands):
        if name in ("numpy", "__array__"):
            raise TypeError(f"numpy cannot read a tensor on {self.device}.")
        on_host = [x for x in operands if x.ndim and not hasattr(x, MARK)]
        if on_host or any(isinstance(x, np.ndarray) for x in tree_leaves(arguments)):
            raise RuntimeError(f"{name} has operands on the host and on {self.device}.")
        if self.device.type == "mps":
            if name == "linalg_eigh":
                raise NotImplementedError("The stand-in for MPS has no eigh.")
            if name == "linalg_qr":
                raise MemoryError("MPS would allocate a square factor.")
        elif name == "linalg_eigh" and math.prod(operands[0].shape[:-2]) >= 2**15:
            raise RuntimeError("cuSOLVER would refuse so long a stack.")
        elif name in UNREPEATABLE and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{name} has no deterministic form on CUDA.")


class Work(TorchDispatchMode):
    """Counts each operation as one launch, though `eigh` and `sort` take many."""

    FREE = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "alias")
    READS = ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal")
    PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")

    def __init__(self, stand_in):
        super().__init__()
        self.stand_in, self.earlier_downloads = stand_in, stand_in.downloads
        self.operations, self.flops = Counter(), Counter()
        self.scalar_reads = self.bytes = 0

    @property
    def launches(self):
        return self.operations.total()

    @property
    def host_reads(self):
        return self.scalar_reads + self.stand_in.downloads - self.earlier_downloads

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result, name = (
            operator(*arguments, **options or {}),
            operator.overloadpacket.__name__,
        )
        if name in self.READS:
            self.scalar_reads += 1
        elif not (operator.is_view or name.startswith(self.FREE)):
            operands = tensors_in(arguments, options)
            self.operations[name] += 1
            distinct = {(x.data_ptr(), _bytes(x)) for x in operands}
            self.bytes += sum(size for _, size in distinct)
            self.bytes += sum(map(_bytes, tensors_in(result)))
            if name.rstrip("_") in self.PRODUCTS:
                self.flops[result.dtype] += 2 * result.numel() * operands[-2].shape[-1]
        return result


def _bytes(tensor):
    """A broadcast axis is read once."""
    lengths = (
        n if step else min(n, 1)
        for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(lengths) * tensor.element_size()
