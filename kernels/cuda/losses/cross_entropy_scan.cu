// Reads the logits once. Each block summarises one part of one row.
#include "common/dependent_launch.cuh"
#include "losses/cross_entropy_part.cuh"

// Compares 16-bit logits in pairs, which also leaves them packed: in half the registers.
template <int kSize, int kCount>
DEVICE float largest_in(const PackedVector<Logit, kSize> (&batch)[kCount]) {
  PackedVector<Logit, smaller(kSize, 4 / sizeof(Logit))> largest = {batch[0].words[0]};
  u32& word = largest.words[0];
#pragma unroll
  for (const auto& vector : batch) {
#pragma unroll
    for (const u32 other : vector.words) {
      if constexpr (kSameType<Logit, bf16>) {
        asm("max.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(other));
      } else if constexpr (kSameType<Logit, f16>) {
        asm("max.f16x2 %0, %0, %1;" : "+r"(word) : "r"(other));
      } else {
        word = __float_as_uint(fmaxf(__uint_as_float(word), __uint_as_float(other)));
      }
    }
  }
  const auto values = largest.unpack();
  return fmaxf(values.at[0], values.at[largest.kPerWord - 1]);
}

// Adds vectors that lie kThreads apart, from `column` on. Those from `end_column` on are repeats.
template <int kSize, int kCount>
DEVICE void add(Summary& summary, const PackedVector<Logit, kSize> (&batch)[kCount], int column,
                int end_column, Transform z_of) {
  const float before = summary.largest;
  summary.raise_largest_to(fmaxf(before, largest_in(batch)), z_of);
  const float shift = summary.shift(z_of);
  int largest_at = 0;
#pragma unroll
  for (int i = kCount - 1; i >= 0; --i) {  // backwards, so that the first of equals wins
    const int offset = i * kThreads * kSize;
    const auto x = batch[i].unpack();
    float exp_sum = -0.0f, logit_sum = -0.0f;  // adding to -0 compiles to nothing
    float distance_sum = 0.0f;
#pragma unroll
    for (int j = kSize - 1; j >= 0; --j) {
      const float z = z_of(x.at[j]), exp = shifted_exp(z, shift);
      exp_sum += exp;
      logit_sum += z;
      distance_sum = fmaf(exp, distance_from(z, shift), distance_sum);
      if (x.at[j] == summary.largest) largest_at = offset + j;
    }
    const bool is_new = column + offset < end_column;
    summary.exp_sum += is_new ? exp_sum : 0.0f;
    if constexpr (kSmoothing) summary.logit_sum += is_new ? logit_sum : 0.0f;
    if constexpr (kEntropy) summary.distance_sum += is_new ? distance_sum : 0.0f;
  }
  if (kArgmax && summary.largest > before) summary.argmax = column + largest_at;
}

DEVICE void add_column(Summary& summary, const Logit* row, int column, Transform z_of) {
  const PackedVector<Logit, 1> single[] = {load_vector<1>(row + column)};
  add(summary, single, column, column + 1, z_of);
}

template <int kLanes>
DEVICE Summary merged_over_lanes(Summary summary, Transform z_of) {
  float largest = summary.largest;
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if constexpr (kArgmax) {
    const int candidate = summary.largest == largest ? summary.argmax : kNoColumn;
    summary.argmax = __reduce_min_sync(kAllLanes, candidate);
  }
  summary.raise_largest_to(largest, z_of);
  summary.exp_sum = warp_sum<kLanes>(summary.exp_sum);
  if constexpr (kSmoothing) summary.logit_sum = warp_sum<kLanes>(summary.logit_sum);
  if constexpr (kEntropy) summary.distance_sum = warp_sum<kLanes>(summary.distance_sum);
  return summary;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    cross_entropy_scan(const Logit* __restrict__ logits, RowLayout logit_layout,
                       const Label* __restrict__ labels, RowLayout label_layout, i64 ignore_index,
                       i64 rows, i64 first_class, i64 classes,  // those that these logits are of
                       i64 parts, i64 first_part, float* summaries,
                       Number<kLogitScaleOnDevice> logit_scale, Number<kSoftcapOnDevice> softcap) {
  launch_dependents();
  const u32 row = blockIdx.x / static_cast<u32>(parts), part = blockIdx.x % static_cast<u32>(parts);
  const Logit* x = logits + logit_layout.offset_of(row);
  const i64 label = labels[label_layout.offset_of(row)];
  const RowPart own(x, label == ignore_index && !kArgmax ? 0 : classes, part,
                    part == (kEdgesLast ? parts - 1 : 0));
  const Transform z_of(logit_scale, softcap);

  float label_logit = not_a_number();
  if (part == 0 && threadIdx.x == 0 && label >= first_class && label < first_class + classes) {
    label_logit = to_float(x[label - first_class]);
  }

  Summary summary;
  if (own.in_head) add_column(summary, x, threadIdx.x, z_of);
#pragma unroll 1
  for (int vector = own.first + threadIdx.x; vector < own.end; vector += kBatch) {
    PackedVector<Logit, kVector> batch[kLoads];
    own.load_batch(x, vector, batch);
    add(summary, batch, own.column_of(vector), own.column_of(own.end), z_of);
  }
  if (own.in_tail) add_column(summary, x, own.tail + threadIdx.x, z_of);

  __shared__ float of_warps[kSummaryFields * kWarps];
  summary = merged_over_lanes<kWarpSize>(summary, z_of);
  if (threadIdx.x % kWarpSize == 0) summary.store(of_warps, 0, kWarps, threadIdx.x / kWarpSize);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  summary =
      merged_over_lanes<kWarps>(Summary::load(of_warps, 0, kWarps, threadIdx.x % kWarps), z_of);
  if (threadIdx.x != 0) return;
  summary.label_logit = label_logit;
  if (summary.argmax != kNoColumn) summary.argmax += first_class;
  summary.store(summaries, first_part + part, rows, row);
}
