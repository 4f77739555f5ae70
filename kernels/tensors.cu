// A formula over many dense tensors in one launch, or over one strided tensor.
// Besides the macros of visit.cuh, the launcher defines EWC_THREADS, EWC_CHUNK, EWC_ROWS,
// EWC_AXES, EWC_SCALARS and EWC_RESIDENT (the blocks that must fit on one multiprocessor).
// Descriptions arrive by value, so a step copies nothing to the device and a graph can record it.
#include "visit.cuh"

namespace ewc {

struct Row {
  i64 size;
  i64 end;  // the chunks in this row and all before it
  char* data[EWC_COLUMN_COUNT];
};
struct Table { Row rows[EWC_ROWS]; };

struct Axis { i64 length, strides[EWC_COLUMN_COUNT]; };
struct View { Row row; Axis axes[EWC_AXES]; };  // innermost axis first, strides in bytes

struct Scalars { Work values[EWC_SCALARS]; };

// Leaves the block's sum in parts[block]. The order is fixed, so the result repeats exactly.
EWC_INLINE void finish(double sum, double* parts) {
#if EWC_SUMS
  constexpr int GROUPS = 16;
  __shared__ double sums[EWC_THREADS];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x < GROUPS) {
    for (int t = threadIdx.x + GROUPS; t < EWC_THREADS; t += GROUPS) sum += sums[t];
    sums[threadIdx.x] = sum;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int t = 1; t < GROUPS; ++t) sum += sums[t];
    parts[blockIdx.x] = sum;
  }
#endif
}

}  // namespace ewc

extern "C" __global__ void __launch_bounds__(EWC_THREADS, EWC_RESIDENT)
ewc_dense(const ewc::Table table, ewc::i64 count, ewc::Scalars scalars, const double* factor,
          double* parts) {
  using namespace ewc;
  if (factor) scalars.values[0] *= Work(*factor);
  double sum = 0;
  for (i64 chunk = blockIdx.x; chunk < table.rows[count - 1].end; chunk += gridDim.x) {
    int row = 0;
    for (int last = count - 1; row < last;) {
      const int middle = (row + last) / 2;
      if (chunk < table.rows[middle].end) last = middle; else row = middle + 1;
    }
    char* data[EWC_COLUMN_COUNT];
    unsigned long long bits = 0;
#pragma unroll
    for (int k = 0; k < EWC_COLUMN_COUNT; ++k) {
      data[k] = table.rows[row].data[k];
      bits |= reinterpret_cast<unsigned long long>(data[k]);
    }
    const i64 begin = (chunk - (row ? table.rows[row - 1].end : 0)) * EWC_CHUNK;
    const i64 size = table.rows[row].size;
    const i64 end = begin + EWC_CHUNK < size ? begin + EWC_CHUNK : size;
    if (bits % 16 == 0) {
#pragma unroll 1
      for (i64 i = begin + threadIdx.x * EWC_WIDTH; i < end; i += EWC_THREADS * EWC_WIDTH)
        sum += visit_pack(data, i, end, scalars.values);
    } else {  // Views into one buffer, such as DDP's buckets, start anywhere.
#pragma unroll 2
      for (i64 i = begin + threadIdx.x; i < end; i += EWC_THREADS)
        sum += visit<1>(data, i, scalars.values);
    }
  }
  finish(sum, parts);
}

extern "C" __global__ void __launch_bounds__(EWC_THREADS, EWC_RESIDENT)
ewc_strided(const ewc::View view, ewc::i64 count, ewc::Scalars scalars, const double* factor,
            double* parts) {
  using namespace ewc;
  if (factor) scalars.values[0] *= Work(*factor);
  double sum = 0;
  const i64 first = i64(blockIdx.x) * EWC_THREADS + threadIdx.x;
  for (i64 i = first; i < view.row.size; i += i64(gridDim.x) * EWC_THREADS) {
    char* data[EWC_COLUMN_COUNT];
#pragma unroll
    for (int k = 0; k < EWC_COLUMN_COUNT; ++k) data[k] = view.row.data[k];
    i64 rest = i;
    for (int d = 0; d < count; ++d) {
      const i64 outer = d + 1 < count ? rest / view.axes[d].length : 0;
      const i64 index = rest - outer * view.axes[d].length;
#pragma unroll
      for (int k = 0; k < EWC_COLUMN_COUNT; ++k) data[k] += index * view.axes[d].strides[k];
      rest = outer;
    }
    sum += visit<1>(data, 0, scalars.values);
  }
  finish(sum, parts);
}
