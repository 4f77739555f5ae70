// The sum of squares over the samples of a batch, in one launch.
// The launcher defines EWC_SOURCE and EWC_TARGET (types), EWC_THREADS, EWC_AXES and EWC_WIDTH, the
// columns for each thread: 16 bytes' worth where every sample is dense and aligned, or else 1.
//
// A block is `lanes` threads wide and as deep as fits. blockIdx.x picks a tile of columns and
// blockIdx.y a slab of samples, so wide and tall batches both fill the chip. With several slabs
// each block leaves its sums in `parts`, and a tile's last block adds them up in a fixed order.
#include "memory.cuh"

namespace ewc {

using Source = EWC_SOURCE;
using Target = EWC_TARGET;
using Work = decltype(widen(Source()));
constexpr int WIDTH = EWC_WIDTH;
constexpr int RUN = 4;  // samples in flight for each thread, summed before they are widened

struct Axis { i64 length, stride; };  // innermost first, in bytes
struct Batch { i64 count, step, size, lanes, ndim; Axis axes[EWC_AXES]; };

// Adds up a block's depth. The threads at depth 0 hold the result.
EWC_INLINE void fold(double (&sums)[WIDTH], int lanes, int depth) {
  __shared__ double shared[WIDTH][EWC_THREADS];
  if (depth == 1) return;
#pragma unroll
  for (int n = 0; n < WIDTH; ++n) shared[n][threadIdx.x] = sums[n];
  __syncthreads();
  if (threadIdx.x < lanes) {
    for (int level = 1; level < depth; ++level) {
#pragma unroll
      for (int n = 0; n < WIDTH; ++n) sums[n] += shared[n][level * lanes + threadIdx.x];
    }
  }
  __syncthreads();
}

template <int ROWS>
EWC_INLINE void add_squares(double (&sums)[WIDTH], const char* from, i64 step) {
  Pack<Source, WIDTH> packs[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) packs[r].load(from + r * step);
#pragma unroll
  for (int n = 0; n < WIDTH; ++n) {
    Work sum = 0;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) sum += widen(packs[r].items[n]) * widen(packs[r].items[n]);
    sums[n] += sum;
  }
}

}  // namespace ewc

// Unless `keep`, counters[0] is set if a result is not finite. counters[1 + tile] counts finished slabs.
extern "C" __global__ void __launch_bounds__(EWC_THREADS, 4)
ewc_batch(const char* samples, const ewc::Batch batch, char* total, double scale, ewc::i64 keep,
          double* parts, unsigned* counters) {
  using namespace ewc;
  const int lanes = batch.lanes, depth = EWC_THREADS / lanes, level = threadIdx.x / lanes;
  const i64 column = (i64(blockIdx.x) * lanes + threadIdx.x % lanes) * WIDTH;
  const bool active = column < batch.size && level < depth;
  const bool leads = active && level == 0;
  double sums[WIDTH] = {};
  if (active) {
    i64 rest = column;
    for (int d = 0; d < batch.ndim; ++d) {
      const i64 outer = d + 1 < batch.ndim ? rest / batch.axes[d].length : 0;
      samples += (rest - outer * batch.axes[d].length) * batch.axes[d].stride;
      rest = outer;
    }
    const i64 jump = i64(gridDim.y) * depth;
    i64 row = i64(blockIdx.y) * depth + level;
    for (; row + (RUN - 1) * jump < batch.count; row += RUN * jump)
      add_squares<RUN>(sums, samples + row * batch.step, jump * batch.step);
    for (; row < batch.count; row += jump) add_squares<1>(sums, samples + row * batch.step, 0);
  }
  fold(sums, lanes, depth);

  if (gridDim.y > 1) {
    __shared__ bool last;
    if (leads) {
#pragma unroll
      for (int n = 0; n < WIDTH; ++n) parts[blockIdx.y * batch.size + column + n] = sums[n];
    }
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) last = atomicAdd(&counters[1 + blockIdx.x], 1u) == gridDim.y - 1;
    __syncthreads();
    if (!last) return;
    __threadfence();
    const volatile double* written = parts;  // by other blocks, so not through this one's cache
#pragma unroll
    for (int n = 0; n < WIDTH; ++n) sums[n] = 0;
    for (int slab = level; active && slab < gridDim.y; slab += depth) {
#pragma unroll
      for (int n = 0; n < WIDTH; ++n) sums[n] += written[slab * batch.size + column + n];
    }
    fold(sums, lanes, depth);
  }

  if (!leads) return;
  Pack<Target, WIDTH> result;
  if (keep) result.load(total + column * sizeof(Target));
#pragma unroll
  for (int n = 0; n < WIDTH; ++n) {
    result.items[n] = sums[n] * scale + (keep ? result.items[n] : 0);
    if (!keep && !isfinite(result.items[n])) counters[0] = 1;
  }
  result.store(total + column * sizeof(Target));
}
