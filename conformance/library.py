"""Getting test data onto the backend under test, and results back."""

import importlib
from contextlib import nullcontext

import array_api_compat as compat
import numpy as np


class Library:
    def __init__(self, name, device, multiplies_in_tf32=False):
        self.multiplies_in_tf32 = multiplies_in_tf32
        self.module = importlib.import_module({"jax": "jax.numpy"}.get(name, name))
        self.xp = compat.array_namespace(self.module.zeros(1))
        info = self.xp.__array_namespace_info__()
        device = _find(info, device)
        probe = self.xp.asarray([0.0], dtype=self.xp.float32, device=device)
        self.device, self.array_type = compat.device(probe), type(probe)
        self.has_float64 = "float64" in info.dtypes(device=self.device)

    def array(self, values, dtype=None):
        values = np.array(values, dtype=dtype, order="C")
        own_type = getattr(self.xp, values.dtype.name)
        array = self.xp.asarray(values, dtype=own_type, device=self.device)
        if isinstance(array, np.ndarray):
            array.flags.writeable = False  # any write to the input then raises
        return array

    def current(self):
        """For a test's own arithmetic and unpickling, which CuPy does on the current
        device. Calls under test stay outside, so that they must enter it themselves.
        """
        return self.device if compat.is_cupy_namespace(self.xp) else nullcontext()

    def host(self, array):
        """A result as numpy, after checking that it stayed where its input was."""
        scalar = self.array_type is np.ndarray and isinstance(array, np.generic)
        assert scalar or isinstance(array, self.array_type)
        assert compat.device(array) == self.device
        if compat.is_cupy_array(array):
            return array.get()
        if compat.is_torch_array(array):
            return array.detach().cpu().numpy()
        if compat.is_jax_array(array) or compat.is_numpy_array(array):
            return np.asarray(array)
        return np.from_dlpack(array, device="cpu")


def _find(info, name):
    """The listed device whose text holds the name, or else the name itself."""
    if name is None or ":" in name or name in ("cpu", "cuda", "mps"):
        return name
    return next((device for device in info.devices() if name in str(device)), name)
