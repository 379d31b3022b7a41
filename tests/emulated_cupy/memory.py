"""Device pointers as numpy arrays, which is possible since devices are host memory."""

import ctypes

import numpy as np

# The keys are values of CUDA's `cudaDataType`.
FLOATS = {0: np.float32, 1: np.float64, 2: np.float16, 4: np.complex64, 5: np.complex128}


def vector(pointer, length, dtype):
    size = length * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype)


def matrix(pointer, rows, columns, leading, dtype):
    """In column-major order, with `leading` items from one column to the next."""
    if leading < max(rows, 1):
        raise ValueError(f"cuBLAS refuses a leading dimension of {leading} for {rows}.")
    items = vector(pointer, leading * (columns - 1) + rows, dtype)
    strides = (items.itemsize, items.itemsize * leading)
    return np.lib.stride_tricks.as_strided(items, (rows, columns), strides)


def pointers(pointer, count):
    """The array of pointers that a batched routine takes."""
    return vector(pointer, count, np.uint64).tolist()


def write_status(pointer, status):
    vector(pointer, 1, np.int32)[0] = status
