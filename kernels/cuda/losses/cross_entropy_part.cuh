// The part of a row of logits that one block takes. A row may start at any address, so it is
//
//     | head | vectors of part 0 | vectors of part 1 | ... | tail |
//
// where the vectors are aligned. The head and the tail are shorter than one, and go to one part.
#pragma once

#include "common/vector.cuh"
#include "losses/cross_entropy.cuh"

constexpr int kBatch = kLoads * kThreads;  // vectors that a block has in flight
static_assert(kVector <= kThreads);

struct RowPart {
  int head, tail;         // columns: where the vectors begin and end
  int first, end;         // this block's vectors
  bool in_head, in_tail;  // whether this thread has a column there

  DEVICE RowPart(const Logit* row, int width, int part, bool has_edges) {
    head = min(static_cast<int>(-reinterpret_cast<u64>(row) / sizeof(Logit) % kVector), width);
    const int vectors = (width - head) / kVector;
    tail = column_of(vectors);
    first = part * kPartVectors;
    end = min(first + kPartVectors, vectors);
    in_head = has_edges && threadIdx.x < head;
    in_tail = has_edges && tail + threadIdx.x < width;
  }

  DEVICE int column_of(int vector) const { return head + vector * kVector; }

  // This thread's vectors lie kThreads apart. Past the end it reads its first one again, so that no
  // branch comes between two loads.
  DEVICE void load_batch(const Logit* row, int vector,
                         PackedVector<Logit, kVector> (&batch)[kLoads]) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = vector + i * kThreads;
      batch[i] = load_vector<kVector>(row + column_of(at < end ? at : vector));
    }
  }
};
