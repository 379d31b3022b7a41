// Hides CuPy's header of this name, which needs CUDA. prelude.h has what kernels use.
