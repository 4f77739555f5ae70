// Enough of CUDA C++ for g++ to compile our kernels and the simpler ones of CuPy.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cassert>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "machine.h"

#undef __device__
#undef __global__
#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __CUDACC_VER_MAJOR__ 13

using std::abs, std::exp, std::isfinite, std::isinf, std::isnan, std::pow, std::signbit, std::sqrt;
template <class A, class B> static auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> static auto max(A a, B b) { return a < b ? b : a; }
// One thread runs at a time, so every access is ordered and atomic already.
static void __threadfence() {}
static unsigned atomicAdd(unsigned* at, unsigned n) { return std::exchange(*at, *at + n); }
#define __int_as_float(x) __builtin_bit_cast(float, unsigned(x))
#define __float_as_int(x) __builtin_bit_cast(int, float(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (unsigned long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, double(x))
#define __hiloint2double(high, low) __longlong_as_double(1ull * (high) << 32 | unsigned(low))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll

#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/math_constants.h>

// A kernel as the scheduler calls it, and each argument's size and NumPy kind.
template <auto KERNEL> struct Entry;
template <class... A, void (*KERNEL)(A...)>
struct Entry<KERNEL> {
  template <size_t... I> static void spread(void** values, std::index_sequence<I...>) {
    KERNEL(*static_cast<A*>(values[I])...);
  }
  static void run(void** values) { spread(values, std::index_sequence_for<A...>()); }
  static constexpr int sizes[] = {sizeof(A)..., 0};
  static constexpr char kinds[] = {(std::is_pointer_v<A>          ? 'u'
                                    : std::is_integral_v<A>       ? 'i'
                                    : std::is_floating_point_v<A> ? 'f' : 'V')..., 0};
};
#define EXPORT(name) extern "C" { const void* entry_##name[] = { \
    (void*)Entry<name>::run, Entry<name>::sizes, Entry<name>::kinds}; }
