// Adds the terms dy * xhat of every row to an ExactSum, with no rounding.
//
// A block takes a strip of a group's columns, one chunk per lane, and its warps take different
// rows. Each thread has bins of its own in shared memory, so the loop needs neither atomics nor
// block barriers. Rows come through a ring, since the compiler sinks plain loads to just before
// their use.
#include "norm/exact_bins.cuh"
#include "norm/ring.cuh"
#include "norm/row_address.cuh"
#include "norm/terms.cuh"

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStripColumns = kWarpSize * kChunk;
static_assert(kTileRows <= kWarpSize, "one lane copies each row's rstd");
static_assert(kTileRows % 4 == 0, "rstd is read four at a time");
static_assert(kStripColumns <= kThreads, "one thread flushes each column");

DEVICE u32 lane() { return threadIdx.x % kWarpSize; }
DEVICE u32 group() { return kGroups == 1 ? 0 : blockIdx.x / kSlabs; }
DEVICE u32 first_column() { return (blockIdx.x - group() * kSlabs) * kStripColumns; }
DEVICE i64 row_of(i64 token) { return token * kGroups + group(); }
DEVICE i64 tokens_of(const Shape& shape) { return u64(shape.rows) / kGroups; }

// The thread comes last, so that no choice of bins makes two lanes meet in a bank.
using Bins = u64[kBins][kChunk][kThreads];

// A term that is not finite adds a meaningless number, so the bins' sums may wrap.
DEVICE void add_terms(Bins& bins, Floats& sums_of_units, const Floats& terms) {
  constexpr u32 kBitsPerByte = (1u << kBinShift) / sizeof(bins[0]);
  static_assert(kBitsPerByte * sizeof(bins[0]) == 1u << kBinShift);

  // Reading all before writing any lets the columns' round trips to shared memory overlap.
  u64 *bin[kChunk], sums[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    u8* const first_bin = reinterpret_cast<u8*>(&bins[0][i][threadIdx.x]);
    bin[i] = reinterpret_cast<u64*>(first_bin + bin_bits_of(terms.at[i]) / kBitsPerByte);
    const float units = units_of(terms.at[i]);
    sums[i] = *bin[i] + __float2ll_rz(units);
    sums_of_units.at[i] += units;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) *bin[i] = sums[i];
}

// A warp's strip of kTileRows neighbouring tokens. What lies outside the tensor reads as zero.
//
// The lanes copy it together in the widest pieces that alignment allows, whoever will read them.
template <class T, int kAlignment>
struct alignas(kWidestAccess) Tile {
  static constexpr int kPieceColumns = kAlignment / sizeof(T);
  static constexpr int kRowPieces = kStripColumns / kPieceColumns;
  static_assert(kTileRows * kRowPieces % kWarpSize == 0, "every lane copies equally many pieces");

  T at[kTileRows][kStripColumns];

  DEVICE void request(const T* tensor, const Strides& strides, const Shape& shape, i64 first) {
#pragma unroll
    for (int piece = 0; piece < kTileRows * kRowPieces; piece += kWarpSize) {
      const u32 row = piece / kRowPieces + lane() / kRowPieces;
      const u32 offset = (piece % kRowPieces + lane() % kRowPieces) * kPieceColumns;
      const u32 column = first_column() + offset;
      const bool exists = row < tokens_of(shape) - first && column < kHidden;
      const T* source = RowIndex(row_of(first + row), shape).in(tensor, strides) + column;
      if constexpr (kAlignment >= 4) {
        copy_async<kAlignment>(&at[row][offset], source, exists);
      } else {  // too narrow for cp.async
        at[row][offset] = exists ? *source : T{};
      }
    }
  }

  DEVICE Floats read(int row) const {
    return load_vector<kChunk>(&at[row][lane() * kChunk]).unpack();
  }
};

struct NoTile {
  DEVICE void request(const Gate*, const Strides&, const Shape&, i64) {}
  DEVICE Floats read(int) const { return {}; }
};

using GateTile = Conditional<kHasGate, Tile<Gate, kGateAlignment>, NoTile>;

// As a base, an absent gate takes no room.
struct Stage : GateTile {
  Tile<Dy, kDyAlignment> dy;
  Tile<Normalized, kXAlignment> x;
  float rstd[kTileRows];
};

struct Shared {
  Bins bins;
  Stage rings[kWarps][kStages];
};
static_assert(sizeof(Shared) == kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    rms_norm_exact_dweight(const Dy* __restrict__ dy, Strides dy_strides,
                           const Normalized* __restrict__ x, Strides x_strides,
                           const Gate* __restrict__ gate, Strides gate_strides,
                           const float* __restrict__ rstds, i64* state, Shape shape) {
  extern __shared__ Shared shared[];
  Bins& bins = shared->bins;
  Stage* const ring = shared->rings[team()];
  const i64 tokens = tokens_of(shape);
  state += group() * kHidden;

  const auto request = [&](int stage, i64 first) {
    ring[stage].dy.request(dy, dy_strides, shape, first);
    ring[stage].x.request(x, x_strides, shape, first);
    ring[stage].GateTile::request(gate, gate_strides, shape, first);
    if (lane() < kTileRows) {
      copy_async<4>(&ring[stage].rstd[lane()], rstds + row_of(first + lane()),
                    lane() < tokens - first);
    }
    commit_copies();
  };

  // The warps of a strip take tiles of rows in turn.
  const i64 start = (blockIdx.y * kWarps + team()) * kTileRows;
  const i64 step = gridDim.y * kWarps * kTileRows;
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) request(stage, start + stage * step);
#pragma unroll
  for (int i = 0; i < kBins * kChunk; ++i) bins[i / kChunk][i % kChunk][threadIdx.x] = 0;

  Floats sums_of_units = {};
  int stage = 0;
#pragma unroll 1
  for (i64 first = start; first < tokens; first += step) {
    __syncwarp();  // every lane has read the stage that is refilled
    request(stage == 0 ? kStages - 1 : stage - 1, first + (kStages - 1) * step);
    wait_for_copies<kStages - 1>();
    __syncwarp();  // a lane has waited only for its own copies

    // The compiler cannot move a read of the ring past a write to the bins, so all come first.
    const Stage& tiles = ring[stage];
    float rstd[kTileRows];
#pragma unroll
    for (int i = 0; i < kTileRows; i += 4) load_floats<4>(&tiles.rstd[i], &rstd[i]);
    Floats terms[kTileRows];
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      const Terms own =
          terms_of(tiles.dy.read(i), tiles.x.read(i), tiles.GateTile::read(i), rstd[i]);
      terms[i] = own.dweighted * own.rounded_xhat;
    }
#pragma unroll
    for (const Floats& row : terms) add_terms(bins, sums_of_units, row);
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  wait_for_copies<0>();
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const u32 column = first_column() + lane() * kChunk + i;
    if (column < kHidden) ExactColumn{state + column}.flush_infinities(sums_of_units.at[i]);
  }

  // One thread gathers a column's bins from all warps.
  __syncthreads();
  const int own = threadIdx.x;
  if (own >= kStripColumns || first_column() + own >= kHidden) return;
  ExactColumn{state + first_column() + own}.flush_bins([&](int bin) {
    u64 sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      sum += bins[bin][own % kChunk][warp * kWarpSize + own / kChunk];
    }
    return i64(sum);
  });
}
