// As much of CUDA C++ as CuPy's generated kernels use. It comes before each of them.
#include <cassert>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "threads.h"

#define __constant__
#define __device__
#define __forceinline__ inline
#define __global__
#define __host__
#define __launch_bounds__(...)
// Blocks run one after another, so they can all use the same memory.
#define __shared__ static __attribute__((aligned(16)))

// CUDA has these in the global namespace, for float as well as for double.
using std::abs, std::exp, std::fabs, std::floor, std::fmax, std::fmin, std::isfinite,
    std::isinf, std::isnan, std::log, std::log2, std::pow, std::rint, std::signbit,
    std::sin, std::sqrt;

// CUDA's min and max return the other operand where one is NaN.
template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return b != b || a < b ? a : b;
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return b != b || a > b ? a : b;
}

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int bits) { return same_bits<float>(bits); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }

inline void __syncthreads() { wait_for_block(); }
inline void __syncwarp(unsigned mask = 0) { wait_for_warp(); }

// Every thread of the warp offers its value, and takes that of the given thread.
template <class T>
T shuffle(T value, unsigned from_thread) {
  memcpy(&shuffled[threadIdx.x], &value, sizeof value);
  wait_for_warp();
  memcpy(&value, &shuffled[from_thread], sizeof value);
  wait_for_warp();
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int partner_bits, int width = warpSize) {
  return shuffle(value, threadIdx.x ^ partner_bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  bool has_partner = threadIdx.x % width >= distance;
  return shuffle(value, has_partner ? threadIdx.x - distance : threadIdx.x);
}

// Only one thread runs at a time, so every operation is atomic.
template <class T, class Term>
T atomicAdd(T* total, Term term) {
  return std::exchange(*total, *total + term);
}
template <class T, class Other>
T atomicMax(T* largest, Other other) {
  return std::exchange(*largest, max(*largest, other));
}

// The standard library's complex numbers have the layout and the functions of Thrust's.
namespace thrust {
using std::complex;
}
using std::complex, std::conj;
template <class T>
bool isnan(complex<T> z) {
  return isnan(z.real()) || isnan(z.imag());
}

// Calls a kernel with the array of pointers to its arguments that a launch is given.
template <class... Types, size_t... Positions>
void call(void (*kernel)(Types...), void** arguments, std::index_sequence<Positions...>) {
  kernel(*static_cast<std::remove_cv_t<Types>*>(arguments[Positions])...);
}
template <class... Types>
void call(void (*kernel)(Types...), void** arguments) {
  call(kernel, arguments, std::index_sequence_for<Types...>{});
}
