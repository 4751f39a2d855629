// The targets of every depth. One thread takes each token of the whole group, and counts what it
// finds ahead of it; those whose token is this rank's also write it out.
//
// Integer counts are added atomically. Sums of weights would then depend on the order of the
// blocks, so each block writes a row of its own, after the one that mtp_pack started.
#include "common/block.cuh"

struct Document {
  i64 start, end;
};

// The boundaries are known to be well formed, or there are none.
DEVICE Document document_at(i64 position, const Boundary* boundaries, i64 documents,
                            i64 global_length) {
  Document found = {0, global_length};
  for (i64 low = 0, high = documents; high - low > 1;) {
    const i64 middle = (low + high) / 2, boundary = boundaries[middle];
    if (boundary <= position) {
      low = middle, found.start = boundary;
    } else {
      high = middle, found.end = boundary;
    }
  }
  return found;
}

struct RankAndColumn {
  i64 rank, column;
};

DEVICE RankAndColumn locate(i64 position, Document document, i64 length, i64 ranks) {
  if constexpr (!kZigzag) return {position / length, position % length};
  const i64 chunk_length = (document.end - document.start) / (2 * ranks);
  const i64 chunk = (position - document.start) / chunk_length;
  const i64 column = document.start / ranks + (position - document.start) % chunk_length;
  return chunk < ranks ? RankAndColumn{chunk, column}
                       : RankAndColumn{2 * ranks - 1 - chunk, column + chunk_length};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    mtp_shift(const i64* __restrict__ words,  // [ranks, rows, length, 1 + kWeighted]
              i64 rows, i64 length, const Boundary* __restrict__ boundaries, i64 documents,
              const int* __restrict__ malformed, i64 rank, i64 ranks, i64 depth, Label* labels,
              TargetMask* mask, Count* counts) {
  const i64 global_length = ranks * length;
  const i64 row = grid_thread() / global_length, position = grid_thread() % global_length;
  // With malformed boundaries, a row is one document, so that every output is still written.
  const bool is_sound = *malformed == 0;
  const Document document =
      document_at(position, boundaries, is_sound ? documents : 0, global_length);
  const RankAndColumn home = locate(position, document, length, ranks);

#pragma unroll 1
  for (i64 shift = 0; shift <= depth; ++shift) {
    i64 word = 0;
    float weight = 0.0f;
    if (is_sound && row < rows && position + shift < document.end) {
      const RankAndColumn source = locate(position + shift, document, length, ranks);
      const i64 token = (source.rank * rows + row) * length + source.column;
      word = words[token * (1 + kWeighted)];
      weight = kWeighted ? __int_as_float(words[token * 2 + 1]) : word & 1;
    }
    if (shift > 0 && row < rows && home.rank == rank) {
      const i64 target = ((shift - 1) * rows + row) * length + home.column;
      labels[target] = static_cast<Label>(word >> 1);
      mask[target] = weight;
    }
    const float sum = block_sum(weight);
    if (threadIdx.x == 0 && kWeighted) {
      counts[(1 + blockIdx.x) * (depth + 1) + shift] = sum;
    } else if (threadIdx.x == 0) {
      atomicAdd(reinterpret_cast<u64*>(counts + shift), static_cast<u64>(sum));
    }
  }
}
