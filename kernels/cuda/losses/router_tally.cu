// The router's forward pass over the logits. Each block writes one part: its tokens' count and
// score sum for each expert, how many were valid, and the sum of their squared logsumexp.
#include "common/dependent_launch.cuh"
#include "losses/router_scores.cuh"
#include "losses/router_topk.cuh"

// Lanes write a vector apart. A gap after every 32 experts puts them on different banks.
constexpr __device__ u32 padded(u32 expert) { return expert + expert / kWarpSize; }

// padded(expert_of(i)), written so that the compiler sees constant distances between a lane's
// slots.
DEVICE u32 padded_slot(int i) {
  constexpr bool kStepsOverGaps = kLanes * kVector % kWarpSize == 0;
  const u32 distance = i / kVector * kLanes * kVector + i % kVector;
  return kStepsOverGaps ? padded(expert_of(0)) + padded(distance) : padded(expert_of(i));
}

// Shares out 0 to kCount - 1 among the block's threads. A block may take only one token per warp,
// so the set-up of an ordinary loop would be a good part of its work.
template <int kCount, class Visit>
DEVICE void for_each_index(Visit visit) {
#pragma unroll
  for (u32 first = 0; first < kCount; first += kThreads) {
    if (first + threadIdx.x < kCount) visit(first + threadIdx.x);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    router_tally(const Logit* __restrict__ logits, const Valid* __restrict__ valid, i64 tokens,
                 i64 topk,
                 int* counts,         // [blocks, kExperts + 1]; the last column counts tokens
                 float* score_sums,   // [blocks, kExperts]
                 float* square_sums,  // [blocks]
                 int* ticket) {
  __shared__ int block_counts[kExperts + 1];
  __shared__ float warp_scores[kWarps][padded(kExperts)];
  __shared__ float warp_squares[kWarps];
  launch_dependents();
  if (grid_thread() == 0) *ticket = 0;
  for_each_index<kExperts + 1>([&](u32 slot) { block_counts[slot] = 0; });
  __syncthreads();

  // Counts are integers, so atomics may add them in any order. Floats stay in registers.
  Row score_sum = {};
  float square_sum = 0.0f;
  for_each_token(tokens, valid, [&](i64 token, int repeats) {
    const bool is_valid = repeats != 0;
    const int weight = kHasRepeats ? repeats : 1;
    const Row x = load_logits(logits, token, is_valid);
    const bool is_counter = is_valid && leads_row();
    for_each_top_expert(x, topk, is_valid,
                        [&](int expert) { atomicAdd(&block_counts[expert], weight); });
    if (is_counter) atomicAdd(&block_counts[kExperts], weight);

    const Scores scores = scores_of(x);
    if (is_valid) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) score_sum[i] += weight * scores.score[i];
    }
    if (kZLoss && is_counter) {
      square_sum = fmaf(weight * scores.logsumexp, scores.logsumexp, square_sum);
    }
  });

  // Sum over the rows of each warp, then over the warps.
  const u32 warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float sum = warp_sum<kWarpSize / kLanes, kLanes>(score_sum[i]);
    if (lane < kLanes && is_expert(i)) warp_scores[warp][padded_slot(i)] = sum;
  }
  if constexpr (kZLoss) {
    square_sum = warp_sum<kWarpSize / kLanes, kLanes>(square_sum);
    if (lane == 0) warp_squares[warp] = square_sum;
  }
  __syncthreads();
  for_each_index<kExperts>([&](u32 expert) {
    float sum = 0.0f;
#pragma unroll
    for (const auto& scores : warp_scores) sum += scores[padded(expert)];
    score_sums[blockIdx.x * kExperts + expert] = sum;
  });
  for_each_index<kExperts + 1>(
      [&](u32 slot) { counts[blockIdx.x * (kExperts + 1) + slot] = block_counts[slot]; });
  if (warp != 0) return;
  if constexpr (kZLoss) square_sum = warp_sum<kWarps>(warp_squares[lane % kWarps]);
  if (lane == 0) square_sums[blockIdx.x] = square_sum;
}
