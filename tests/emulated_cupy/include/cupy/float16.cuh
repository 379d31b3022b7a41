// Takes the place of CuPy's header, with g++'s half-precision type for CUDA's.
#pragma once
#include "cupy/carray.cuh"

class float16 {
  _Float16 value;

 public:
  float16() {}
  template <class T>
  float16(T x) : value(static_cast<double>(x)) {}
  operator float() const { return value; }
};

inline bool isnan(float16 x) { return std::isnan(static_cast<float>(x)); }
inline bool isfinite(float16 x) { return std::isfinite(static_cast<float>(x)); }
