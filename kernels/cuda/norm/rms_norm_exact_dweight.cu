// Adds the terms dy * xhat of every row to an ExactSum, with no rounding.
//
// A block takes a strip of columns, one chunk per lane, and its warps take different rows. Each
// thread has bins of its own in shared memory, so the loop needs neither atomics nor barriers.
// Rows come through a ring, since the compiler sinks plain loads to just before their use.
#include "norm/exact_bins.cuh"
#include "norm/formulas.cuh"
#include "norm/ring.cuh"
#include "norm/row_address.cuh"

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStripColumns = kWarpSize * kChunk;
static_assert(kTileRows <= kWarpSize, "one lane loads each row's rstd");
static_assert(kStripColumns <= kThreads, "one thread flushes each column");

// The thread comes last, so that no choice of bins makes two lanes meet in a bank.
using Bins = u64[kBins][kChunk][kThreads];

DEVICE void add_terms(Bins& bins, NonFinite (&seen)[kChunk], const Floats& terms) {
  // Reading all before writing any lets the columns' round trips to shared memory overlap.
  u64 sums[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    sums[i] = bins[bin_of(terms.at[i])][i][threadIdx.x] + units_of(terms.at[i]);
    seen[i].note(terms.at[i]);
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) bins[bin_of(terms.at[i])][i][threadIdx.x] = sums[i];
}

// Each thread's chunk of kTileRows neighbouring rows. What lies outside reads as zero.
template <class T, int kAlignment>
struct Tile {
  static constexpr int kBytes = Packed<T>::kBytes, kPiece = smaller(kAlignment, kBytes);
  alignas(16) Packed<T> chunks[kTileRows][kThreads];

  DEVICE void request(const T* tensor, const Strides& strides, const Shape& shape, i64 first,
                      ChunkPosition position) {
    const int live_rows = min(max(shape.rows - first, i64{0}), i64{kTileRows});
    const T* row = RowIndex(first, shape).in(tensor, strides);
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      request_chunk(chunks[i][threadIdx.x], row, position.only_if(i < live_rows));
      row = kLevels == 1 ? row + strides.levels[0]
                         : RowIndex(first + i + 1, shape).in(tensor, strides);
    }
  }

  DEVICE Floats read(int row) const {
    Packed<T> chunk;
    chunk.template read<kBytes>(0, &chunks[row][threadIdx.x]);
    return chunk.unpack();
  }

  static DEVICE void request_chunk(Packed<T>& chunk, const T* row, ChunkPosition position) {
    if constexpr (kPiece < 4) {  // too narrow for cp.async
      chunk = load<kAlignment>(row, position);
    } else {
#pragma unroll
      for (int offset = 0; offset < kBytes; offset += kPiece) {
        const int element = offset / sizeof(T);
        copy_async<kPiece>(chunk.words + offset / 4, row + position.column + element,
                           position.has(element));
      }
    }
  }
};

struct Stage {
  Tile<Dy, kDyAlignment> dy;
  Tile<Normalized, kXAlignment> x;
};

struct Shared {
  Bins bins;
  Stage ring[kStages];
};
static_assert(sizeof(Shared) == kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    rms_norm_exact_dweight(const Dy* __restrict__ dy, Strides dy_strides,
                           const Normalized* __restrict__ x, Strides x_strides,
                           const float* __restrict__ rstd, i64* state, Shape shape) {
  extern __shared__ Shared shared[];
  Bins& bins = shared->bins;
  const int lane = threadIdx.x % kWarpSize, first_column = blockIdx.x * kStripColumns;
  const int column = first_column + lane * kChunk;

  const auto request = [&](int stage, i64 first) {
    shared->ring[stage].dy.request(dy, dy_strides, shape, first, {column, column < kHidden});
    shared->ring[stage].x.request(x, x_strides, shape, first, {column, column < kHidden});
    commit_copies();
  };
  const auto load_rstd = [&](i64 first) {
    return lane < kTileRows && first + lane < shape.rows ? rstd[first + lane] : 0.0f;
  };

  // The warps of a strip take tiles of rows in turn.
  const i64 start = (blockIdx.y * kWarps + team()) * kTileRows;
  const i64 step = gridDim.y * kWarps * kTileRows;
  float next_rstds = load_rstd(start);
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) request(stage, start + stage * step);
#pragma unroll
  for (int i = 0; i < kBins * kChunk; ++i) bins[i / kChunk][i % kChunk][threadIdx.x] = 0;

  NonFinite seen[kChunk];
  int stage = 0;
#pragma unroll 1
  for (i64 first = start; first < shape.rows; first += step) {
    const float rstds = next_rstds;
    next_rstds = load_rstd(first + step);
    request(stage == 0 ? kStages - 1 : stage - 1, first + (kStages - 1) * step);
    wait_for_copies<kStages - 1>();

    // The compiler cannot move a read of the ring past a write to the bins, so all come first.
    const Stage& tiles = shared->ring[stage];
    Floats terms[kTileRows];
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      terms[i] =
          tiles.dy.read(i) * rounded_if_asked(tiles.x.read(i) * __shfl_sync(kAllLanes, rstds, i));
    }
#pragma unroll
    for (const Floats& row : terms) add_terms(bins, seen, row);
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  wait_for_copies<0>();
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (column + i < kHidden) ExactColumn{state + column + i}.flush(seen[i]);
  }

  // One thread gathers a column's bins from all warps.
  __syncthreads();
  const int own = threadIdx.x;
  if (own >= kStripColumns || first_column + own >= kHidden) return;
  ExactColumn{state + first_column + own}.flush_bins([&](int bin) {
    u64 sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      sum += bins[bin][own % kChunk][warp * kWarpSize + own / kChunk];
    }
    return i64(sum);
  });
}
