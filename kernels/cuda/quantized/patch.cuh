// A block takes a tile of 128 rows by 64 columns, and each thread a patch of 8 by 8 in it.
//
// A warp's patches are 4 down by 8 across. So it reads whole lines of x, and can write whole
// sectors of the transposed copy straight from registers, with no trip through shared memory.
#pragma once

#include "norm/chunk.cuh"

constexpr int kPatchRows = 8, kPatchesAcross = 8;
constexpr int kTileColumns = kPatchesAcross * kChunk;
constexpr int kTileRows = kThreads / kPatchesAcross * kPatchRows;
constexpr bool kWholePatches = kRowMultiple == kPatchRows;  // kRowMultiple divides the row count
static_assert(kChunk == kPatchRows && kTileRows == kRows && kTileColumns == kColumns);

struct Patch {
  i64 tile_row, first_row;
  int tile_column;
  ChunkPosition position;

  // The last rows come first, since the kernel before has just left those in L2.
  static DEVICE Patch of_this_thread() {
    const u32 tile = gridDim.x - 1 - blockIdx.x;
    const i64 tile_row = i64{tile / kTilesAcross} * kTileRows;
    const int tile_column = tile % kTilesAcross * kTileColumns;
    const int column = tile_column + threadIdx.x % kPatchesAcross * kChunk;
    return {tile_row,
            tile_row + threadIdx.x / kPatchesAcross * kPatchRows,
            tile_column,
            {column, kTilesAcross * kTileColumns == kHidden || column < kHidden}};
  }

  DEVICE bool has_row(int r, i64 rows) const { return first_row + (kWholePatches ? 0 : r) < rows; }
  DEVICE ChunkPosition in_row(int r, i64 rows) const { return position.only_if(has_row(r, rows)); }
};

using PatchBytes = Packed<Fp8>[kPatchRows];

DEVICE void store_patch(Fp8* matrix, const Patch& patch, i64 rows, const PatchBytes& bytes) {
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) {
    store(matrix + (patch.first_row + r) * kHidden, patch.in_row(r, rows), bytes[r]);
  }
}

// Each square of 4 by 4 bytes takes two rounds of interleaving: of bytes, and then of pairs.
DEVICE void transpose(const PatchBytes& rows, PatchBytes& columns) {
#pragma unroll
  for (int down = 0; down < 2; ++down) {
#pragma unroll
    for (int across = 0; across < 2; ++across) {
      const auto word = [&](int r) { return rows[4 * down + r].words[across]; };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 upper = __byte_perm(word(0), word(1), half ? 0x7362 : 0x5140);
        const u32 lower = __byte_perm(word(2), word(3), half ? 0x7362 : 0x5140);
        columns[4 * across + 2 * half].words[down] = __byte_perm(upper, lower, 0x5410);
        columns[4 * across + 2 * half + 1].words[down] = __byte_perm(upper, lower, 0x7632);
      }
    }
  }
}

// Into a matrix of kHidden by `rows`.
DEVICE void store_transposed(Fp8* matrix, const Patch& patch, i64 rows, const PatchBytes& bytes) {
  PatchBytes columns;
  transpose(bytes, columns);
#pragma unroll
  for (int c = 0; c < kChunk; ++c) {
    Fp8* start = matrix + (patch.position.column + c) * rows + patch.first_row;
#pragma unroll
    for (int r = 0; r < kPatchRows; r += kRowMultiple) {
      if (patch.in_row(r, rows).has(c)) columns[c].write<kRowMultiple>(r, start + r);
    }
  }
}
