// One formula on the elements of several arrays. The ElementwiseKernel's body calls this directly.
// The launcher defines:
//   EWC_WORK            the type of the arithmetic
//   EWC_COLUMNS(X)      X(index, type, is_written) for each array
//   EWC_APPLY(x, s)     the formula's call, on the values x[] and the scalars s[]
//   EWC_COLUMN_COUNT, EWC_SUMS and EWC_CHECKS (the formula's traits)
//   EWC_WIDTH           the elements in 16 bytes of the narrowest array
#include "memory.cuh"

namespace ewc {

using Work = EWC_WORK;

// Applies the formula to N elements from `index` on, and returns their sum if it is one.
// All loads come first, so that they are in flight together. Unused ones are compiled away.
template <int N, class W = Work>
EWC_INLINE W apply(char* const (&data)[EWC_COLUMN_COUNT], i64 index, const Work* scalars) {
#define EWC_LOAD(k, T, is_written) Pack<T, N> pack##k; pack##k.load(data[k] + index * sizeof(T));
#define EWC_WIDEN(k, T, is_written) W(widen(pack##k.items[n])),
#define EWC_NARROW(k, T, is_written) if (is_written) narrow(pack##k.items[n], x[k]);
#define EWC_STORE(k, T, is_written) if (is_written) pack##k.store(data[k] + index * sizeof(T));
  EWC_COLUMNS(EWC_LOAD)
  W sum = 0;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    W x[] = {EWC_COLUMNS(EWC_WIDEN)};
#if EWC_SUMS
    sum += EWC_APPLY(x, scalars);
#else
    EWC_APPLY(x, scalars);
#endif
    EWC_COLUMNS(EWC_NARROW)
  }
  EWC_COLUMNS(EWC_STORE)
  return sum;
}

// A consumer card runs float64 at 1/64 of the speed, so a pack is summed before it is widened.
// Only where that overflows is it done again in float64.
template <int N>
EWC_INLINE double visit(char* const (&data)[EWC_COLUMN_COUNT], i64 index, const Work* scalars) {
  const Work sum = apply<N>(data, index, scalars);
#if EWC_SUMS && !EWC_CHECKS
  if (sizeof(Work) == 4 && !isfinite(sum)) {
    double wide = 0;
#pragma unroll 1
    for (int n = 0; n < N; ++n) wide += apply<1, double>(data, index + n, scalars);
    return wide;
  }
#endif
  return sum;
}

// The pack at `index` of aligned arrays of `size` elements, or what is left of it.
EWC_INLINE double visit_pack(char* const (&data)[EWC_COLUMN_COUNT], i64 index, i64 size,
                             const Work* scalars) {
  if (index + EWC_WIDTH <= size) return visit<EWC_WIDTH>(data, index, scalars);
  double sum = 0;
#pragma unroll 1
  for (; index < size; ++index) sum += visit<1>(data, index, scalars);
  return sum;
}

}  // namespace ewc
