// The four dtypes as they lie in memory, and 16-byte access to them.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include "formulas.cuh"

namespace ewc {

using i64 = long long;
using float32 = float;
using float64 = double;
// Plain bits, because the compiler copies a class with constructors one member at a time.
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

EWC_INLINE float widen(float32 x) { return x; }
EWC_INLINE double widen(float64 x) { return x; }
EWC_INLINE float widen(float16 x) { return __half2float(__half(__half_raw{x.bits})); }
EWC_INLINE float widen(bfloat16 x) {
  return __bfloat162float(__nv_bfloat16(__nv_bfloat16_raw{x.bits}));
}

// All of these round to nearest, ties to even.
EWC_INLINE void narrow(float32& to, float x) { to = x; }
EWC_INLINE void narrow(float64& to, double x) { to = x; }
EWC_INLINE void narrow(float16& to, float x) { to.bits = __half_raw(__float2half_rn(x)).x; }
EWC_INLINE void narrow(bfloat16& to, float x) {
  to.bits = __nv_bfloat16_raw(__float2bfloat16_rn(x)).x;
}

struct alignas(16) Word { unsigned x, y, z, w; };

// N neighbours. Unless N is 1 they fill whole words, and their address is a multiple of 16.
template <class T, int N>
union Pack {
  T items[N];
  Word words[(N * sizeof(T) + 15) / 16];

  __device__ __forceinline__ void load(const char* from) {
    if constexpr (N == 1) {
      items[0] = *reinterpret_cast<const T*>(from);
    } else {
#pragma unroll
      for (int w = 0; w < N * sizeof(T) / 16; ++w) words[w] = reinterpret_cast<const Word*>(from)[w];
    }
  }

  __device__ __forceinline__ void store(char* to) const {
    if constexpr (N == 1) {
      *reinterpret_cast<T*>(to) = items[0];
    } else {
#pragma unroll
      for (int w = 0; w < N * sizeof(T) / 16; ++w) reinterpret_cast<Word*>(to)[w] = words[w];
    }
  }
};

}  // namespace ewc
